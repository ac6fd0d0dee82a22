"""Build the teacher and the students, and exercise them on random images as training and export will."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from stillhouse.config import ComputeConfig, DatasetConfig, ImagesConfig, ModelConfig, TeacherConfig, TrainingConfig
from stillhouse.data.sources import get_data_source
from stillhouse.distillation import get_projection_width
from stillhouse.errors import UserError, get_first_line
from stillhouse.export.graph_recording import UnsupportedCallError, record_graph
from stillhouse.export.onnx_conversion import capture_graph
from stillhouse.layout import ProjectLayout
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor, count_operations, freeze_layers, get_head
from stillhouse.models.preprocessing import get_normalization
from stillhouse.models.providers import get_provider
from stillhouse.models.providers.ensemble import BackboneEnsemble
from stillhouse.pipeline.external_inputs import get_fine_tuned_candidate
from stillhouse.preflight.memory import (
    BYTES_PER_PARAMETER,
    check_batch_memory,
    check_parameter_memory,
    get_memory_limit,
    require_memory,
)
from stillhouse.scaffold.dataset_summary import summarize_dataset
from stillhouse.scaffold.image_sizes import MAX_UPSCALING, get_equivalent_side, scale_size
from stillhouse.scaffold.recipes import MachineProfile
from stillhouse.tasks import get_task
from stillhouse.teacher.factory import build_teacher
from stillhouse.teacher.zero_shot import build_prompts
from stillhouse.training.device import select_device
from stillhouse.training.optimizers import is_muon_parameter

logger = logging.getLogger(__name__)

# The throughput of a forward pass on two cores with bf16, where it is memory-bound and where it is compute-bound.
ACTIVATIONS_PER_SECOND = 8e8
MULTIPLICATIONS_PER_SECOND = 1.6e11


def check_models(
    layout: ProjectLayout, dataset: str, settings: DatasetConfig, compute: ComputeConfig
) -> dict[str, float]:
    """Raise a UserError that names the setting if a model of `dataset` could not be trained or exported.

    Returns:
        The estimated seconds of one image's forward pass, for "teacher" and for each student by name.
    """
    checker = ModelChecker(layout, dataset, settings, compute)
    machine = MachineProfile.detect_current()
    teacher_width, teacher_seconds = checker.check_teacher(machine)

    if settings.small_objects:
        with checker.prefix_errors("small_objects"):
            network = checker.build_model(settings.small_objects.model)
            checker.check_optimization(network, settings.small_objects)
            checker.check_resolution(network)

    forward_seconds = {"teacher": teacher_seconds}
    for name, block in settings.students.items():
        with checker.prefix_errors(f"{name}.model" if block.model else "student"):
            student = checker.build_model(settings.get_model_config(name))
            forward_seconds[name] = estimate_forward_seconds(student, machine)
            checker.check_student_model(name, student)
        checker.check_student_training(name, student)
        if block.loss.features:
            checker.check_feature_loss(name, student, teacher_width)
    return forward_seconds


class ModelChecker:
    """The checks that depend on one data set's settings, classes and memory limit."""

    def __init__(self, layout: ProjectLayout, dataset: str, settings: DatasetConfig, compute: ComputeConfig) -> None:
        self.layout = layout
        self.dataset = dataset
        self.settings = settings
        self.compute = compute
        device = select_device(compute.device)
        if device.type == "cuda":
            check_gpu_count(compute.processes)
        with self.prefix_errors("prepare"):
            self.shape = settings.prepare.shape
            self.classes = get_data_source(settings.prepare).list_classes(
                settings.prepare, layout.home, settings.is_multilabel
            )
        self.memory_limit = get_memory_limit(device, compute.processes)
        self.checked_models: list[ModelConfig] = []

    def check_teacher(self, machine: MachineProfile) -> tuple[int, float]:
        """Return the width of the teacher's features, and the estimated seconds of one image's forward pass."""
        config = self.settings.teacher
        layer = self.settings.score.teacher_layer
        measurements = None
        with self.prefix_errors("teacher"):
            if config.model.provider_spec.is_ensemble and layer == "features":
                # A network may not support the meta device. The real one below has a clearer error for bad settings.
                with suppress(Exception), warnings.catch_warnings(action="ignore"):
                    measurements = measure_frozen_teacher(config.model, self.shape, self.classes, machine)
            if not measurements:
                teacher = self.build_teacher(config)
            for model in config.model.backbones or [config.model]:
                warn_about_normalization(
                    model.model_copy(update={"pretrained": config.model.pretrained}), self.shape[0]
                )
            if config.train == "zero_shot" or config.selection:
                build_prompts(config, self.classes)
        if fine_tuned := get_fine_tuned_candidate(self.settings):
            with self.prefix_errors("teacher.selection.fine_tuned"):
                self.build_teacher(fine_tuned)
                warn_about_normalization(fine_tuned.model, self.shape[0])
        with self.prefix_errors("score.teacher_layer"):
            return measurements or (FeatureExtractor(teacher, layer).width, estimate_forward_seconds(teacher, machine))

    def build_teacher(self, config: TeacherConfig) -> Classifier:
        """Build the teacher without downloading its weights, and check that it can be trained."""
        check_parameter_memory(config.model, self.shape, len(self.classes), self.memory_limit)
        teacher, _ = build_teacher(
            config, self.shape, self.classes, self.layout, download=False, task=get_task(self.settings.task)
        )
        if config.train == "all":
            self.check_optimization(teacher, config)
            check_backward_pass(teacher)
        elif config.train == "head":
            get_head(teacher)
        return teacher

    def build_model(self, model: ModelConfig) -> Classifier:
        """Build a student or the patch network without downloading its weights."""
        check_parameter_memory(model, self.shape, len(self.classes), self.memory_limit)
        student = Classifier(
            model.model_copy(update={"pretrained": False}), self.shape, self.classes, task=get_task(self.settings.task)
        )
        student.check_shapes()
        return student

    def check_student_model(self, name: str, student: Classifier) -> None:
        """The slow checks, which run once for all students with the same model."""
        model = self.settings.get_model_config(name)
        if model in self.checked_models:
            return
        self.checked_models.append(model)
        self.check_resolution(student)
        check_backward_pass(student)
        check_export(student)
        warn_about_normalization(model, self.shape[0])

    def check_student_training(self, name: str, student: Classifier) -> None:
        config = self.settings.students[name]
        with self.prefix_errors(name):
            self.check_optimization(student, config)
        with self.prefix_errors(f"{name}.freeze"):
            freeze_layers(student, config.freeze)
        if config.head_rate != 1 or config.dropout:
            with self.prefix_errors(f"{name}.dropout" if config.dropout else f"{name}.head_rate"):
                get_head(student)
        if config.train_scale < 1:
            with self.prefix_errors(f"{name}.train_scale"):
                crop_size = config.get_crop_size(student.preprocess.shape[1:])
                student.check_shapes(crop_size)
                check_backward_pass(student, crop_size)

    def check_feature_loss(self, name: str, student: Classifier, teacher_width: int) -> None:
        config = self.settings.students[name]
        with self.prefix_errors(f"{name}.loss.features"):
            if not teacher_width:
                raise UserError("the teacher has no linear head, and so no features. Remove this term.")
        with self.prefix_errors(f"{name}.student_layer"):
            student_width = FeatureExtractor(student, config.student_layer).width or get_head(student).in_features
        with self.prefix_errors(f"{name}.projection_width"):
            projection_width = get_projection_width(config, teacher_width, student_width)
            parameter_count = projection_width * (student_width + teacher_width)
            remedy = f"Lower projection_width={projection_width}"
            require_memory(BYTES_PER_PARAMETER * parameter_count, self.memory_limit, remedy)

    def check_optimization(self, model: Classifier, config: TrainingConfig) -> None:
        if config.optimizer == "muon" and not any(map(is_muon_parameter, model.parameters())):
            raise UserError(
                f"optimizer=muon acts on inner convolutions, and {model.settings.architecture} has none. Use adamw."
            )
        check_batch_memory(model, config.batch_size // self.compute.world_size, self.memory_limit)

    def check_resolution(self, student: Classifier) -> None:
        """Refuse to upscale images that `prepare` has downscaled, which costs time and adds no information."""
        prepare = self.settings.prepare
        if not isinstance(prepare, ImagesConfig) or self.settings.teacher.train == "none":
            return  # a teacher that is not trained dictates the prepared size
        prepared_size = student.shape[1:]
        max_side = MAX_UPSCALING * get_equivalent_side(prepared_size)
        student_side = get_equivalent_side(student.preprocess.uncropped_size)
        if student_side <= max_side:
            return
        source_size = summarize_dataset(prepare, self.layout.home, self.settings.is_multilabel).size
        source_side = get_equivalent_side(source_size)
        if source_side > max_side:
            required_size = scale_size(prepared_size, min(student_side, source_side))
            raise UserError(
                f"size={student.preprocess.shape[1:]} would upscale images that were downscaled to {prepared_size} "
                f"from about {source_size}. Raise `prepare.size` to {required_size}, or lower the student's `size`."
            )

    @contextmanager
    def prefix_errors(self, key: str) -> Iterator[None]:
        """Prefix a UserError's message with the dotted path of the data set's setting `key`."""
        try:
            yield
        except UserError as error:
            raise UserError(f"datasets.{self.dataset}.{key}: {error}") from None


def measure_frozen_teacher(
    model: ModelConfig, shape: list[int], classes: list[str], machine: MachineProfile
) -> tuple[int, float]:
    """Like `check_teacher`, on the meta device, which checks the backbones' shapes with no weights or arithmetic."""
    with torch.device("meta"):
        teacher = Classifier(model.model_copy(update={"pretrained": False}), shape, classes)
    assert isinstance(teacher.net, BackboneEnsemble)
    teacher.preprocess.to_empty(device="cpu")  # preprocessing asks for the autocast state, which meta has none of
    for backbone in teacher.net.members:
        backbone.preprocess.to_empty(device="cpu").register_forward_hook(lambda _, __, images: images.to("meta"))
    return teacher.net.head.in_features, estimate_forward_seconds(teacher, machine)


def check_gpu_count(process_count: int) -> None:
    gpu_count = torch.cuda.device_count()
    if process_count > gpu_count:
        raise UserError(
            f"params.yaml: compute.processes={process_count}: each needs a GPU, and there are {gpu_count}. "
            "Lower it, or set `device: cpu`."
        )


def check_backward_pass(model: Classifier, crop_size: Sequence[int] | None = None) -> None:
    """Run in training mode, since layers such as Inception's auxiliary head run only then."""
    if model.settings.provider_spec.is_builtin:
        return
    with convert_to_user_error(model, "trained", "Try a larger `size`"):
        images = torch.rand(2, model.shape[0], *(crop_size or model.shape[1:]))
        copy.deepcopy(model).train()(images).sum().backward()


def check_export(model: Classifier) -> None:
    """Only capture the graph: conversion to ONNX takes longer, and is left to the export stage."""
    if model.settings.provider_spec.is_builtin:
        return
    with convert_to_user_error(model, "exported", "Try another `size`, or another model"):
        try:
            record_graph(model)
        except UnsupportedCallError:
            capture_graph(model)


@contextmanager
def convert_to_user_error(model: Classifier, action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} {remedy}.") from None
    except Exception as error:  # a user's network can raise anything
        message = f"{model.settings.architecture} cannot be {action}: {get_first_line(error)} {remedy}."
        raise UserError(message) from None


def warn_about_normalization(model: ModelConfig, channel_count: int) -> None:
    """Warn if `mean` and `std` differ from pretraining's: they are easily left over from another architecture."""
    if not (model.pretrained and model.mean):
        return
    default_config = get_provider(model.model_copy(update={"mean": None, "std": None})).resolve_config(is_backbone=True)
    mean, std = get_normalization(default_config, channel_count)
    if (model.mean, model.std) != (mean, std):
        logger.warning(
            f"{model.architecture} was pretrained with mean {mean} and std {std}, not mean={model.mean} and "
            f"std={model.std}. Remove its `mean` and `std`, unless the difference is intended."
        )


def estimate_forward_seconds(model: Classifier, machine: MachineProfile) -> float:
    """For one image. `stillhouse run` derives its remaining time from this."""
    activation_count, multiplication_count = count_operations(model)
    memory_seconds = activation_count / (ACTIVATIONS_PER_SECOND * machine.student_speed)
    arithmetic_seconds = multiplication_count / (MULTIPLICATIONS_PER_SECOND * machine.teacher_speed)
    return max(memory_seconds, arithmetic_seconds)

"""Three ways to distil an image project's teacher into its student, with its loss, crops, frozen layers and schedule.

The baselines get channels-last, fused AdamW and a teacher in bf16 where the processor has it.
"""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import RandomSampler, TensorDataset
from torchdistill.core.distillation import get_distillation_box

from benchmarks.plain import create_one_cycle_schedule, create_random_crops
from benchmarks.stopwatch import Stopwatch
from stillhouse import Project
from stillhouse.config import ComputeConfig, StudentConfig
from stillhouse.data.prepared import NO_LABEL, PreparedDataset
from stillhouse.distillation import StudentObjective
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.models.providers.ensemble import BackboneEnsemble
from stillhouse.models.serialization import load_model
from stillhouse.teacher.scoring import create_teacher_model, run_teacher
from stillhouse.training.batch_norm import fold_frozen_batch_norms
from stillhouse.training.data_loader import Batch, BatchLoader
from stillhouse.training.device import DeviceContext, has_bf16
from stillhouse.training.trainer import LearningCurve, run_training_loop

DATASET, STUDENT = "images", "distill_hybrid"
BASELINE_TEACHER_DTYPE = torch.bfloat16 if has_bf16(torch.device("cpu")) else torch.float32


@dataclass
class Job:
    project: Project
    settings: StudentConfig
    evaluation_subset: str | None = "test"  # not used for any selection

    @property
    def data(self) -> PreparedDataset:
        return PreparedDataset(self.project.layout.get_prepared_directory(DATASET))

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        images = [self.data.get_images(subset) for subset in ("labeled", "unlabeled")]
        labels = [np.asarray(self.data.get_labels("labeled")), np.full(len(images[1]), NO_LABEL)]
        return {"images": np.concatenate(images), "labels": np.concatenate(labels)}

    def load_teacher(self) -> Classifier:
        return load_model(self.project.layout.get_output_directory(DATASET) / "teacher/model.safetensors")

    def build_student(self) -> Classifier:
        return Classifier(
            self.project.params.get_dataset(DATASET).get_model_config(STUDENT), self.data.shape, self.data.classes
        )

    def start_stopwatch(self) -> Stopwatch:
        return Stopwatch(self.data, self.evaluation_subset)


def score_with_stillhouse(job: Job, teacher: Classifier) -> Batch:
    runtime = DeviceContext(ComputeConfig(device="cpu"))
    with tempfile.TemporaryDirectory() as cache_directory:
        cached_teacher = create_teacher_model(teacher, "features", runtime, Path(cache_directory))
        return run_teacher(cached_teacher, runtime.move_to_device(job.arrays["images"]))


def score_by_hand(job: Job, teacher: Classifier) -> Batch:
    return BaselineTeacher(teacher)(torch.tensor(job.arrays["images"]))


def run_stillhouse(job: Job, teacher_outputs: Batch) -> Stopwatch:
    runtime, student, settings = DeviceContext(ComputeConfig(device="cpu")), job.build_student(), job.settings
    arrays, stopwatch = job.arrays, job.start_stopwatch()
    columns = arrays | {name: column.numpy() for name, column in teacher_outputs.items()}
    crop_size = settings.get_crop_size(student.preprocess.shape[1:])
    batches = BatchLoader(runtime, [columns], len(student.classes), settings.augment, crop_size)
    objective = StudentObjective(student, settings, 0, teacher_outputs["features"][:512].float())
    with fold_frozen_batch_norms(student):
        run_training_loop(objective, batches, settings, settings.steps, 0, lambda: stopwatch.validate(student))
    return stopwatch


class BaselineTeacher(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        assert isinstance(model.net, BackboneEnsemble)
        for backbone in model.net.members:
            backbone.net.to(BASELINE_TEACHER_DTYPE)
        self.extractor, self.size = FeatureExtractor(model, "features"), model.shape[1:]

    @torch.no_grad()
    def forward(self, images: Tensor) -> Batch:
        if list(images.shape[2:]) != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        logits, features = map(torch.cat, zip(*map(self.extractor, images.split(8)), strict=True))  # stays in the cache
        return {"logits": logits, "features": features}


def build_baseline_student(job: Job, teacher: BaselineTeacher) -> tuple[Classifier, StudentObjective, list[dict]]:
    """The network, its loss and the optimizer's groups."""
    student = job.build_student()
    sample = teacher(torch.tensor(job.arrays["images"][:: len(job.arrays["images"]) // 16]))["features"]
    objective = StudentObjective(student, job.settings, 0, sample).train()
    objective.teacher_projection.mean = torch.zeros(sample.shape[1])  # a frozen teacher's features are centred already
    multipliers, learning_rate = objective.get_learning_rate_multipliers(), job.settings.learning_rate
    trained = [weight for weight in objective.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight not in multipliers], "lr": learning_rate},
        {"params": list(multipliers), "lr": learning_rate * job.settings.head_rate},
    ]
    return student, objective, groups


def encode_targets(job: Job) -> Tensor:
    return (torch.tensor(job.arrays["labels"])[:, None] == torch.arange(len(job.data.classes))).float()


def run_hand_written(job: Job, teacher_outputs: Batch, bf16: bool = False) -> Stopwatch:
    settings, teacher = job.settings, BaselineTeacher(job.load_teacher())
    student, objective, groups = build_baseline_student(job, teacher)
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    schedule, logging_steps = (
        create_one_cycle_schedule(optimizer, settings.steps),
        LearningCurve([], settings.steps).logging_steps,
    )
    images, targets, stopwatch = torch.tensor(job.arrays["images"]), encode_targets(job), job.start_stopwatch()
    columns = teacher_outputs | {"targets": targets}
    epochs = settings.steps * settings.batch_size // len(images) + 1
    order = torch.cat([torch.randperm(len(images)) for _ in range(epochs)])
    for step, rows in enumerate(order.split(settings.batch_size)[: settings.steps], 1):
        crops = create_random_crops(
            images[rows], settings.augment, settings.get_crop_size(student.preprocess.shape[1:])
        )
        with torch.autocast("cpu", torch.bfloat16, bf16):
            loss = objective({name: column[rows] for name, column in columns.items()} | {"images": crops})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in logging_steps:
            stopwatch.validate(student)
            objective.train()
    return stopwatch


class PassthroughStudent(nn.Module):
    """torchdistill expects a student that takes images, and a criterion. Here the criterion runs the student."""

    def __init__(self, objective: StudentObjective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, images: Tensor) -> Tensor:
        return images


def run_torchdistill(job: Job, max_steps: int) -> Stopwatch:
    """It runs the teacher on every batch of crops."""
    settings, teacher = job.settings, BaselineTeacher(job.load_teacher())
    student, objective, groups = build_baseline_student(job, teacher)

    class Criterion(nn.Module):
        def forward(self, student_io: dict, teacher_io: dict, targets: Tensor) -> Tensor:
            batch = {"images": student_io["."]["output"], "targets": targets}
            return objective(batch | teacher_io["."]["output"])["loss"]

    loader = {"batch_size": settings.batch_size, "drop_last": True}
    config = {
        "num_epochs": 1,
        "train_data_loader": {"dataset_id": "train", "sampler": {"class_or_func": RandomSampler}, "kwargs": loader},
        "teacher": {"requires_grad": False, "forward_proc": "forward_batch_only"},
        "student": {"forward_proc": "forward_batch_only"},
        "optimizer": {"key": "AdamW", "kwargs": {"lr": settings.learning_rate}},
        "criterion": {
            "key": "WeightedSumLoss",
            "kwargs": {"sub_terms": {"all": {"criterion": Criterion(), "weight": 1}}},
        },
    }
    dataset = {"train": TensorDataset(torch.tensor(job.arrays["images"]), encode_targets(job))}
    box = get_distillation_box(
        teacher, PassthroughStudent(objective), dataset, config, torch.device("cpu"), None, False, 1
    )
    box.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    schedule, logging_steps = (
        create_one_cycle_schedule(box.optimizer, settings.steps),
        LearningCurve([], settings.steps).logging_steps,
    )
    stopwatch, step = job.start_stopwatch(), 0
    while True:
        box.pre_epoch_process(epoch=0)
        for images, targets, extra in box.train_data_loader:
            crops = create_random_crops(images, settings.augment, settings.get_crop_size(student.preprocess.shape[1:]))
            box.post_forward_process(loss=box.forward_process(crops, targets, extra))
            schedule.step()
            if (step := step + 1) in (*logging_steps, max_steps):
                stopwatch.validate(student)
                objective.train()
            if step in (settings.steps, max_steps):
                return stopwatch
        box.post_epoch_process()

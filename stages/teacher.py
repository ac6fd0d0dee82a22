"""Fit the teacher: fine-tune all layers or the head, fit a linear probe on frozen backbones, or use it unchanged."""

import logging

import safetensors.torch

from stillhouse.data.prepared import PreparedDataset
from stillhouse.files import format_csv, write_atomic
from stillhouse.logs import log_messages
from stillhouse.models.serialization import BACKBONES_FILE
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.tasks import get_task
from stillhouse.teacher.factory import build_teacher
from stillhouse.teacher.finetuning import fit_all_layers, fit_head
from stillhouse.teacher.linear_probe import fit_probe
from stillhouse.teacher.patch_store import PatchStore
from stillhouse.teacher.selection import (
    CANDIDATE_COLUMNS,
    describe_trained_candidate,
    fit_selected_teacher,
    is_beyond_competition,
)
from stillhouse.teacher.verification import verify_finished_teacher, verify_trained_teacher
from stillhouse.training.device import select_compute_config
from stillhouse.training.results import save_results
from stillhouse.training.trainer import Trainer, TrainingResult

logger = logging.getLogger("stillhouse.stages.teacher")


def run(stage: StageContext) -> Metrics:
    settings = stage.settings.teacher
    task = get_task(stage.settings.task)
    data = PreparedDataset(stage.prepared_directory)
    compute = select_compute_config(stage.compute, settings.model, settings.epochs * len(data.get_images("labeled")))
    trainer = Trainer(
        data, compute, stage.checkpoint_directory, stage.title, task=task, max_test_images=settings.max_test_images
    )

    patch_result = load_patch_result(stage, trainer)
    if patch_result and is_beyond_competition(trainer, patch_result):
        result, candidates = patch_result, [describe_trained_candidate(patch_result.model)]
    else:
        result, candidates = fit_teacher(stage, trainer, patch_result)
    if settings.verify and settings.train != "none":
        verify_trained_teacher(result, data)

    # DVC needs the same output files from every data set's teacher, and warns of an empty one.
    if trainer.runtime.is_main:
        write_atomic(stage.output_directory / "candidates.csv", format_csv(CANDIDATE_COLUMNS, candidates))
        if not result.model.settings.provider_spec.is_ensemble:
            write_atomic(stage.output_directory / BACKBONES_FILE, safetensors.torch.save({}))
    # A user's own weights were probably trained on the labelled images, and so on any subset split off from them.
    leaked_subsets = data.split_off if settings.is_user_trained else []
    return save_results(trainer, [result], stage.output_directory, stage.model_metadata, leaked_subsets)


def fit_teacher(
    stage: StageContext, trainer: Trainer, patch_result: TrainingResult | None
) -> tuple[TrainingResult, list[dict[str, str]]]:
    """The teacher, and a row of candidates.csv for each one that competed."""
    settings, seed, data = stage.settings.teacher, stage.settings.seed, trainer.data
    teacher, messages = build_teacher(settings, data.shape, data.classes, stage.layout, seed, task=trainer.task)
    if trainer.runtime.is_main:
        log_messages(logger, messages)

    cache_directory = stage.layout.feature_cache_directory
    match settings.train:
        case "all":
            return fit_all_layers(trainer, teacher, settings, seed), []
        case "head":
            return fit_head(trainer, teacher, settings, seed), []
        case "probe":
            return fit_selected_teacher(trainer, teacher, settings, seed, cache_directory, patch_result)
        case "zero_shot":
            return fit_probe(trainer, teacher, settings, seed, cache_directory), []
        case "none":
            if settings.verify:
                verify_finished_teacher(trainer, teacher)
            return TrainingResult(teacher, trainer.evaluate(teacher)), []


def load_patch_result(stage: StageContext, trainer: Trainer) -> TrainingResult | None:
    """The network of the `small_objects` stage, if it trained one."""
    store = PatchStore(stage.dataset_directory / "small_objects")
    info = store.read_info() if stage.settings.searches_small_objects else None
    if not info:
        return None
    model = store.load_network()
    return TrainingResult(model, trainer.evaluate(model), images_seen=info.images_seen)

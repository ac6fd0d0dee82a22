"""Run the teacher once on the views of every image, and store its outputs for all the distilled students."""

import logging

import numpy as np
import torch

from stillhouse.data.arrays import save_array, take_sample
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sampling import sample_labeled_rows
from stillhouse.models.serialization import load_model
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.tasks import Task
from stillhouse.teacher.crop_check import MIN_RETENTION, measure_label_retention
from stillhouse.teacher.score_store import ScoreDecisions, ScoreStore
from stillhouse.teacher.scoring import SubsetScorer, TeacherModel, create_teacher_model, run_teacher
from stillhouse.training.device import select_compute_config
from stillhouse.training.trainer import Trainer

logger = logging.getLogger("stillhouse.stages.score")

SCORED_SUBSETS = ("unlabeled", "labeled")
CENTERING_SAMPLE_SIZE = 512
CROP_CHECK_SAMPLE_SIZE = 48


def run(stage: StageContext) -> Metrics:
    settings = stage.settings.score
    data = PreparedDataset(stage.prepared_directory)
    store = ScoreStore(stage.output_directory)
    model = load_model(stage.dataset_directory / "teacher/model.safetensors")
    view_count = sum(settings.get_view_count(subset) * len(data.get_images(subset)) for subset in SCORED_SUBSETS)
    compute = select_compute_config(stage.compute, model.settings, view_count)
    trainer = Trainer(data, compute, stage.checkpoint_directory)
    assert trainer.checkpoints
    cache_directory = None if settings.augment.changes_images else stage.layout.feature_cache_directory
    teacher = create_teacher_model(model, settings.teacher_layer, trainer.runtime, cache_directory)

    example_images = trainer.val_images[:2]
    scorers = [
        SubsetScorer(teacher, subset, trainer.get_subset_arrays(subset), example_images, settings, trainer.checkpoints)
        for subset in SCORED_SUBSETS
    ]
    gigabytes = sum(scorer.byte_count for scorer in scorers) / 1e9
    if gigabytes <= settings.max_gigabytes:
        for scorer in scorers:
            scorer.score_views(stage.settings.seed)
        for scorer in scorers:
            scorer.move_to_store(store)
        metrics: Metrics = {"stored_views": view_count, "gigabytes": gigabytes}
    else:
        for scorer in scorers:
            scorer.write_empty_arrays(store)
        metrics = {"stored_views": 0, "gigabytes": 0.0}
        if trainer.runtime.is_main:
            logger.info(
                f"The views would take {gigabytes:.1f} GB, more than score.max_gigabytes={settings.max_gigabytes:g}, "
                "so the teacher will score fresh ones during distillation."
            )

    save_reference_features(trainer, teacher, store)
    retention = measure_retention(trainer, teacher, model.task, stage.settings.seed)
    if trainer.runtime.is_main:
        store.write_decisions(ScoreDecisions(retention >= MIN_RETENTION, bool(model.settings.patch_layer)))
    return metrics | {"label_retention": retention}


def measure_retention(trainer: Trainer, teacher: TeacherModel, task: Task, seed: int) -> float:
    """How well crops preserve the labels, from a sample that is balanced if there are labels."""
    runtime, data = trainer.runtime, trainer.data
    labels = data.get_labels("labeled")
    if labels is None:
        images = take_sample(data.get_images("unlabeled"), CROP_CHECK_SAMPLE_SIZE)
    else:
        images = data.get_images("labeled")[sample_labeled_rows(np.asarray(labels), CROP_CHECK_SAMPLE_SIZE)]
    return measure_label_retention(
        teacher, torch.tensor(images, device=runtime.device), task, runtime.create_generator(seed)
    )


def save_reference_features(trainer: Trainer, teacher: TeacherModel, store: ScoreStore) -> None:
    """A feature loss centres the teacher's features on the `sample` features, and is evaluated on the `val` ones."""
    sample = trainer.runtime.move_to_device(trainer.data.sample_training_images(CENTERING_SAMPLE_SIZE))
    for name, images in {"sample": sample, "val": trainer.val_images}.items():
        features = run_teacher(teacher, images)["features"]
        if trainer.runtime.is_main:
            save_array(store.get_path(name, "features"), features.cpu().numpy())

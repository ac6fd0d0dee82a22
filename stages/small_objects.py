"""Find out on the labelled images whether patch-level pooling or more pixels would help, and train a patch network."""

import logging

import numpy as np

from stillhouse.config import ImagesConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sampling import sample_labeled_rows
from stillhouse.files import write_atomic
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.small_objects.patch_training import train_patch_network
from stillhouse.small_objects.source_images import choose_larger_size, decode_at_size, list_labeled_paths
from stillhouse.small_objects.trials import Trial, TrialRunner, format_trials
from stillhouse.tasks import get_task
from stillhouse.teacher.patch_store import PatchNetworkInfo, PatchStore
from stillhouse.training.tiles import TILE_SIDE
from stillhouse.training.trainer import Trainer

logger = logging.getLogger("stillhouse.stages.small_objects")

MIN_IMAGE_COUNT = 40
MAX_KAPPA = 0.75  # a frozen network that does better on whole images sees what the labels are about
MIN_ROTATED_KAPPA_FRACTION = 0.75


def run(stage: StageContext) -> Metrics:
    settings = stage.settings.small_objects
    assert settings
    seed = stage.settings.seed
    task = get_task(stage.settings.task)
    data = PreparedDataset(stage.prepared_directory)
    trainer = Trainer(data, stage.compute, stage.checkpoint_directory, stage.title, task=task)
    labels = np.asarray(data.get_labels("labeled"))
    rows = sample_labeled_rows(labels, settings.max_images)
    runner = TrialRunner(
        trainer.runtime, settings, task, labels[rows], data.get_duplicate_groups("labeled")[rows], seed
    )
    images = trainer.runtime.move_to_device(data.get_images("labeled")[rows])
    size = settings.model.size or data.shape[1:]

    trials, larger_trials = [], []
    model = None
    min_image_count = max(MIN_IMAGE_COUNT, 4 * trainer.runtime.world_size)  # each process needs two of a fold
    has_contrast = len(runner.classes) >= (1 if task.is_multilabel else 2)
    if len(rows) >= min_image_count and has_contrast and min(size) >= TILE_SIDE:
        trials.append(whole := runner.run_whole_trial(images, settings.whole_size))
        if whole.kappa < MAX_KAPPA:
            trials.append(patches := runner.run_patch_trial(images, size))
            if patches.cost < whole.cost:
                logger.info("The labels seem to depend on small regions, so a patch network is trained.")
                rotated = runner.run_rotated_trial(images, size)
                has_quarter_turns = rotated.kappa >= MIN_ROTATED_KAPPA_FRACTION * patches.kappa
                background_class = runner.find_background_class(patches)
                model = train_patch_network(trainer, settings, rows, has_quarter_turns, background_class, seed)
            if stage.compute.nodes == 1:  # other machines have only the prepared images
                larger_trials = run_larger_trials(stage, runner, rows, size)

    store = PatchStore(stage.output_directory)
    if trainer.runtime.is_main:
        write_atomic(store.trials_path, format_trials(trials, larger_trials))
        if model:
            store.write_network(model, PatchNetworkInfo(has_quarter_turns, settings.steps * settings.batch_size))
        else:
            store.write_no_network()
    metrics = {f"{trial.pooling}_{task.primary_metric}": trial.score for trial in trials}
    return metrics | ({f"val_{task.primary_metric}": trainer.validate(model)} if model else {})


def run_larger_trials(stage: StageContext, runner: TrialRunner, rows: np.ndarray, size: list[int]) -> list[Trial]:
    """Both kinds of pooling on `rows` of the labelled subset with more pixels than `size`, if their files have them."""
    assert isinstance(stage.settings.prepare, ImagesConfig)
    labeled_paths = list_labeled_paths(stage.layout, stage.dataset_directory / "prepare/files.csv")
    paths = [labeled_paths[row] for row in rows]
    larger_size = choose_larger_size(size, paths)
    if not larger_size:
        return []
    images = runner.runtime.move_to_device(decode_at_size(paths, larger_size, stage.settings.prepare))
    return [runner.run_whole_trial(images, larger_size), runner.run_patch_trial(images, larger_size)]

"""Train a patch network on the labelled images: first its head, and then all of it on the tiles that it selects."""

import math

import numpy as np

from stillhouse.config import SmallObjectsConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.patch_network import PatchNetwork
from stillhouse.small_objects.patch_head import extract_feature_maps, fit_patch_head
from stillhouse.training.batch_norm import fold_frozen_batch_norms
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.tiles import TileLoader
from stillhouse.training.trainer import Trainer, run_training_loop

ROUND_COUNT = 4  # the tiles are selected again for each, as the network improves


def train_patch_network(
    trainer: Trainer,
    settings: SmallObjectsConfig,
    head_rows: np.ndarray,
    has_quarter_turns: bool,
    background_class: int | None,
    seed: int,
) -> Classifier:
    """The head is first fitted to `head_rows` of the labelled subset, whose feature maps must fit in memory."""
    data, runtime = trainer.data, trainer.runtime
    model = Classifier(settings.model, data.shape, data.classes, seed, task=trainer.task)
    assert isinstance(model.net, PatchNetwork)
    if background_class is not None:
        model.net.set_background_class(background_class)
    labeled = trainer.get_subset_arrays("labeled")
    feature_maps = extract_feature_maps(runtime, model, runtime.move_to_device(labeled["images"][head_rows]))
    model.net.head = fit_patch_head(
        runtime, model, feature_maps, labeled["labels"][head_rows], settings.balance, seed
    ).head

    objective = SupervisedObjective(model, settings.label_smoothing, trainer.get_class_weights(settings), model.task)
    step_count = math.ceil(settings.steps / ROUND_COUNT)
    with fold_frozen_batch_norms(model):
        for round_index in range(ROUND_COUNT):
            batches = TileLoader(runtime, model, [labeled], settings.augment, has_quarter_turns)
            round_seed = ROUND_COUNT * seed + round_index  # which also names the round's checkpoint
            run_training_loop(
                objective,
                batches,
                settings,
                step_count,
                round_seed,
                checkpoints=trainer.checkpoints,
                title=trainer.title,
            )
    return model

"""Fit a PatchNetwork's head to the fixed feature maps of its trunk, with one label for each whole image."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.config import TrainingConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.patch_network import PatchNetwork, pool_logits
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.trainer import run_training_loop

BATCH_SIZE = 32
STEP_COUNT = 150


class PooledHead(nn.Module):
    """Maps feature maps to an image's logits, as PatchNetwork does."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, feature_maps: Tensor) -> Tensor:
        patch_logits = self.head(feature_maps.float().contiguous(memory_format=torch.channels_last))
        return pool_logits(patch_logits, (2, 3))


def extract_feature_maps(
    runtime: DeviceContext, model: Classifier, images: Tensor, quarter_turns: int = 0
) -> np.ndarray:
    """The trunk's output for prepared `images`: float16, (image_count, channels, rows, columns)."""
    network = model.to(runtime.device).net
    assert isinstance(network, PatchNetwork)

    def run_trunk(batch: Tensor) -> Tensor:
        inputs = model.prepare_inputs(batch).rot90(quarter_turns, (2, 3))
        return network.trunk(inputs.contiguous(memory_format=torch.channels_last))

    batch_size = runtime.get_inference_batch_size(model.preprocess.shape)
    return (
        runtime.run_inference(run_trunk, images, batch_size, use_autocast=True, title="patches")[0].half().cpu().numpy()
    )


def fit_patch_head(
    runtime: DeviceContext, model: Classifier, feature_maps: np.ndarray, labels: np.ndarray, balance: bool, seed: int
) -> PooledHead:
    """Train a copy of the head of `model`."""
    assert isinstance(model.net, PatchNetwork)
    class_count, task = len(model.classes), model.task
    head = PooledHead(copy.deepcopy(model.net.head))
    batches = BatchLoader(runtime, [{"images": feature_maps, "labels": labels}], class_count, task=task)
    class_weights = task.compute_class_weights(labels, class_count) if balance else None
    objective = SupervisedObjective(head, class_weights=class_weights, task=task)
    settings = TrainingConfig(batch_size=max(BATCH_SIZE, 2 * runtime.world_size), learning_rate=0.01, weight_decay=0.5)
    run_training_loop(objective, batches, settings, STEP_COUNT, seed, title="patch head")
    return head

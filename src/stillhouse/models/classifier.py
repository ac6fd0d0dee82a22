"""A network with its preprocessing and class names."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.config.base import MAX_THUMBNAIL_AREA
from stillhouse.errors import UserError, get_first_line
from stillhouse.models.patch_network import pool_logits
from stillhouse.models.preprocessing import Preprocessing
from stillhouse.models.providers import ModelProvider, get_provider
from stillhouse.tasks import DEFAULT_TASK, Task

MIN_PROBABILITY = 1e-30
SIGMOID_EPSILON = 1e-7


@dataclass
class OutputMapping:
    """How a network's outputs become the logits of the data set's classes. Model headers store these field names."""

    count: int
    picked: list[int] | None = None  # the output index of each class
    are_probabilities: bool = False  # from a softmax
    are_sigmoids: bool = False


class Classifier(nn.Module):
    """Maps prepared images, as uint8 or as floats in [0, 1], to logits of shape (image_count, class_count).

    Args:
        settings: The architecture and its preprocessing.
        shape: (channels, height, width) of the prepared images.
        classes: The class names, in the order of the logits.
        seed: Seeds the initial weights.
        outputs: The default is one logit for each of `classes`.
        task: Defines the meaning of the logits.
    """

    def __init__(
        self,
        settings: ModelConfig,
        shape: Sequence[int],
        classes: Sequence[str],
        seed: int = 0,
        outputs: OutputMapping | None = None,
        task: Task = DEFAULT_TASK,
    ) -> None:
        super().__init__()
        self.settings = get_provider(settings).resolve_config()
        self.shape = list(shape)
        self.classes = list(classes)
        self.outputs = outputs or OutputMapping(len(classes))
        self.task = task
        self.preprocess = Preprocessing(self.settings, shape)
        provider = self.provider
        try:
            with torch.random.fork_rng(devices=[]):  # preserves the caller's RNG state
                torch.default_generator.manual_seed(seed)
                self.net: nn.Module = provider.build_network(self.preprocess.shape, self.outputs.count)
        except TypeError as error:
            raise UserError(f"{self.settings.architecture} does not accept these `arguments`: {error}") from None
        self.channels_last = provider.supports_channels_last
        if self.channels_last:
            self.net.to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 5:  # several tiles of each image, (image_count, tile_count, channels, height, width)
            return pool_logits(self(images.flatten(0, 1)).unflatten(0, images.shape[:2]), (1,))
        logits = self.compute_raw_outputs(images)
        if self.outputs.are_probabilities:
            logits = logits.float().clamp(min=MIN_PROBABILITY).log()
        if self.outputs.are_sigmoids:
            logits = logits.float().logit(SIGMOID_EPSILON)
        # A binary classifier's one output is the logit of its second class.
        if self.outputs.count == 1 and not self.task.is_multilabel:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return logits[:, self.outputs.picked] if self.outputs.picked else logits

    def compute_raw_outputs(self, images: Tensor) -> Tensor:
        """Compute the network's outputs before `outputs` is applied, shape (image_count, outputs.count)."""
        output = self.net(self.prepare_inputs(images))
        if isinstance(output, dict):  # as from transformers
            output = output.get("logits")
        elif isinstance(output, tuple | list):  # auxiliary logits may follow in train mode
            output = output[0]
        if not isinstance(output, Tensor):
            raise UserError(f'{self.settings.architecture} must return logits: alone, first, or under "logits".')
        return output[:, None] if output.ndim == 1 else output

    def prepare_inputs(self, images: Tensor) -> Tensor:
        """Convert prepared images to the input of `net`."""
        inputs = self.preprocess(images)
        return inputs.to(memory_format=torch.channels_last) if self.channels_last else inputs

    @property
    def provider(self) -> ModelProvider:
        return get_provider(self.settings)

    @property
    def parameter_count(self) -> int:
        return self.provider.count_parameters(self.net)

    def set_preprocessing(self, changes: dict[str, Any]) -> None:
        """Update the fields of `settings` in `changes`, such as `mean`, and rebuild the preprocessing."""
        self.settings = self.settings.model_copy(update=changes)
        self.preprocess = Preprocessing(self.settings, self.shape).to(self.preprocess.scale.device)

    def create_blank_images(self, image_count: int = 2) -> Tensor:
        """Create black images of shape (image_count, *shape) on the model's device."""
        return self.preprocess.scale.new_zeros(image_count, *self.shape)

    @torch.no_grad()
    def check_shapes(self, crop_size: Sequence[int] | None = None) -> None:
        """Raise `UserError` if the network does not fit the classes, or the images or their crops of `crop_size`."""
        name = self.settings.architecture
        images = self.create_blank_images()
        if crop_size:
            images = images.new_zeros(2, self.shape[0], *crop_size)
        try:
            output_shape = list(self.compute_raw_outputs(images).shape[1:])
        except (RuntimeError, AssertionError, ValueError) as error:
            if crop_size:
                raise UserError(f"{name} takes images of one size only, so this must be 1.") from None
            raise UserError(
                f"{name} cannot take images of shape {self.preprocess.shape}: {get_first_line(error)} "
                "Set its `size`, and give `mean` and `std` one value for each of its channels."
            ) from None
        if output_shape != [self.outputs.count]:
            raise UserError(
                f"{name} has outputs of shape {output_shape}, but there are {self.outputs.count} classes. "
                "A teacher's `classes` (--classes) must list one for each output, in order."
            )


def remove_downscaling(model: Classifier) -> Classifier:
    """Return `model` with its input at the network's size: resizing can cost more than a mobile network does.

    Thumbnails are cheap to enlarge, so they remain the input.
    """
    size = model.preprocess.uncropped_size
    if size == model.shape[1:] or math.prod(model.shape[1:]) <= min(math.prod(size), MAX_THUMBNAIL_AREA):
        return model
    model = copy.deepcopy(model)
    model.shape = [model.shape[0], *size]
    model.preprocess = Preprocessing(model.settings, model.shape)
    return model

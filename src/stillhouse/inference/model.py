"""The interface of a stored model that is open for inference, in any runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.resizing import ResizeTransform

UNFAMILIAR_ABOVE = 1.0  # unfamiliarity is a distance from the training images, in units of its threshold


class InferenceModel(ABC):
    has_patch_logits = False  # whether the network classifies each patch of the whole input, and then pools

    def __init__(self, metadata: ModelMetadata, batch_size: int) -> None:
        self.metadata = metadata
        self.batch_size = batch_size

    @abstractmethod
    def prepare_inputs(self, images: np.ndarray) -> np.ndarray:
        """Convert prepared `images`, shape (image_count, channels, height, width), to the input of `run_batch`."""

    @abstractmethod
    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Logits for at most `batch_size` inputs. This is the call that benchmarks time."""

    def run_batch_with_unfamiliarity(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """`run_batch`, and the unfamiliarity of each input, shape (image_count,), if the model computes it."""
        return self.run_batch(inputs), None

    def run_unguarded_batch(self, inputs: np.ndarray) -> np.ndarray:
        """`run_batch` without the flattening of unfamiliar images' logits."""
        return self.run_batch(inputs)

    def run_patch_batch(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With `has_patch_logits`: `run_unguarded_batch`, and the (batch, class_count, rows, columns) it pools."""
        raise NotImplementedError

    def compute_logits(
        self, images: np.ndarray, advance: Callable[[int], object] = lambda image_count: None
    ) -> np.ndarray:
        """Logits of shape (image_count, class_count) for prepared `images`. `advance` receives each batch's size."""
        return self.compute_outputs(images, advance)[0]

    def compute_outputs(
        self, images: np.ndarray, advance: Callable[[int], object] = lambda image_count: None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`compute_logits`, and whether each image is unfamiliar."""
        batch_logits, batch_flags = [], []
        for start in range(0, max(len(images), 1), self.batch_size):  # no images give one empty batch
            inputs = self.prepare_inputs(images[start : start + self.batch_size])
            logits, scores = self.run_batch_with_unfamiliarity(inputs)
            batch_logits.append(logits)
            batch_flags.append(np.zeros(len(logits), bool) if scores is None else scores > UNFAMILIAR_ABOVE)
            advance(len(inputs))
        return np.concatenate(batch_logits), np.concatenate(batch_flags)

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

    @property
    def shape(self) -> list[int]:
        return self.metadata.input_shape

    @property
    def decode_shape(self) -> list[int]:
        return self.metadata.decode_shape

    @property
    def framing(self) -> ResizeTransform:
        return self.metadata.resize_transform

    @property
    def unsure_below(self) -> float | None:
        return self.metadata.unsure_below

"""Run the teacher once on each view of each image, and store the views with its logits and features."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import ScoreConfig
from stillhouse.data.arrays import GrowingArray, save_array
from stillhouse.errors import UserError
from stillhouse.files import require_disk_space
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.progress import track_progress
from stillhouse.teacher.cached_teacher import CachedTeacher
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.training.augmentation import create_views
from stillhouse.training.checkpointing import CheckpointManager
from stillhouse.training.data_loader import ArrayGroup, Batch
from stillhouse.training.device import DeviceContext

logger = logging.getLogger(__name__)

MAX_FEATURE_MAGNITUDE = 6e4  # features are stored as float16
PIXEL_VALUES_PER_BLOCK = 2**21
MIN_BLOCK_SIZE = 64
RANDOM_STREAM_ID = -2  # separates scoring's random numbers from those of training


class TeacherModel(Protocol):
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (image_count, class_count) and features (image_count, feature_count) of prepared `images`."""


class NetworkTeacher:
    """A TeacherModel that runs the whole network, with the images sharded across the processes."""

    def __init__(self, model: Classifier, layer: str, runtime: DeviceContext) -> None:
        self.extractor = FeatureExtractor(model, layer).eval().to(runtime.device)
        self.runtime = runtime
        self.batch_size = runtime.get_inference_batch_size(model.preprocess.shape)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self.runtime.run_inference(self.extractor, images, self.batch_size, use_autocast=True)
        return logits, features


def create_teacher_model(
    model: Classifier, layer: str, runtime: DeviceContext, cache_directory: Path | None = None
) -> TeacherModel:
    """Wrap `model` so that it returns its logits and the features of `layer`.

    Frozen backbones cache their features in `cache_directory`. Pass it for unaugmented images only, since they recur.
    """
    if cache_directory and model.settings.provider_spec.is_ensemble and layer == "features":
        return CachedTeacher(model, runtime, cache_directory)
    return NetworkTeacher(model, layer, runtime)


@torch.no_grad()
def run_teacher(teacher: TeacherModel, images: Tensor) -> dict[str, Tensor]:
    """The `logits` and the float16 `features` of `images`, with one row for each image."""
    logits, features = teacher(images)
    if not logits.isfinite().all():
        raise UserError(
            "the teacher's outputs are NaN or infinite. Check its weights, and `mean` and `std` under `teacher.model`."
        )
    return {"logits": logits, "features": features.clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE).half()}


class SubsetScorer:
    """Scores the views of one subset, resumably: call `score_views`, and then `move_to_store`.

    Args:
        arrays: The subset's unaugmented `images`, and its `labels` if it has any.
        example_images: Any prepared images. They determine the arrays' shapes and dtypes, even for an empty subset.
        checkpoints: Records progress. Its directory holds the arrays until they are complete.
    """

    def __init__(
        self,
        teacher: TeacherModel,
        subset: str,
        arrays: ArrayGroup,
        example_images: Tensor,
        settings: ScoreConfig,
        checkpoints: CheckpointManager,
    ) -> None:
        self.teacher = teacher
        self.subset = subset
        self.checkpoints = checkpoints
        self.runtime = checkpoints.runtime
        self.staging_store = ScoreStore(checkpoints.directory)
        self.arrays = {column: self.runtime.move_to_device(array) for column, array in arrays.items()}
        self.augmentation = settings.get_augmentation(subset)
        self.views_per_image = settings.get_view_count(subset)
        self.row_count = len(arrays["images"]) * self.views_per_image

        examples = {"images": example_images, **run_teacher(teacher, example_images)}
        if subset == "labeled":
            examples["labels"] = torch.tensor(arrays.get("labels", np.zeros(0, np.int64))[:1])
        self.example_rows = {column: rows[:1].cpu().numpy() for column, rows in examples.items()}
        # A single view is the prepared image, whose pixels and label are on disk already.
        self.stored_columns = list(examples) if self.views_per_image > 1 else ["logits", "features"]

    @property
    def byte_count(self) -> int:
        return self.row_count * sum(self.example_rows[column].nbytes for column in self.stored_columns)

    def score_views(self, seed: int) -> None:
        """Write the arrays to the checkpoint directory, resuming from the last checkpoint."""
        scored_count = torch.tensor(0)
        state = {"done": scored_count}
        self.checkpoints.restore_state(self.subset, state)
        start_row = int(scored_count)
        writers = self.open_writers(start_row) if self.runtime.is_main else {}
        title = f"scoring {self.subset}" if self.runtime.is_main else None
        with track_progress(title, self.row_count, start_row) as advance:
            for block in self.iter_blocks(seed, start_row):
                block |= run_teacher(self.teacher, block["images"])
                for column, writer in writers.items():
                    writer.append(block[column].cpu().numpy())
                scored_count.add_(len(block["images"]))
                advance(len(block["images"]))
                if self.checkpoints.is_due:
                    self.checkpoints.save_state(self.subset, state)
        self.checkpoints.save_state(self.subset, state)
        for writer in writers.values():
            writer.finish()

    def move_to_store(self, store: ScoreStore) -> None:
        self.write_empty_arrays(store)
        self.checkpoints.save_state(self.subset, {"done": torch.tensor(0)})  # moved files cannot be resumed
        if self.runtime.is_main:
            for column in self.stored_columns:
                shutil.move(self.staging_store.get_path(self.subset, column), store.get_path(self.subset, column))

    def write_empty_arrays(self, store: ScoreStore) -> None:
        if self.runtime.is_main:
            for column, row in self.example_rows.items():
                save_array(store.get_path(self.subset, column), row[:0])

    def open_writers(self, start_row: int) -> dict[str, GrowingArray]:
        remaining_copies = 2 - start_row / max(self.row_count, 1)  # DVC's cache holds the second copy
        require_disk_space(int(remaining_copies * self.byte_count), "lower `score.max_gigabytes`")
        if 0 < start_row < self.row_count:
            logger.info(f"scoring: resuming at view {start_row} of {self.row_count}")
        writers = {}
        for column in self.stored_columns:
            row = self.example_rows[column]
            path = self.staging_store.get_path(self.subset, column)
            writers[column] = GrowingArray(path, row.shape[1:], row.dtype, keep_rows=start_row)
        return writers

    def iter_blocks(self, seed: int, start_row: int) -> Iterator[Batch]:
        """View 0 is unaugmented. Later views are shuffled, so that each image is mixed with different images."""
        runtime = self.runtime
        image_count = len(self.arrays["images"])
        block_size = max(MIN_BLOCK_SIZE, PIXEL_VALUES_PER_BLOCK // int(np.prod(self.example_rows["images"].shape)))
        first_view, first_index = divmod(start_row, max(image_count, 1))
        for view in range(first_view, self.views_per_image):
            generator = runtime.create_generator(seed, RANDOM_STREAM_ID, view)
            permutation = torch.randperm(image_count, generator=generator, device=runtime.device)
            for start in range(first_index if view == first_view else 0, image_count, block_size):
                stop = min(start + block_size, image_count)
                indices = permutation[start:stop] if view > 0 else torch.arange(start, stop)
                block = {column: runtime.gather_rows(array, indices) for column, array in self.arrays.items()}
                if view > 0:
                    generator = runtime.create_generator(seed, RANDOM_STREAM_ID, view, start)
                    block["images"] = create_views(block["images"], self.augmentation, generator)
                yield block

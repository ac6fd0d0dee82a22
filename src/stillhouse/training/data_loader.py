"""Shuffled, augmented batches. A batch depends only on the seed and the step, so a resumed run gets the same ones."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import AugmentationConfig
from stillhouse.data.prepared import NO_LABEL
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.training.augmentation import NO_TARGETS, apply_augmentations
from stillhouse.training.device import DeviceContext

NO_AUGMENTATION = AugmentationConfig()

# Columns by name, with one row for each image: `images`, and any of `labels`, `targets`, `logits` and `features`.
Batch = dict[str, Tensor]
ArrayGroup = dict[str, np.ndarray]


class BatchLoader:
    """Batches in two stages: `iter_batches` gathers stored rows, and `augment_batch` makes the objective's input.

    Args:
        runtime: The device and the process group.
        parts: Groups of arrays that are sampled as one data set, such as the labelled and the unlabelled subset. One
            index tensor selects from all arrays of a part, so that its columns stay aligned.
        class_count: If positive, `labels` become the `targets` of `task`, with zeros for an unlabelled row. If 0,
            labels are dropped.
        augmentation: The random transforms.
        crop_size: The (height, width) of random crops. None keeps the image size.
        task: Encodes labels as targets.
    """

    def __init__(
        self,
        runtime: DeviceContext,
        parts: Sequence[ArrayGroup],
        class_count: int = 0,
        augmentation: AugmentationConfig = NO_AUGMENTATION,
        crop_size: Sequence[int] | None = None,
        task: Task = DEFAULT_TASK,
    ) -> None:
        self.runtime = runtime
        self.class_count = class_count
        self.augmentation = augmentation
        self.crop_size = crop_size
        self.task = task
        self.parts: list[Batch] = []
        for part in parts:
            columns = self.select_columns(part)
            self.parts.append({name: runtime.move_to_device(array) for name, array in columns.items()})

    def __len__(self) -> int:
        return sum(len(part["images"]) for part in self.parts)

    def get_batch_size(self, batch_size: int) -> int:
        """`batch_size`, limited to the row count."""
        return min(batch_size, len(self))

    def count_steps_per_epoch(self, batch_size: int) -> int:
        """The number of full batches. An epoch drops the remaining rows."""
        return len(self) // self.get_batch_size(batch_size)

    def iter_batches(self, batch_size: int, seed: int, first_step: int = 0) -> Iterator[Batch]:
        """An infinite stream of batches of stored rows, from `first_step` on, reshuffled for each epoch."""
        batch_size = self.get_batch_size(batch_size)
        steps_per_epoch = self.count_steps_per_epoch(batch_size)
        epoch, first_batch = divmod(first_step, steps_per_epoch)
        while True:
            generator = self.runtime.create_generator(seed, epoch)
            permutation = torch.randperm(len(self), generator=generator, device=self.runtime.device)
            batch_indices = permutation[: steps_per_epoch * batch_size].view(steps_per_epoch, batch_size)
            for indices_by_part in zip(*self.split_by_part(batch_indices[first_batch:]), strict=True):
                yield self.gather_batch(indices_by_part)
            epoch += 1
            first_batch = 0

    def augment_batch(self, raw_batch: Batch, generator: torch.Generator) -> Batch:
        """Encode the targets of `raw_batch`, augment its images, and return this process's shard.

        The whole batch is augmented before sharding, so that the views do not depend on the process count.
        """
        batch = dict(raw_batch)
        if self.class_count:
            batch["targets"] = self.task.encode_targets(batch.pop("labels"), self.class_count)
        if self.augmentation.changes_images:
            batch["images"], targets = apply_augmentations(
                batch["images"], self.augmentation, generator, batch.get("targets", NO_TARGETS), self.crop_size
            )
            if self.class_count:
                batch["targets"] = targets
        if self.runtime.world_size == 1:
            return batch
        return {name: column[self.runtime.get_rank_slice(len(column))] for name, column in batch.items()}

    def select_columns(self, part: ArrayGroup) -> ArrayGroup:
        """Give `part` a `labels` column if and only if targets are needed."""
        if self.class_count:
            row_shape = [self.class_count] if self.task.is_multilabel else []
            return {"labels": np.full([len(part["images"]), *row_shape], NO_LABEL, np.int8)} | part
        return {name: array for name, array in part.items() if name != "labels"}

    def split_by_part(self, batch_indices: Tensor) -> Iterator[Sequence[Tensor]]:
        """For each part, its own row indices in each batch of `batch_indices`, shape (batch_count, batch_size).

        A whole epoch is split at once, since counting the rows synchronises with the GPU.
        """
        for part in self.parts:
            row_count = len(part["images"])
            is_in_part = (batch_indices >= 0) & (batch_indices < row_count)
            yield batch_indices[is_in_part].split(is_in_part.sum(1).tolist())
            batch_indices = batch_indices - row_count

    def gather_batch(self, indices_by_part: Sequence[Tensor]) -> Batch:
        batch = {}
        for name in self.parts[0]:
            chunks = [
                self.runtime.gather_rows(part[name], indices)
                for part, indices in zip(self.parts, indices_by_part, strict=True)
            ]
            batch[name] = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        return batch

"""Training, from the entry point down: `Trainer.fit` calls `run_training_loop`, which repeats a `TrainingStep`."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import ComputeConfig, TrainingConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sampling import select_test_rows
from stillhouse.errors import UserError
from stillhouse.evaluation.logits import EVALUATION_SUBSETS, Logits
from stillhouse.models.classifier import Classifier
from stillhouse.progress import track_progress
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.training.batch_norm import fold_frozen_batch_norms, recalibrate_batch_norm
from stillhouse.training.checkpointing import CheckpointManager
from stillhouse.training.cuda_graphs import capture_step
from stillhouse.training.data_loader import ArrayGroup, Batch, BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.optimizers import (
    compute_learning_rate,
    create_optimizers,
    get_optimizer_state,
    step_optimizers,
)
from stillhouse.training.reparameterization import apply_locality_mask, apply_whitening

logger = logging.getLogger(__name__)

CURVE_POINT_COUNT = 10
DIVERGENCE_CHECK_INTERVAL = 256  # in steps

History = list[dict[str, float]]  # for each logged step: `step`, the mean loss terms and the validation score


class DivergenceError(UserError):
    """The loss or the weights became NaN or infinite."""


@dataclass
class TrainingResult:
    """A trained model, with its `logits` on the evaluation subsets and any `metrics` specific to its training."""

    model: Classifier
    logits: Logits
    history: History = field(default_factory=list)
    images_seen: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


class Trainer:
    """Fits and evaluates models on one data set.

    Args:
        data: The prepared data set.
        compute: The device, precision and process settings.
        checkpoint_directory: Where training state is saved for resuming. None disables checkpoints.
        title: Names the job in progress bars and messages.
        teacher_logits: The teacher's logits on the evaluation subsets. If the validation subset has no labels, the
            validation score is agreement with the teacher's predictions.
        task: The data set's task.
        max_test_images: Limits the test images that models are evaluated on, if they have labels.
    """

    def __init__(
        self,
        data: PreparedDataset,
        compute: ComputeConfig,
        checkpoint_directory: Path | None = None,
        title: str = "training",
        teacher_logits: Logits | None = None,
        task: Task = DEFAULT_TASK,
        max_test_images: int | None = None,
    ) -> None:
        self.data = data
        self.max_test_images = max_test_images
        self.title = title
        self.teacher_logits = teacher_logits
        self.runtime = DeviceContext(compute)
        self.checkpoints = CheckpointManager(checkpoint_directory, self.runtime) if checkpoint_directory else None
        self.val_images = self.runtime.move_to_device(data.get_images("val"))
        self.val_targets = data.get_labels("val")
        self.task = task
        self.has_val_labels = self.val_targets is not None
        if self.val_targets is None and teacher_logits:
            self.val_targets = task.decode_labels(teacher_logits["val"])

    @cached_property
    def test_rows(self) -> np.ndarray:
        """The test images to evaluate on. It is lazy, since the score stage does not depend on them."""
        return select_test_rows(self.data, self.max_test_images)

    def fit(
        self,
        model: Classifier,
        objective: SupervisedObjective,
        batches: BatchLoader,
        settings: TrainingConfig,
        steps: int,
        seed: int,
        is_warm_start: bool = False,
    ) -> TrainingResult:
        """Train `model`, which `objective` contains, in place for `steps` steps, and evaluate it.

        With `is_warm_start` the weights are already trained, so reparameterisation preserves the model's outputs.
        """
        model.to(self.runtime.device)
        validate = partial(self.validate, model)
        with (
            apply_whitening(model, batches.parts[-1]["images"], keep_function=is_warm_start),
            apply_locality_mask(model, seed, keep_function=is_warm_start),
            fold_frozen_batch_norms(model),
        ):
            history = run_training_loop(
                objective, batches, settings, steps, seed, validate, self.checkpoints, self.title
            )
        if batches.crop_size and list(batches.crop_size) != model.preprocess.shape[1:]:
            recalibrate_batch_norm(model, batches, seed)
        return self.create_result(model, history, steps * batches.get_batch_size(settings.batch_size))

    def create_result(self, model: Classifier, history: History, images_seen: int) -> TrainingResult:
        """Evaluate `model`, and name the `val` column of `history` after its metric, such as `val_accuracy`."""
        metric = self.task.primary_metric if self.has_val_labels else "agreement"
        for point in history:
            point[f"val_{metric}"] = round(point.pop("val"), 6)
        return TrainingResult(model, self.evaluate(model), history, images_seen)

    def validate(self, model: Classifier) -> float:
        return self.score_val_logits(self.compute_logits(model, self.val_images, use_autocast=True))

    def score_val_logits(self, logits: np.ndarray) -> float:
        """The task's primary metric or, without validation labels, the agreement with the teacher."""
        assert self.val_targets is not None
        if self.has_val_labels:
            return self.task.compute_score(logits, self.val_targets)
        return float(self.task.score_predictions(logits, self.val_targets).mean())

    def evaluate(self, model: Classifier) -> Logits:
        """The logits of `model` on each evaluation subset."""
        logits = {}
        for subset in EVALUATION_SUBSETS:
            images = self.runtime.move_to_device(self.get_evaluated_images(subset))
            logits[subset] = self.compute_logits(model, images, title=f"{self.title} on {subset}")
        return self.pad_test_logits(logits)

    def get_evaluated_images(self, subset: str) -> np.ndarray:
        """The images of `subset` or, for the test subset, a sample of `max_test_images`."""
        images = self.data.get_images(subset)
        return images[self.test_rows] if subset == "test" and len(self.test_rows) < len(images) else images

    def pad_test_logits(self, logits: Logits) -> Logits:
        """Give the `logits` of `get_evaluated_images` one row for each test image, with NaN outside the sample."""
        image_count = len(self.data.get_images("test"))
        padded = np.full((image_count, len(self.data.classes)), np.nan, np.float32)
        padded[self.test_rows] = logits["test"]
        return logits | {"test": padded}

    def compute_logits(
        self, model: Classifier, images: Tensor, use_autocast: bool = False, title: str | None = None
    ) -> np.ndarray:
        """Logits of shape (image_count, class_count). `title` names the progress bar.

        Without `use_autocast` this runs in fp32, so that reported metrics are those of the exported model.
        """
        if not len(images):
            return np.zeros((0, len(model.classes)), np.float32)
        batch_size = self.runtime.get_inference_batch_size(model.preprocess.shape)
        outputs = self.runtime.run_inference(model.to(self.runtime.device), images, batch_size, use_autocast, title)
        return outputs[0].cpu().numpy()

    def get_subset_arrays(self, subset: str) -> ArrayGroup:
        """The `images` of `subset`, and its `labels` if it has any."""
        arrays = {"images": self.data.get_images(subset)}
        labels = self.data.get_labels(subset)
        if labels is not None:
            arrays["labels"] = labels
        return arrays

    def get_class_weights(self, settings: TrainingConfig) -> Tensor | None:
        """The task's class weights if `settings.balance` is set and there are labels."""
        labels = self.data.get_labels("labeled") if settings.balance else None
        return None if labels is None else self.task.compute_class_weights(labels, len(self.data.classes))


def run_training_loop(
    objective: SupervisedObjective,
    batches: BatchLoader,
    settings: TrainingConfig,
    steps: int,
    seed: int,
    validate: Callable[[], float] = lambda: 0,
    checkpoints: CheckpointManager | None = None,
    title: str = "training",
) -> History:
    """Minimise `objective` for exactly `steps` steps, and leave it in eval mode.

    Args:
        objective: Holds the trainable parameters, and computes the loss terms of a batch.
        batches: The training data.
        settings: The batch size, optimizer and learning rate schedule.
        steps: The total step count, including any steps that a checkpoint restores.
        seed: Determines shuffling, augmentation and dropout, and names the checkpoint.
        validate: Returns the validation score. It is called in eval mode at each logged step.
        checkpoints: Saves and restores the training state. A resumed run is byte-identical to an uninterrupted one.
        title: Names the job in the progress bar and messages.

    Returns:
        The learning curve, with the validation score under `val`.
    """
    runtime = batches.runtime
    batch_size = batches.get_batch_size(settings.batch_size)
    if batch_size < 2 * runtime.world_size:
        raise UserError(
            f"a batch of {batch_size} images (batch_size={settings.batch_size}, {len(batches)} training images) is too "
            f"small for {runtime.world_size} processes: each needs two. Raise batch_size, or use fewer processes."
        )

    step = TrainingStep(objective.to(runtime.device).train(), batches, settings)
    curve = LearningCurve(objective.terms, steps)
    checkpointed_step_count = torch.tensor(0)
    checkpoint_name = f"seed{seed}"
    state = {"done": checkpointed_step_count, "curve": curve.points, **step.state}
    if checkpoints:
        checkpoints.restore_state(checkpoint_name, state)
    first_step = int(checkpointed_step_count)
    if first_step and runtime.is_main:
        logger.info(f"{title}: resuming at step {first_step} of {steps}")

    run_step = capture_step(step, batches.iter_batches(batch_size, seed), steps)
    raw_batches = batches.iter_batches(batch_size, seed, first_step)
    with track_progress(title if runtime.is_main else None, steps * batch_size, first_step * batch_size) as advance:
        for step_index in range(first_step, steps):
            step.prepare_step(seed, step_index, compute_learning_rate(settings, step_index, steps))
            run_step(next(raw_batches))
            advance(batch_size)

            completed_steps = step_index + 1
            is_logging_step = completed_steps in curve.logging_steps
            if is_logging_step or completed_steps % DIVERGENCE_CHECK_INTERVAL == 0:
                check_divergence(step.loss_sums, settings, title, completed_steps)
            if is_logging_step:
                runtime.broadcast_tensors(objective.buffers())  # batch norm statistics differ between processes
                objective.eval()
                curve.add_point(completed_steps, step.loss_sums / runtime.world_size, validate())
                step.loss_sums.zero_()
                objective.train()

            # A run that has a checkpoint also saves its final state, since a later seed may be interrupted.
            needs_final_checkpoint = completed_steps == steps and checkpointed_step_count > 0
            if checkpoints and (checkpoints.is_due or needs_final_checkpoint):
                checkpointed_step_count.fill_(completed_steps)
                checkpoints.save_state(checkpoint_name, state)

    objective.eval()
    parameter_sums = torch.stack([parameter.detach().sum() for parameter in objective.parameters()])
    check_divergence(parameter_sums, settings, title, steps)
    return curve.get_history()


class TrainingStep:
    """Augmentation, forward pass, backward pass and optimizer update for one batch.

    Everything that varies between steps is in tensors and generators, so that a CUDA graph can capture `__call__`.
    """

    def __init__(self, objective: SupervisedObjective, batches: BatchLoader, settings: TrainingConfig) -> None:
        self.objective = objective
        self.batches = batches
        self.runtime = batches.runtime
        self.distributed_objective = self.runtime.wrap_distributed(objective)
        self.optimizers = create_optimizers(objective, settings)
        self.create_kernel_context = self.runtime.select_training_kernels(objective)
        self.steps_per_epoch = batches.count_steps_per_epoch(settings.batch_size)
        self.generator = torch.Generator(self.runtime.device)
        self.learning_rate = torch.zeros((), device=self.runtime.device)
        # Accumulated on the device: reading a loss at every step would synchronise with the GPU.
        self.loss_sums = torch.zeros(len(objective.terms), device=self.runtime.device)

    @property
    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step modifies."""
        return {"sums": self.loss_sums, **self.objective.state_dict(), **get_optimizer_state(self.optimizers)}

    def prepare_step(self, seed: int, step_index: int, learning_rate: float) -> None:
        """Set the learning rate, and reseed from `seed` and `step_index` so that a resumed run draws the same."""
        epoch, batch_index = divmod(step_index, self.steps_per_epoch)
        self.runtime.seed_generator(self.generator, seed, epoch, batch_index)
        self.runtime.seed_generator(self.runtime.dropout_generator, seed, step_index, self.runtime.rank)
        self.learning_rate.fill_(learning_rate)

    def __call__(self, raw_batch: Batch) -> None:
        batch = self.batches.augment_batch(raw_batch, self.generator)
        with self.runtime.autocast(), self.create_kernel_context():
            terms = self.distributed_objective(batch)
        losses = torch.stack(list(terms.values()))
        if self.runtime.world_size > 1:  # shards may differ in size, but DDP weights their gradients equally
            losses = losses * (len(batch["images"]) * self.runtime.world_size / len(raw_batch["images"]))
        losses[0].backward()
        with self.runtime.autocast():  # for Muon's matrix products
            step_optimizers(self.optimizers, self.learning_rate)
        # Reduced at every step, so that the main process's checkpoint includes the losses of all processes.
        self.loss_sums.add_(self.runtime.all_reduce_sum(losses.detach()))


class LearningCurve:
    """The mean of each loss term and the validation score, at evenly spaced `logging_steps` out of `steps`.

    `points` is a tensor, so that a checkpoint can hold it.
    """

    def __init__(self, terms: Sequence[str], steps: int) -> None:
        self.column_names = [*terms, "val"]
        logging_steps = {math.ceil(steps * point / CURVE_POINT_COUNT) for point in range(1, CURVE_POINT_COUNT + 1)}
        self.logging_steps = sorted(logging_steps)
        self.points = torch.zeros(len(self.logging_steps), len(self.column_names))

    def add_point(self, completed_steps: int, loss_sums: Tensor, val_score: float) -> None:
        """`loss_sums` has the total of each term since the previous point."""
        index = self.logging_steps.index(completed_steps)
        previous_step = self.logging_steps[index - 1] if index else 0
        self.points[index, :-1] = loss_sums / (completed_steps - previous_step)
        self.points[index, -1] = val_score

    def get_history(self) -> History:
        rows = zip(self.logging_steps, self.points.tolist(), strict=True)
        return [{"step": step, **dict(zip(self.column_names, values, strict=True))} for step, values in rows]


def check_divergence(values: Tensor, settings: TrainingConfig, title: str, completed_steps: int) -> None:
    if not values.isfinite().all():
        raise DivergenceError(
            f"{title}: the loss became NaN or infinite by step {completed_steps}, "
            f"with learning_rate={settings.learning_rate:g}. Lower its learning_rate."
        )

"""Train a student from its block of settings. Stages, hyperparameter searches and benchmarks all use this module."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.config import ComputeConfig, DatasetConfig, ScoreConfig, StudentConfig
from stillhouse.data.arrays import RowView, take_sample
from stillhouse.data.prepared import PreparedDataset
from stillhouse.errors import UserError
from stillhouse.evaluation.logits import EVALUATION_SUBSETS, Logits, load_logits
from stillhouse.inference.resizing import resize_images
from stillhouse.losses.features import compute_feature_loss
from stillhouse.models.classifier import Classifier, remove_downscaling
from stillhouse.models.introspection import FeatureExtractor, freeze_layers, get_head
from stillhouse.models.serialization import load_model
from stillhouse.progress import track_progress
from stillhouse.tasks import DEFAULT_TASK, Task, get_task
from stillhouse.teacher.patch_store import PatchStore
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.teacher.student_adaptation import adapt_student
from stillhouse.training.augmentation import create_views
from stillhouse.training.data_loader import ArrayGroup, Batch, BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.tiles import TileLoader
from stillhouse.training.trainer import Trainer, TrainingResult
from stillhouse.training.warm_start import load_seed_weights

TERM_NAMES = {"labels": "label_loss", "responses": "response_loss", "features": "feature_loss"}  # by `loss` key
RESIZE_CHUNK_SIZE = 512  # in images


class StudentTrainer(Trainer):
    """Trains one student of a data set.

    Args:
        data: The prepared data set.
        dataset_directory: Holds the output directories of the data set's stages: `teacher`, `score` and the students.
        dataset: The data set's settings.
        name: The student's key in `dataset.students`.
        compute, checkpoint_directory, title: As for `Trainer`.
    """

    def __init__(
        self,
        data: PreparedDataset,
        dataset_directory: Path,
        dataset: DatasetConfig,
        name: str,
        compute: ComputeConfig,
        checkpoint_directory: Path | None = None,
        title: str = "training",
    ) -> None:
        teacher_logits = load_logits(dataset_directory / "teacher")[0] if dataset.students[name].uses_teacher else None
        super().__init__(data, compute, checkpoint_directory, title, teacher_logits, get_task(dataset.task))
        self.dataset_directory = dataset_directory
        self.dataset = dataset
        self.name = name
        self.score_store = ScoreStore(dataset_directory / "score")

    def train_student(self, settings: StudentConfig, seed: int) -> TrainingResult:
        """Build, train and evaluate the student for one `seed`. `settings` may be a variant of its block."""
        settings = adapt_student(self.dataset, settings, self.score_store)
        if settings.patch_steps:
            return self.train_patch_student(settings, seed)
        assert settings.model
        student = Classifier(settings.model, self.data.shape, self.data.classes, seed, task=self.task)
        start_images_seen = self.load_start_weights(student, settings, seed)

        teacher_sample = self.load_teacher_features("sample") if settings.loss.features else None
        class_weights = self.get_class_weights(settings)
        objective = StudentObjective(student, settings, seed, teacher_sample, class_weights, self.task)
        batches = self.create_batch_loader(settings, student)
        image_count = sum(len(self.data.get_images(subset)) for subset in settings.subsets)
        step_count = settings.get_step_count(image_count)
        result = self.fit(
            student, objective, batches, settings, step_count, seed, is_warm_start=bool(start_images_seen)
        )

        result.images_seen += start_images_seen
        if settings.loss.features:
            teacher_features = self.load_teacher_features("val")
            result.metrics = objective.measure_cosine_similarity(self.val_images, teacher_features, self.runtime)
        return result

    def train_patch_student(self, settings: StudentConfig, seed: int) -> TrainingResult:
        """Continue the patch network on tiles."""
        store = PatchStore(self.dataset_directory / "small_objects")
        student, info = store.load_network(), store.read_info()
        assert info
        start_images_seen = self.load_start_weights(student, settings, seed) or info.images_seen
        sample_count = settings.steps * settings.batch_size
        parts = []
        for subset in settings.subsets:
            arrays = self.get_subset_arrays(subset)
            if settings.uses_teacher:
                arrays["logits"] = self.load_plain_teacher_logits(subset, store)
            if len(arrays["images"]) > sample_count:  # tiles are located in no more images than the steps can draw
                rows = take_sample(np.arange(len(arrays["images"])), sample_count)
                arrays = {column: cast("np.ndarray", RowView([(array, rows)])) for column, array in arrays.items()}
            if len(arrays["images"]):
                parts.append(arrays)
        batches = TileLoader(self.runtime, student, parts, settings.augment, info.has_quarter_turns)
        objective = StudentObjective(student, settings, class_weights=self.get_class_weights(settings), task=self.task)
        result = self.fit(student, objective, batches, settings, settings.steps, seed)
        result.images_seen += start_images_seen
        return result

    def load_plain_teacher_logits(self, subset: str, store: PatchStore) -> np.ndarray:
        """For the unaugmented images, which are the first of the stored views, if any are stored."""
        images = self.data.get_images(subset)
        logits = self.score_store.read_array(subset, "logits")[: len(images)]
        if len(logits) == len(images):
            return logits
        return self.compute_logits(store.load_network(), self.runtime.move_to_device(images))

    def load_start_weights(self, student: Classifier, settings: StudentConfig, seed: int) -> int:
        """Load those of `settings.start`, if it names a student, and return the number of images that they saw."""
        start_name = self.dataset.get_start_student(settings)
        return load_seed_weights(self.dataset_directory / start_name, student, seed) if start_name else 0

    def create_batch_loader(self, settings: StudentConfig, student: Classifier) -> BatchLoader:
        """Batches with the teacher's outputs if the loss needs them: from the score stage, or else computed online."""
        subsets = [subset for subset in settings.subsets if len(self.data.get_images(subset))]
        class_count = len(self.data.classes) if settings.loss.labels else 0
        crop_size = settings.get_crop_size(student.preprocess.shape[1:])
        if settings.train_scale < 1 and crop_size == student.shape[1:]:  # the model would resize it like a whole image
            crop_size = [side - 1 for side in crop_size]
        options = (class_count, settings.augment, crop_size, self.task)

        if settings.uses_teacher and all(len(self.score_store.read_array(subset, "logits")) for subset in subsets):
            return BatchLoader(self.runtime, [self.load_scored_views(subset, settings) for subset in subsets], *options)
        parts = [self.get_subset_arrays(subset) for subset in subsets]
        if not settings.uses_teacher:
            return BatchLoader(self.runtime, parts, *options)
        teacher = load_model(self.dataset_directory / "teacher/model.safetensors")
        extractor = FeatureExtractor(teacher, self.dataset.score.teacher_layer)
        return OnlineTeacherLoader(self.runtime, parts, *options).set_teacher(extractor, self.dataset.score, subsets)

    def load_scored_views(self, subset: str, settings: StudentConfig) -> ArrayGroup:
        arrays = self.get_subset_arrays(subset)
        if self.dataset.score.get_view_count(subset) > 1:
            arrays = {column: self.score_store.read_array(subset, column) for column in arrays}
        teacher_columns = ["logits", "features"] if settings.loss.features else ["logits"]
        return arrays | {column: self.score_store.read_array(subset, column) for column in teacher_columns}

    def load_teacher_features(self, group: str) -> Tensor:
        return torch.tensor(self.score_store.read_array(group, "features")).float()

    def evaluate(self, model: Classifier) -> Logits:
        """Logits on the same pixels that the ONNX model receives, so that both have the same accuracy."""
        exported_model = model if self.dataset.export.resize_inside else remove_downscaling(model)
        if exported_model is model:
            return super().evaluate(model)
        return {subset: self.compute_resized_logits(exported_model, subset) for subset in EVALUATION_SUBSETS}

    def compute_resized_logits(self, model: Classifier, subset: str) -> np.ndarray:
        images = self.data.get_images(subset)
        chunks = []
        with track_progress(f"{self.title} on {subset}" if self.runtime.is_main else None, len(images)) as advance:
            for start in range(0, max(len(images), 1), RESIZE_CHUNK_SIZE):
                resized_images = resize_images(images[start : start + RESIZE_CHUNK_SIZE], model.shape)
                chunks.append(self.compute_logits(model, self.runtime.move_to_device(resized_images)))
                advance(len(resized_images))
        return np.concatenate(chunks)


class StudentObjective(SupervisedObjective):
    """A weighted sum of the label loss, the response loss on logits and the feature loss.

    Args:
        student: The model to train. The layers in `settings.freeze` are frozen in place.
        settings: The student's block.
        seed: Initialises `student_projection`, the trained projection of the student's features.
        teacher_sample: Teacher features of shape (image_count, teacher_width), to which `teacher_projection` is
            fitted. Required with `loss.features`.
        class_weights: For the label loss.
        task: Provides the label loss and the response loss.
    """

    def __init__(
        self,
        student: Classifier,
        settings: StudentConfig,
        seed: int = 0,
        teacher_sample: Tensor | None = None,
        class_weights: Tensor | None = None,
        task: Task = DEFAULT_TASK,
    ) -> None:
        model = FeatureExtractor(student, settings.student_layer) if settings.loss.features else student
        super().__init__(model, settings.label_smoothing, class_weights, task)
        self.settings = settings
        self.term_weights = {TERM_NAMES[key]: weight for key, weight in settings.weights.items()}
        self.terms = ("loss", *self.term_weights) if len(self.term_weights) > 1 else ("loss",)
        # Lists, so that these layers are not registered as submodules a second time.
        self.frozen_layers = freeze_layers(student, settings.freeze)
        self.heads = [get_head(student)] if settings.head_rate != 1 or settings.dropout else []
        if isinstance(model, FeatureExtractor):
            assert teacher_sample is not None
            width = get_projection_width(settings, model.width, teacher_sample.shape[1])
            torch.manual_seed(seed)
            self.student_projection = nn.Linear(model.width, width)
            self.teacher_projection: nn.Module = FrozenProjection(teacher_sample, width)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`batch` has `images`, and for each active term `targets`, or the teacher's `logits` or `features`."""
        loss_config = self.settings.loss
        with self.register_head_dropout():
            output = self.model(batch["images"])
        logits = output[0] if loss_config.features else output

        terms = {}
        if loss_config.labels:
            terms["label_loss"] = self.compute_label_loss(logits, batch)
        if loss_config.responses:
            terms["response_loss"] = self.task.compute_response_loss(logits.float(), batch["logits"], self.settings)
        if loss_config.features:
            stride = self.settings.feature_stride
            terms["feature_loss"] = self.compute_feature_loss(output[1][::stride], batch["features"][::stride])
        terms["loss"] = torch.stack([self.term_weights[name] * term for name, term in terms.items()]).sum()
        return {name: terms[name] for name in self.terms}

    def compute_feature_loss(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        student_projection = self.student_projection(student_features)
        teacher_projection = self.teacher_projection(teacher_features.to(student_projection.dtype))
        with torch.autocast(student_projection.device.type, enabled=False):
            return compute_feature_loss(student_projection, teacher_projection, self.settings.feature_loss)

    def register_head_dropout(self) -> AbstractContextManager:
        """Apply dropout to the head's input until the context exits, so that the student itself is unchanged."""
        if not self.settings.dropout:
            return nullcontext()
        return self.heads[0].register_forward_pre_hook(
            lambda _, inputs: F.dropout(inputs[0], self.settings.dropout, self.training)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.frozen_layers:
            layer.eval()
        return self

    def get_learning_rate_multipliers(self) -> dict[Tensor, float]:
        layers = [*self.heads, self.student_projection] if self.settings.loss.features else self.heads
        return {parameter: self.settings.head_rate for layer in layers for parameter in layer.parameters()}

    @torch.no_grad()
    def measure_cosine_similarity(
        self, images: Tensor, teacher_features: Tensor, runtime: DeviceContext
    ) -> dict[str, float]:
        """The mean cosine of the two projections for the same image, and for different images.

        `teacher_features` has one row for each of `images`. Projections that have collapsed score high on both.
        """

        def project_student(batch: Tensor) -> Tensor:
            return self.student_projection(self.model(batch)[1])

        student_projection = runtime.run_inference(project_student, images, batch_size=128)[0]
        teacher_projection = self.teacher_projection(teacher_features.to(runtime.device))
        permutation = torch.randperm(len(images), generator=runtime.create_generator(0), device=runtime.device)
        matched = F.cosine_similarity(student_projection, teacher_projection)
        mismatched = F.cosine_similarity(student_projection[permutation], teacher_projection[permutation.roll(1)])
        return {"cosine_matched": float(matched.mean()), "cosine_mismatched": float(mismatched.mean())}


def get_projection_width(settings: StudentConfig, *feature_widths: int) -> int:
    """`settings.projection_width`, or by default the smallest multiple of 16 above all `feature_widths`."""
    max_width = max(feature_widths)
    if settings.projection_width and settings.projection_width <= max_width:
        raise UserError(
            f"projection_width must be above {max_width}, the width of the widest matched layer, or null; "
            f"got projection_width={settings.projection_width}."
        )
    return settings.projection_width or max_width // 16 * 16 + 16


class FrozenProjection(nn.Module):
    """The teacher's affine map: centre, scale to unit variance, and zero-pad to `width`, which preserves angles.

    It is frozen because two trained maps collapse to one constant, which has a perfect cosine and no information.
    """

    mean: Tensor

    def __init__(self, sample: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", sample.mean(0))
        self.scale = 1 / max(float((sample - self.mean).std()), 1e-6)
        self.padding = width - sample.shape[1]

    def forward(self, features: Tensor) -> Tensor:
        standardized = (features - self.mean.to(features.dtype)).mul_(self.scale)
        return F.pad(standardized, (0, self.padding))


class OnlineTeacherLoader(BatchLoader):
    """Creates views and runs the teacher on each batch, for data sets whose views are too large to store."""

    def set_teacher(self, teacher: FeatureExtractor, settings: ScoreConfig, subsets: Sequence[str]) -> Self:
        """Call before the first batch. The views are distributed like those that `settings` stores for `subsets`."""
        self.teacher = teacher.eval().to(self.runtime.device)
        self.unaugmented_fraction = 1 / max(map(settings.get_view_count, subsets))
        self.view_augmentation = settings.get_augmentation("labeled" if self.class_count else "unlabeled")
        return self

    @torch.no_grad()
    def augment_batch(self, raw_batch: Batch, generator: torch.Generator) -> Batch:
        images = raw_batch["images"]
        draws = torch.rand(len(images), 1, 1, 1, generator=generator, device=images.device)
        is_unaugmented = draws < self.unaugmented_fraction
        views = torch.where(is_unaugmented, images, create_views(images, self.view_augmentation, generator))
        with self.runtime.autocast():
            logits, features = self.teacher(views[self.runtime.get_rank_slice(len(views))])
        batch = super().augment_batch(raw_batch | {"images": views}, generator)
        return batch | {"logits": logits.float(), "features": features}

"""Settings of a student: its model, initial weights, training subsets and loss terms."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stillhouse.config.base import BaseConfig, Count, NonNegative, Positive
from stillhouse.config.model import LayerName, ModelConfig
from stillhouse.config.stages import TrainingConfig

FRESH_START = "fresh"
# The settings that have an effect only through each term of the loss.
TERM_KEYS = {
    "labels": {"label_smoothing", "balance"},
    "responses": {"response_loss", "temperature", "direction", "standardize", "alpha"},
    "features": {"feature_loss", "student_layer", "projection_width", "feature_stride", "alpha"},
}


class LossConfig(BaseConfig):
    """The weight of each term of a student's loss. `labels` or `responses` must be above 0."""

    labels: NonNegative = Field(default=0.0, description="The weight of the cross-entropy with the true labels.")
    responses: NonNegative = Field(default=0.0, description="The weight of `response_loss`, on the teacher's logits.")
    features: NonNegative = Field(default=0.0, description="The weight of `feature_loss`, on the teacher's features.")


class StudentConfig(TrainingConfig):
    """A student also takes the keys of [every stage that trains](#every-stage-that-trains).

    Its own `augment` is applied on top of the scored views, and the teacher's outputs for those views are kept.
    """

    model: ModelConfig | None = Field(
        default=None, description="The student's [model](#models). Null is the data set's `student`."
    )
    start: str = Field(
        default=FRESH_START,
        description="`fresh`, or the name of a student above it, with the same model, whose final weights initialize "
        "it. `baseline` is short for `baseline_student`.",
    )
    subsets: list[Literal["labeled", "unlabeled"]] = Field(
        min_length=1,
        description="A list of `labeled`, `unlabeled` or both. All their images, or views, are sampled equally often.",
    )
    loss: LossConfig = Field(description="The weights of the loss terms. See [`loss`](#loss).")
    steps: Count = Field(description="The number of optimizer steps.")
    steps_for: Count | None = Field(
        default=None,
        description="The number of images that `steps` was chosen for. With more in the `subsets`, the steps grow in "
        "proportion.",
    )
    head_rate: Positive = Field(
        default=1.0,
        description="The learning rate multiplier of the last layer and of the feature projection, which are newly "
        "initialized in a pretrained network.",
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = Field(
        default=0.0, description="The dropout probability of the last layer's inputs."
    )
    freeze: list[LayerName] = Field(
        default=[], description="The names of the layers that are not trained. `*` matches any text."
    )
    train_scale: Annotated[float, Field(ge=0.25, le=1)] = Field(
        default=1.0,
        description="With `augment.crop`: the side of the training crops, as a fraction of the model's. Below 1, the "
        "trained batch norm layers' statistics are then re-estimated on whole images.",
    )
    check_crops: bool = Field(
        default=False,
        description="Train and predict on nearly whole images, at full size, if [the teacher "
        "finds](method.md#checking-the-crops) that crops lose what the labels are about.",
    )
    patch_steps: Count | None = Field(
        default=None,
        description="If the [patch network](small-objects.md) becomes the teacher, this student is a copy of it, and "
        "trains on tiles for so many steps. Null keeps its own model.",
    )

    response_loss: Literal["kl", "dist"] = Field(
        default="kl", description="The loss on the teacher's logits: `kl` (KL divergence) or `dist` (DIST)."
    )
    temperature: Positive = Field(
        default=4.0, description="The softmax temperature, which divides both models' logits."
    )
    direction: Literal["forward", "reverse"] = Field(
        default="forward", description="`forward` is KL(teacher ‖ student), and `reverse` is KL(student ‖ teacher)."
    )
    standardize: bool = Field(default=False, description="Compare the z-scores of the logits.")

    alpha: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        default=None, description="Multiplies `loss.responses`, and 1 − `alpha` multiplies `loss.features`."
    )
    feature_loss: Literal["cosine", "fitnet", "rkd"] = Field(
        default="cosine", description="The loss on the teacher's features: `cosine`, `fitnet` or `rkd`."
    )
    student_layer: LayerName = Field(
        default="features", description="The student's layer that is matched to `score.teacher_layer`."
    )
    projection_width: Count | None = Field(
        default=None,
        description="The width of the shared projection space, above both layers' widths. "
        "Null is the next multiple of 16.",
    )
    feature_stride: Count = Field(
        default=1,
        description="Compute the feature loss on every n-th image of a batch, for a projection that costs more than "
        "the student.",
    )

    @property
    def uses_teacher(self) -> bool:
        return bool(self.loss.responses or self.loss.features)

    @property
    def reads_score_decisions(self) -> bool:
        """Whether its recipe depends on what the `score` stage finds."""
        return self.check_crops or bool(self.patch_steps)

    @property
    def weights(self) -> dict[str, float]:
        """The non-zero weights of the loss terms, after `alpha` is applied."""
        weights = self.loss.model_dump()
        if self.alpha:
            weights["responses"] *= self.alpha
            weights["features"] *= 1 - self.alpha
        return {term: weight for term, weight in weights.items() if weight}

    def get_step_count(self, image_count: int) -> int:
        """`steps`, scaled up in proportion if `image_count` exceeds `steps_for`."""
        if not self.steps_for:
            return self.steps
        return max(self.steps, self.steps * image_count // self.steps_for)

    def get_crop_size(self, model_size: list[int]) -> list[int]:
        """[height, width] of the training crops, for a model whose input is `model_size`."""
        return [max(4, round(side * self.train_scale)) for side in model_size]

    @model_validator(mode="after")
    def _check_loss_terms(self) -> Self:
        if not (self.loss.labels or self.loss.responses):
            raise ValueError("`loss` needs `labels` or `responses`, or the student's logits are never trained")
        if len(set(self.subsets)) < len(self.subsets):
            raise ValueError(f"subsets={self.subsets} lists a subset twice")
        if self.loss.labels and "labeled" not in self.subsets:
            raise ValueError("`loss.labels` needs `labeled` among the `subsets`")
        if "unlabeled" in self.subsets and not self.uses_teacher:
            raise ValueError("`unlabeled` images have no targets without `loss.responses` or `loss.features`")
        if self.uses_teacher and self.augment.mixes_images:
            raise ValueError("the teacher must score mixed images: put `mixup` and `cutmix` under `score.augment`")
        return self

    @model_validator(mode="after")
    def _check_unused_keys(self) -> Self:
        for term, keys in TERM_KEYS.items():
            if not getattr(self.loss, term):
                self.reject_unused_keys(keys, f"without `loss.{term}`")
        if self.response_loss != "kl":
            self.reject_unused_keys({"direction"}, f"on {self.response_loss}")
        if not self.augment.crop:
            self.reject_unused_keys({"train_scale"}, "without `augment.crop`")
        return self

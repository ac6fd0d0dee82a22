"""Settings of the `teacher`, `score` and `export` stages, and those that all training has in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stillhouse.config.base import BaseConfig, ClassName, ClassNames, Count, Fraction, Integer, NonNegative, Positive
from stillhouse.config.model import LayerName, ModelConfig

# The settings that have an effect only if the augmentation's probability is above 0.
AUGMENTATION_PARAMETERS = {
    "crop": {"crop_area", "turn"},
    "turn": {"turn_degrees"},
    "shift": {"shift_pixels"},
    "warp": {"warp_strength"},
}


def _coerce_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ViewCount = Annotated[Integer, Field(ge=1, le=10_000)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1), BeforeValidator(_coerce_list)]


class AugmentationConfig(BaseConfig):
    """Random augmentations. Each probability is the fraction of the images that the augmentation is applied to."""

    crop: Fraction = Field(default=0.0, description="The probability of a random resized crop.")
    crop_area: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.4, description="The minimum area of a crop, as a fraction of the image's."
    )
    turn: Fraction = Field(default=0.0, description="The probability of a rotation of the crop.")
    turn_degrees: Annotated[float, Field(gt=0, le=180)] = Field(
        default=25.0, description="The maximum angle of a rotation, in degrees."
    )
    flip: Fraction = Field(default=0.0, description="The probability of a horizontal flip.")
    shift: Fraction = Field(default=0.0, description="The probability of a translation.")
    shift_pixels: Count = Field(default=1, description="The maximum translation, in pixels.")
    warp: Fraction = Field(
        default=0.0, description="The probability of an affine transform: scaling, rotation, shear and translation."
    )
    warp_strength: Annotated[float, Field(gt=0, le=0.5)] = Field(
        default=0.1, description="The maximum change of each entry of the affine matrix."
    )
    tone: Fraction = Field(
        default=0.0, description="The probability of a brightness change, up or down by a factor of up to 1.4."
    )
    mixup: Fraction = Field(
        default=0.0, description="The probability of mixup: blending in another image with a weight of up to 0.5."
    )
    cutmix: Fraction = Field(default=0.0, description="The probability of CutMix: pasting in a patch of another image.")

    @property
    def mixes_images(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def changes_images(self) -> bool:
        return self.mixes_images or any((self.crop, self.flip, self.shift, self.warp, self.tone))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for augmentation, keys in AUGMENTATION_PARAMETERS.items():
            if not getattr(self, augmentation):
                self.reject_unused_keys(keys, f"without `{augmentation}`")
        return self


class TrainingConfig(BaseConfig):
    """These go under `teacher` and under each student. The teacher trains for `epochs`, and a student for `steps`."""

    batch_size: Annotated[Integer, Field(ge=2, le=2**20)] = Field(
        default=128, description="The images in a batch, across all processes; capped at the number of images."
    )
    optimizer: Literal["adamw", "muon"] = Field(
        default="adamw",
        description="`adamw`, or `muon`, which uses Muon for the convolutions after the first and AdamW for the rest.",
    )
    learning_rate: Positive = Field(default=0.001, description="The peak learning rate.")
    weight_decay: NonNegative = Field(default=0.0, description="The weight decay of matrices and convolution kernels.")
    schedule: Literal["constant", "one_cycle"] = Field(
        default="one_cycle",
        description="The learning rate schedule: `constant`, or `one_cycle`, which warms up for a tenth of the steps "
        "and then decays to zero.",
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = Field(
        default=0.0, description="The label smoothing of the cross-entropy loss, where labels are used."
    )
    balance: bool = Field(default=False, description="Weight the labels so that every class contributes equally.")
    augment: AugmentationConfig = Field(
        default=AugmentationConfig(),
        description="The augmentation of the training images; none by default. See [`augment`](#augment).",
    )


class SelectionConfig(BaseConfig):
    """[Choose the teacher](method.md#choosing-the-teacher) on the labelled images. Only the winner sees the others."""

    max_backbones: Count = Field(default=2, description="The most `backbones` that one candidate joins.")
    max_gigaflops: Positive | None = Field(
        default=None,
        description="A candidate's maximum arithmetic for one image. The cheapest backbone always competes.",
    )
    max_images: Annotated[Integer, Field(ge=20, le=4000)] = Field(
        default=300, description="The most labelled images that every backbone sees."
    )
    fine_tuned: TeacherConfig | None = Field(
        default=None,
        description="A teacher with `train: all`, which is trained and competes if every frozen candidate is weak.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.fine_tuned:
            if self.fine_tuned.train != "all":
                raise ValueError(f"`fine_tuned` needs `train: all`; got train={self.fine_tuned.train}")
            self.fine_tuned.reject_unused_keys({"weights", "verify", "max_test_images"}, "under `fine_tuned`")
        return self


class TeacherConfig(TrainingConfig):
    """The teacher also takes the keys of [every stage that trains](#every-stage-that-trains)."""

    model: ModelConfig = Field(description="The teacher's [model](#models).")
    train: Literal["all", "head", "probe", "zero_shot", "none"] = Field(
        default="all",
        description="What is trained: `all` layers, the `head` (the rest is frozen), a linear "
        "[`probe`](method.md#the-photo-recipe) or a [`zero_shot`](method.md#the-zero-shot-teacher) head (both for a "
        "`frozen` model), or `none` (the model is used as it is).",
    )
    epochs: Count = Field(default=10, description="The number of passes over the labelled images.")
    self_training: Annotated[Integer, Field(ge=0, le=10)] = Field(
        default=0, description="The rounds of self-training on the unlabelled images, with `probe` or `zero_shot`."
    )
    selection: SelectionConfig | None = Field(
        default=None,
        description="With `probe`: keep only the best `backbones`. See [`selection`](#selection). Null joins all.",
    )
    verify: bool = Field(
        default=True,
        description="Stop before the students train if the teacher fails [its checks](teachers.md#checks).",
    )
    max_test_images: Count | None = Field(
        default=None,
        description="With test labels: evaluate the teacher on a stratified sample of about this many test images, or "
        "more if a class is rare, since they serve only its own figures. Null is all of them.",
    )
    weights: str | None = Field(
        default=None, description="A checkpoint file to start from. Unless `train` is `none`, its head is replaced."
    )
    weights_key: str | None = Field(
        default=None,
        description="The state dict to load from a checkpoint with several, as the teacher stage names them. "
        "Null prefers averaged weights.",
    )
    classes: ClassNames | None = Field(
        default=None,
        description="The names of the model's outputs, in order; required with `weights` and `train: none`. "
        "The data set's classes are selected from them by name. Null is the model's own names.",
    )
    descriptions: dict[ClassName, Texts] = Field(
        default={},
        description="With `zero_shot` or `selection`: a text, or a list of texts, for each class. The default is the "
        "class's name.",
    )
    prompts: Texts = Field(
        default=["a photo of {}."],
        description="The prompt templates. Each of the `descriptions` is inserted into each, at `{}`.",
    )

    @property
    def is_user_trained(self) -> bool:
        """Whether the weights may be the user's own, as those of a model on the Hugging Face Hub may be."""
        return bool(self.weights) or self.model.provider_spec.may_be_user_trained

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_frozen_backbones()
        self._check_zero_shot()
        self._check_weights()
        return self

    def _check_frozen_backbones(self) -> None:
        is_frozen = self.model.provider_spec.is_ensemble
        if (self.train in ("probe", "zero_shot")) != is_frozen:
            raise ValueError(
                "`train: probe` or `zero_shot`, and `model.architecture: frozen`, go together: "
                f"train={self.train}, architecture={self.model.architecture}"
            )
        if self.selection and self.train != "probe":
            raise ValueError(f"`selection` needs `train: probe`; got train={self.train}")
        if is_frozen:
            unused_keys = {"weights", "epochs", *TrainingConfig.model_fields} - {"balance"}
            self.reject_unused_keys(unused_keys, f"with `train: {self.train}`")
        else:
            self.reject_unused_keys({"self_training"}, "without `train: probe` or `zero_shot`")

    def _check_zero_shot(self) -> None:
        if self.train != "zero_shot":
            if not self.selection:
                self.reject_unused_keys({"descriptions", "prompts"}, "without `train: zero_shot` or `selection`")
        elif not self.model.backbones[0].provider_spec.supports_zero_shot or not self.model.pretrained:
            raise ValueError("`train: zero_shot` needs `pretrained`, and a model like SigLIP as the first backbone")
        for prompt in self.prompts:
            if "{}" not in prompt:
                raise ValueError(f"each of the `prompts` needs a {{}} for the description, and {prompt!r} has none")

    def _check_weights(self) -> None:
        if self.weights:
            self.model.reject_unused_keys({"pretrained"}, "beside `weights`")
        else:
            self.reject_unused_keys({"weights_key"}, "without `weights`")
        is_inference_only = self.model.provider_spec.is_inference_only
        if is_inference_only and (self.train != "none" or self.weights):
            raise ValueError("an ONNX teacher is used as it is: set `train: none`, and no `weights`")
        if self.train in ("none", "head") and not (self.weights or self.model.pretrained or is_inference_only):
            raise ValueError(f"`train: {self.train}` needs `weights` or `model.pretrained`")
        if self.train == "none":
            if self.weights and not self.classes:
                raise ValueError("`train: none` with `weights` needs `classes`, the names of its outputs in order")
            self.reject_unused_keys({"epochs", *TrainingConfig.model_fields}, "with `train: none`")
        if self.train == "head":
            self.reject_unused_keys({"augment"}, "with `train: head`, which encodes each image once")
            self.reject_unused_keys({"optimizer"}, "with `train: head`, which trains no convolution")


class ScoreConfig(BaseConfig):
    """The views of the training images that the teacher scores for the students."""

    views: ViewCount = Field(
        default=1,
        description="The number of views of each unlabelled image: the original, and the rest changed by `augment`.",
    )
    labeled_views: ViewCount = Field(
        default=1, description="The same for labelled images, to which `mixup` and `cutmix` are never applied."
    )
    augment: AugmentationConfig = Field(
        default=AugmentationConfig(),
        description="The augmentation of every view after the first. See [`augment`](#augment).",
    )
    teacher_layer: LayerName = Field(
        default="features",
        description="The layer that a feature loss matches. `features` is the input of the last linear layer to run.",
    )
    max_gigabytes: NonNegative = Field(
        default=8.0,
        description="The storage limit of the views. Above it they are not stored: the teacher scores new views during "
        "distillation, and all images are then sampled equally often.",
    )

    def get_view_count(self, subset: str) -> int:
        return self.labeled_views if subset == "labeled" else self.views

    def get_augmentation(self, subset: str) -> AugmentationConfig:
        """`augment`, without mixup and CutMix if `subset` is "labeled", so that each view keeps its label."""
        return self.augment.model_copy(update={"mixup": 0.0, "cutmix": 0.0} if subset == "labeled" else {})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.views == self.labeled_views == 1:
            self.reject_unused_keys({"augment"}, "with one view, which is the original image")
        elif not self.augment.changes_images:
            raise ValueError(
                f"without `augment`, all views would be the original image (views={self.views}, "
                f"labeled_views={self.labeled_views}); set both to 1"
            )
        return self


class ExportConfig(BaseConfig):
    """The exported file. The limits decide [which student ships](shipping.md#which-student-ships)."""

    student: str | None = Field(
        default=None, description="The name of the student to ship. By default it is the best on validation data."
    )
    max_mb: Positive | None = Field(default=None, description="The maximum file size, in millions of bytes.")
    max_ms: Positive | None = Field(default=None, description="The maximum latency for one image, in milliseconds.")
    prefer: Literal["float", "int8"] = Field(
        default="float", description="The file that ships if both are within the limits: `float` or `int8`."
    )
    resize_inside: bool = Field(
        default=True,
        description="False makes the ONNX file take images at the student's size, unless the prepared ones are "
        "smaller thumbnails, of up to 64×64 pixels.",
    )

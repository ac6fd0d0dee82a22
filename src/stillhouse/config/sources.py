"""Settings of the `prepare` stage, with one class for each source of images."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stillhouse.config.base import MAX_IMAGES, MAX_SIDE, BaseConfig, ClassNames, Integer, NonNegative, Seed, Size

DEFAULT_SPLIT_FRACTION = 0.15
FASHION_MNIST_TRAIN_COUNT = 60_000


def _parse_delimiter(value: str) -> str:
    delimiter = "space" if value.isspace() else value.strip()
    if len(delimiter) != 1 and delimiter not in ("space", "none"):
        raise ValueError(f"must be one character, space or none; got {value!r}")
    return delimiter


ImageCount = Annotated[Integer, Field(ge=10, le=MAX_IMAGES)]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
LabelDelimiter = Annotated[str, AfterValidator(_parse_delimiter)]
SplitFraction = Annotated[float, Field(gt=0, le=0.4)]


class ShapesConfig(BaseConfig):
    """Synthetic greyscale images of 16×16 pixels."""

    source: Literal["shapes"] = Field(description="`shapes`.")
    seed: Seed = Field(default=0, description="The random seed of the generated images.")
    train: ImageCount = Field(default=60, description="The number of training images.")
    val: ImageCount = Field(default=120, description="The number of validation images.")
    test: ImageCount = Field(default=3000, description="The number of test images.")
    noise: NonNegative = Field(default=0.4, description="The standard deviation of the pixel noise.")

    @property
    def shape(self) -> list[int]:
        return [1, 16, 16]


class FashionMnistConfig(BaseConfig):
    """Fashion-MNIST. The three subsets are drawn from its 60,000 training images."""

    source: Literal["fashion_mnist"] = Field(description="`fashion_mnist`.")
    seed: Seed = Field(default=0, description="The random seed of the split.")
    labeled: ImageCount = Field(default=35_000, description="The number of labelled training images.")
    unlabeled: ImageCount = Field(default=20_000, description="The number of unlabelled training images.")
    val: ImageCount = Field(default=5_000, description="The number of validation images.")

    @property
    def shape(self) -> list[int]:
        return [1, 28, 28]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        total = self.labeled + self.unlabeled + self.val
        if total > FASHION_MNIST_TRAIN_COUNT:
            raise ValueError(
                f"`labeled`, `unlabeled` and `val` must add up to at most {FASHION_MNIST_TRAIN_COUNT}, not {total}"
            )
        return self


class ImagesConfig(BaseConfig):
    """[Your own images](own-images.md). Paths are absolute, or relative to the project's root."""

    source: Literal["images"] = Field(description="`images`.")
    seed: Seed = Field(default=0, description="The random seed of the split.")
    labeled: str | None = Field(
        default=None,
        description="The labelled images: a directory with a subdirectory for each class, a label file, or "
        "[annotations](multi-label.md#annotations). This or `unlabeled` is required.",
    )
    unlabeled: str | None = Field(default=None, description="A directory tree of unlabelled images.")
    val: str | None = Field(default=None, description="The validation images, like `labeled`. Null splits them off.")
    test: str | None = Field(default=None, description="The test images, like `labeled`. Null splits them off.")
    added_labels: str | None = Field(
        default="added_labels.csv",
        description="The CSV file of [labels added or corrected later](labelling.md#label). A file that is named here "
        "must exist; null disables it.",
    )
    image_folder: str | None = Field(
        default=None,
        description="The directory in which the images of every label file are looked up. "
        "Null is the label file's directory.",
    )
    path_column: str | None = Field(
        default=None, description="The column of image paths in every label file. Null detects it by name."
    )
    label_column: str | None = Field(
        default=None, description="The column of labels in every label file. Null detects it by name."
    )
    label_delimiter: LabelDelimiter | None = Field(
        default=None,
        description="What separates [several labels in a cell](multi-label.md#label-files), besides a semicolon: one "
        "character, `space` or `none`. Null infers it.",
    )
    split_column: str | None = Field(
        default=None,
        description="The column of `labeled` that holds `train`, `val` or `test`. Null detects it by name.",
    )
    class_level: Literal["top", "leaf"] = Field(
        default="top", description="Whether the `top` or the `leaf` level of nested directories names the classes."
    )
    classes: ClassNames | None = Field(
        default=None,
        description="The class names in order; required when no image is labelled. Null is the sorted labels.",
    )
    size: Size = Field(description="The size of the prepared images in pixels: one side, or `[height, width]`.")
    crop_from: Annotated[int, Field(le=4 * MAX_SIDE)] | Size | None = Field(
        default=None,
        description="Resize to this shorter side, or to `[height, width]`, and take a centre crop of `size`. "
        "Null resizes the whole image to `size`, without keeping its aspect ratio.",
    )
    crop_rounding: Literal["even", "down"] = Field(
        default="even",
        description="The rounding of a centre crop's offset: to `even` as in torchvision and timm, or `down` as in "
        "transformers.",
    )
    interpolation: Interpolation = Field(
        default="bilinear",
        description="The resampling filter: `nearest`, `box`, `bilinear`, `hamming`, `bicubic` or `lanczos`.",
    )
    color: bool = Field(default=True, description="True gives three channels (RGB), and false one (greyscale).")
    bit_depth: Annotated[Integer, Field(ge=8, le=16)] | None = Field(
        default=None,
        description="The number of bits, 8 to 16, that 16-bit files use. Null is 16, and an error if they seem to use "
        "fewer.",
    )
    val_share: SplitFraction = Field(
        default=DEFAULT_SPLIT_FRACTION, description="The fraction split off for validation, if `val` is null."
    )
    test_share: SplitFraction = Field(
        default=DEFAULT_SPLIT_FRACTION, description="The fraction split off for testing, if `test` is null."
    )
    held_out_share: Annotated[float, Field(ge=0, le=0.4)] = Field(
        default=0, description="The fraction of the unlabelled images, up to 0.4, that no model trains on."
    )

    @property
    def shape(self) -> list[int]:
        """[channels, height, width] of a prepared image."""
        return [3 if self.color else 1, *self.size]

    @property
    def framing(self) -> dict[str, Any]:
        """The resize and crop settings, as a model's metadata stores them."""
        return self.model_dump(include={"crop_from", "crop_rounding", "interpolation"})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.labeled or self.unlabeled):
            raise ValueError("give `labeled`, `unlabeled` or both")
        resized = [self.crop_from] * 2 if isinstance(self.crop_from, int) else self.crop_from
        if resized and (resized[0] < self.size[0] or resized[1] < self.size[1]):
            raise ValueError(
                f"`crop_from` must be at least `size`, which is cropped from it: crop_from={self.crop_from}, "
                f"size={self.size}"
            )
        if not self.unlabeled:
            self.reject_unused_keys({"held_out_share"}, "without `unlabeled`")
        if not (self.labeled or self.val or self.test or self.classes):
            raise ValueError("with no labelled images, `classes` must list the teacher's classes in order")
        unused_keys = {f"{subset}_share" for subset in ("val", "test") if getattr(self, subset)}
        self.reject_unused_keys(unused_keys, "on a given subset")
        return self


SourceConfig = Annotated[ShapesConfig | FashionMnistConfig | ImagesConfig, Field(discriminator="source")]

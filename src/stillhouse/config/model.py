"""The architecture of a teacher or a student, and the input that it expects."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stillhouse.config.base import BaseConfig, Count, Positive, Size
from stillhouse.config.providers import PROVIDER_SPECS, ProviderSpec, get_provider_spec
from stillhouse.layout import ProjectLayout

PREPROCESSING_KEYS = {"size", "centre", "sqrt", "channel_order", "mean", "std"}

LayerName = Annotated[str, Field(min_length=1)]


class ModelConfig(BaseConfig):
    """Goes under `student`, and under the `model` of the teacher or of one student.

    With `frozen`, the keys that are for all providers go on each backbone.
    """

    architecture: str = Field(
        description="`mlp`, `cnn`, `timm:NAME`, `torchvision:NAME`, `MODULE:CLASS` or, for a teacher, `frozen`, "
        "`hf:NAME_OR_DIRECTORY` or `onnx:FILE`."
    )
    hidden: list[Count] = Field(
        default=[], description="For `mlp` and `cnn`. The number of units in each hidden fully connected layer."
    )
    channels: list[Count] = Field(
        default=[],
        description="For `cnn`, which requires it. The output channels of each 3×3 convolution, which batch norm "
        "follows, such as `[32, 64]`.",
    )
    pool_after: list[Count] = Field(
        default=[], description="For `cnn`. The convolutions, counted from 1, after which max pooling halves each side."
    )
    global_pool: bool = Field(
        default=False, description="For `cnn`. Average the last feature map, instead of flattening it."
    )
    activation: Literal["relu", "gelu"] = Field(default="relu", description="For `mlp` and `cnn`. `relu` or `gelu`.")
    whiten: bool = Field(
        default=False,
        description="For `mlp`. Whiten the input during training. The transform "
        "[folds into the first layer](method.md#the-fashion-student).",
    )
    local: bool = Field(
        default=False,
        description="For `mlp`. Restrict each unit of the first layer to a local window during training. The mask "
        "[folds into the first layer](method.md#the-fashion-student).",
    )
    pretrained: bool = Field(
        default=False, description="For `timm`, `hf` and `frozen`. Start from the published weights."
    )
    backbones: list[ModelConfig] = Field(
        default=[],
        description="For `frozen`, which requires it. A list of `timm` or `hf` models, each with its `architecture` "
        "and `size`, whose features are concatenated.",
    )
    arguments: dict[str, Any] = Field(
        default={},
        description="For `timm`, `torchvision`, `hf` and `MODULE:CLASS`. Passed to the constructor or, for `hf`, to "
        "the configuration.",
    )
    patch_layer: LayerName | None = Field(
        default=None,
        description="For a `timm` MobileNet or EfficientNet. End the network at this block, such as `blocks.2.2`, "
        "classify each position there, and take each class's maximum. See [small objects](small-objects.md).",
    )
    size: Size | None = Field(
        default=None,
        description="For all providers. The model resizes images to this size. The default is the prepared size or, "
        "for `hf`, the model's own.",
    )
    centre: Annotated[float, Field(ge=0.5, le=1)] = Field(
        default=1.0,
        description="For all providers. The fraction of each side, from 0.5 to 1, that the centre crop of a whole "
        "image keeps. `augment.crop` still samples from the whole image.",
    )
    sqrt: bool = Field(default=False, description="For all providers. Take the square root of each pixel first.")
    channel_order: Literal["rgb", "bgr"] | None = Field(
        default=None,
        description="For all providers. `rgb`, or `bgr` for a model that was trained on OpenCV's images. `mean` and "
        "`std` are in this order. The default is `rgb`, or the order that an ONNX file declares.",
    )
    mean: list[float] | None = Field(
        default=None,
        description="For all providers. The mean for normalisation: one value for a greyscale model, three for colour. "
        "The default is the model's own for `timm` and `hf`, ImageNet's for `torchvision`, and otherwise none.",
    )
    std: list[Positive] | None = Field(
        default=None,
        description="For all providers. The standard deviation for normalisation, with one value for each value of "
        "`mean`. Its default has the same source as that of `mean`.",
    )

    @property
    def provider_spec(self) -> ProviderSpec:
        return get_provider_spec(self.architecture)

    @property
    def provider(self) -> str:
        """The name under which the provider is registered."""
        return self.provider_spec.name

    @property
    def name(self) -> str:
        """What follows the first colon of `architecture`: a model name, a directory or a file."""
        return self.architecture.partition(":")[2]

    def list_backbones(self) -> list[ModelConfig]:
        """List `backbones`, each with this model's value of `pretrained`."""
        return [backbone.model_copy(update={"pretrained": self.pretrained}) for backbone in self.backbones]

    def get_local_path(self, layout: ProjectLayout) -> str | None:
        """Return the file or directory that `architecture` names, unresolved, or None if it names neither."""
        if self.name.startswith("local-dir:"):
            return self.name.removeprefix("local-dir:")
        match self.provider_spec.path_kind:
            case "file":
                return self.name
            case "directory" if self.name.startswith((".", "/", "~")) or layout.resolve_path(self.name).exists():
                return self.name
        return None

    def list_text_arguments(self) -> list[tuple[str, str]]:
        """List the strings in `arguments`, at any depth, as (dotted key, value) pairs."""
        return list(_iter_strings("", self.arguments))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        spec = self.provider_spec
        specific_keys = {key for other in PROVIDER_SPECS.values() for key in other.keys}
        self.reject_unused_keys(specific_keys - set(spec.keys), f"on {self.architecture}")
        for key in spec.required_keys:
            if not getattr(self, key):
                raise ValueError(f"architecture={self.architecture!r} needs `{key}`, which is missing or empty")
        if spec.is_ensemble:
            self._check_backbones()
        if self.local and not self.hidden:
            raise ValueError("`local` needs a `hidden` layer")
        if any(position > len(self.channels) for position in self.pool_after):
            raise ValueError(
                f"`pool_after` counts convolutions from 1 to {len(self.channels)}; got pool_after={self.pool_after}"
            )
        if (len(self.mean or []), len(self.std or [])) not in ((0, 0), (1, 1), (3, 3)):
            raise ValueError(
                "`mean` and `std` must both have one value (greyscale) or three (colour); "
                f"got mean={self.mean} and std={self.std}"
            )
        return self

    def _check_backbones(self) -> None:
        for backbone in self.backbones:
            if not backbone.provider_spec.supports_backbone:
                syntaxes = " or ".join(spec.syntax for spec in PROVIDER_SPECS.values() if spec.supports_backbone)
                raise ValueError(f"each of `backbones` must be {syntaxes}; got architecture={backbone.architecture!r}")
            backbone.reject_unused_keys({"pretrained"}, "on one backbone, since it is set for all")
            backbone.reject_unused_keys({"patch_layer"}, "on a backbone")
        self.reject_unused_keys(PREPROCESSING_KEYS, "on backbones, which each have their own")


def _iter_strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, item in items:
            yield from _iter_strings(f"{key}.{name}".lstrip("."), item)

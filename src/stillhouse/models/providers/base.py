"""The interface between Stillhouse and a model library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.layout import ProjectLayout

Normalization = tuple[list[float], list[float]]  # mean and std, with one value for each channel
StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class PretrainedConfig:
    """The classes and the preprocessing that a trained model declares. None means undeclared."""

    classes: list[str] | None = None
    size: list[int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    resize: ResizeTransform = field(default_factory=ResizeTransform)
    channels: int = 3
    channel_order: str = "rgb"
    output_count: int | None = None  # of the published head


class ModelProvider(ABC):
    """Builds and describes the model that `settings` names. A subclass need only implement `build_network`."""

    supports_channels_last = False
    """Whether to use the channels-last memory format. It breaks networks that call `Tensor.view`."""
    may_output_probabilities = False
    """Whether the network may end in a softmax or a sigmoid, which must then be detected and inverted."""
    auxiliary_prefixes: tuple[str, ...] = ()
    """State-dict prefixes of layers that run only in training, which a checkpoint may have or lack."""

    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings

    @abstractmethod
    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        """Build a network that maps normalised images to logits. `settings` is a result of `resolve_config`.

        Args:
            shape: (channels, height, width) of the network's input.
            class_count: The number of outputs. With 0, build a backbone, which outputs features.
        """

    # Configuration.

    def resolve_config(self, is_backbone: bool = False) -> ModelConfig:
        """Add to `settings` what the published model would supply, so that a stored model reloads offline."""
        return self.settings

    def remove_weight_sources(self) -> ModelConfig:
        """Remove from `settings` the paths of initial weights: a stored model must open without those files."""
        return self.settings

    def read_pretrained_config(self) -> PretrainedConfig:
        """Read what the published model or its file declares."""
        return PretrainedConfig()

    def get_default_normalization(self, channel_count: int) -> Normalization:
        """Return the mean and std, for pixels in [0, 1], that apply if `settings` has none."""
        return [0.0] * channel_count, [1.0] * channel_count

    def get_hub_repository(self) -> str | None:
        """Return the Hugging Face repository of the weights, for a name that does not contain it."""
        return None

    def has_text_encoder(self) -> bool:
        """Whether the model embeds texts as well as images, as SigLIP does."""
        return False

    # The structure of a network that `build_network` returned.

    def count_parameters(self, network: nn.Module) -> int:
        return sum(parameter.numel() for parameter in network.parameters())

    def count_heads(self, network: nn.Module) -> int:
        """Count the final linear layers whose outputs the network averages."""
        return 1

    def get_feature_width(self, backbone: nn.Module) -> int:
        """Return the number of features for each image. A provider with `supports_backbone` must implement this."""
        raise NotImplementedError

    def extract_features(self, backbone: nn.Module, images: Tensor) -> Tensor:
        """Run `backbone` on normalised `images`, and return a tensor of shape (image_count, feature_width)."""
        return backbone(images)

    # A user's trained weights.

    def load_model_file(self, network: nn.Module, layout: ProjectLayout) -> dict[str, Any]:
        """Load the file that `architecture` names, and return the preprocessing settings that it declares."""
        return {}

    def rename_weights(self, network: nn.Module, weights: StateDict) -> StateDict | None:
        """Map a checkpoint's keys to those of `network.state_dict()`. None means that the library uses the same."""
        return None

    def get_checkpoint_arguments(self) -> dict[str, Any]:
        """Return the `arguments` that a fine-tuned checkpoint usually needs, and does not record."""
        return {}

    def list_checkpoint_warnings(self) -> list[str]:
        """List the reasons why a checkpoint that loads may give wrong outputs with `settings`."""
        return []

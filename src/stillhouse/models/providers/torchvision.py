"""`torchvision:NAME`: torchvision's classifiers, without their published weights."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from stillhouse.errors import UserError
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.models.preprocessing import IMAGENET_NORMALIZATION
from stillhouse.models.providers.base import ModelProvider, Normalization, PretrainedConfig

# Started from torchvision's weights, these rescale their input once more, and a checkpoint does not record that.
INPUT_TRANSFORM_ARCHITECTURES = ("torchvision:googlenet", "torchvision:inception_v3")


class TorchvisionProvider(ModelProvider):
    supports_channels_last = True
    auxiliary_prefixes = ("aux1.", "aux2.", "AuxLogits.")  # of GoogLeNet and Inception

    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        from torchvision import models

        self._check_name()
        arguments = {"num_classes": class_count} | self.settings.arguments
        return models.get_model(self.settings.name, **arguments)

    def read_pretrained_config(self) -> PretrainedConfig:
        from torchvision import models

        self._check_name()
        transform = next(iter(models.get_model_weights(self.settings.name))).transforms()
        [side] = transform.crop_size
        resize = ResizeTransform(transform.resize_size[0], transform.interpolation.value)
        return PretrainedConfig(size=[side, side], mean=transform.mean, std=transform.std, resize=resize)

    def get_default_normalization(self, channel_count: int) -> Normalization:
        return IMAGENET_NORMALIZATION

    def get_checkpoint_arguments(self) -> dict[str, Any]:
        if self.settings.architecture in INPUT_TRANSFORM_ARCHITECTURES:
            return {"transform_input": True, "init_weights": False}
        return {}

    def list_checkpoint_warnings(self) -> list[str]:
        architecture = self.settings.architecture
        if architecture in INPUT_TRANSFORM_ARCHITECTURES and "transform_input" not in self.settings.arguments:
            return [f"if {architecture} was fine-tuned from torchvision's weights, it needs `transform_input: true`."]
        return []

    def _check_name(self) -> None:
        from torchvision import models

        known_names = models.list_models(models)
        if self.settings.name not in known_names:
            raise UserError(f"torchvision has no classifier {self.settings.name}. It has: {', '.join(known_names)}.")

"""`frozen`: one linear head on the concatenated features of pretrained backbones. Only the head is fitted."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.models.preprocessing import Preprocessing
from stillhouse.models.providers import ModelProvider, get_provider


class EnsembleProvider(ModelProvider):
    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        return BackboneEnsemble(self.settings, shape, class_count)

    def resolve_config(self, is_backbone: bool = False) -> ModelConfig:
        backbones = []
        for backbone in self.settings.list_backbones():
            resolved = get_provider(backbone).resolve_config(is_backbone=True)
            backbones.append(resolved.model_copy(update={"pretrained": False}))  # valid only on the ensemble
        return self.settings.model_copy(update={"backbones": backbones})

    def remove_weight_sources(self) -> ModelConfig:
        backbones = [get_provider(backbone).remove_weight_sources() for backbone in self.settings.backbones]
        return self.settings.model_copy(update={"backbones": backbones})


class BackboneEnsemble(nn.Module):
    """Maps images of `shape` (channels, height, width), scaled to [0, 1], to `class_count` logits."""

    centre: Tensor
    scale: Tensor

    def __init__(self, settings: ModelConfig, shape: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.set_backbones([Backbone(backbone, shape) for backbone in settings.list_backbones()], class_count)

    def set_backbones(self, backbones: list[Backbone], class_count: int) -> None:
        self.members = backbones  # typed, unlike ModuleList
        self.backbones = nn.ModuleList(self.members)
        self.widths = [backbone.width for backbone in self.members]
        self.head = nn.Linear(sum(self.widths), class_count)
        self.register_buffer("centre", torch.zeros(sum(self.widths)))
        self.register_buffer("scale", torch.ones(sum(self.widths)))

    def forward(self, images: Tensor) -> Tensor:
        features = torch.cat([backbone(images) for backbone in self.backbones], 1)
        return self.head(self.standardize_features(features))

    def standardize_features(self, features: Tensor) -> Tensor:
        """Centre and scale `features`, shape (image_count, sum(widths))."""
        return (features - self.centre) * self.scale

    def keep_backbones(self, indices: Sequence[int]) -> None:
        """Remove the other backbones, and reset the standardisation and the head."""
        self.set_backbones([self.members[index] for index in indices], self.head.out_features)

    def fit_standardization(self, features: Tensor) -> None:
        """Fit `centre` and `scale` to `features`, so that each backbone has equal variance and the total is 1."""
        self.centre.copy_(features.mean(0))
        backbone_variances = features.var(0).split(self.widths)
        for variances, scale in zip(backbone_variances, self.scale.split(self.widths), strict=True):
            scale.fill_((len(self.widths) * variances.sum()).clamp(min=1e-12).rsqrt())


class Backbone(nn.Module):
    """Maps images to features of shape (image_count, width), with its own input size and normalisation."""

    def __init__(self, settings: ModelConfig, shape: Sequence[int]) -> None:
        super().__init__()
        self.provider = get_provider(settings)
        self.preprocess = Preprocessing(settings, shape, interpolation="bicubic")
        self.net = self.provider.build_network(self.preprocess.shape, class_count=0)
        self.net.bfloat16().float()  # rounded now, so that storing the weights as bfloat16 is lossless
        self.width = self.provider.get_feature_width(self.net)

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.net.parameters()).dtype
        return self.provider.extract_features(self.net, self.preprocess(images).to(dtype)).float()

"""`timm:NAME`: timm's networks, by registered name, from the hub as hf-hub:NAME, or from disk as local-dir:PATH."""

import json
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError, describe_download_failure
from stillhouse.hub import disable_hub_telemetry, get_revision
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.layout import get_project_layout
from stillhouse.models.class_mapping import make_names_unique
from stillhouse.models.patch_network import PatchNetwork
from stillhouse.models.providers.base import ModelProvider, Normalization, PretrainedConfig

WEIGHT_SOURCE_ARGUMENTS = ("checkpoint_path", "cache_dir")


class TimmProvider(ModelProvider):
    supports_channels_last = True

    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        import timm

        name = self.settings.name.partition("@")[0]
        arguments = self._get_constructor_arguments(shape, class_count)
        try:
            with disable_hub_telemetry():
                network = timm.create_model(name, pretrained=self.settings.pretrained, **arguments)
        except TypeError:  # `Classifier` reports it as bad `arguments`
            raise
        except Exception as error:  # the hub's, safetensors' and pickle's errors share no base class
            raise UserError(f"timm could not load {name}: {describe_download_failure(error)}") from None
        if self.settings.patch_layer:
            return PatchNetwork(network, self.settings.patch_layer, class_count)
        has_published_weights = self.settings.pretrained and not arguments.get("checkpoint_path")
        if has_published_weights and class_count != network.pretrained_cfg.get("num_classes"):
            zero_classifier(network)
        return network

    def _get_constructor_arguments(self, shape: Sequence[int], class_count: int) -> dict[str, Any]:
        config = load_timm_config(self.settings)
        arguments = {"num_classes": class_count, "in_chans": shape[0], **self.settings.arguments}
        if config.fixed_input_size:
            arguments.setdefault("img_size", tuple(shape[1:]))
        if checkpoint_path := arguments.get("checkpoint_path"):
            arguments["checkpoint_path"] = str(get_project_layout().resolve_existing_path(checkpoint_path))
        if self.settings.pretrained and config.hf_hub_id:
            overlay = {"hf_hub_id": pin_revision(config.hf_hub_id, self.settings)}
            arguments["pretrained_cfg_overlay"] = overlay | arguments.get("pretrained_cfg_overlay", {})
        return arguments

    def resolve_config(self, is_backbone: bool = False) -> ModelConfig:
        settings = self.settings
        # This is the one model that timm builds differently when it is pretrained.
        if settings.pretrained and settings.name.startswith("fbnetc_100"):
            return settings.model_copy(update={"arguments": {"bn_eps": 1e-3} | settings.arguments})
        return resolve_source(settings)

    def remove_weight_sources(self) -> ModelConfig:
        arguments = {key: value for key, value in self.settings.arguments.items() if key not in WEIGHT_SOURCE_ARGUMENTS}
        for key in ("pretrained_cfg", "pretrained_cfg_overlay"):
            config = arguments.get(key)
            if isinstance(config, dict):
                arguments[key] = {name: value for name, value in config.items() if name not in ("file", "source")}
        return self.settings.model_copy(update={"arguments": arguments})

    def read_pretrained_config(self) -> PretrainedConfig:
        from timm.data import ImageNetInfo, infer_imagenet_subset

        config = load_timm_config(self.settings).to_dict()
        imagenet_subset = infer_imagenet_subset(config)
        names = config.get("label_names")
        if not names and imagenet_subset:
            names = ImageNetInfo(imagenet_subset).label_descriptions()
        size = list(config["input_size"][1:])
        uncropped_size = [math.floor(side / config["crop_pct"]) for side in size]
        crop_from = uncropped_size if config.get("crop_mode") == "squash" else max(uncropped_size)
        return PretrainedConfig(
            classes=make_names_unique(names) if names else None,
            size=size,
            mean=list(config["mean"]),
            std=list(config["std"]),
            resize=ResizeTransform(crop_from, config["interpolation"]),
            output_count=config["num_classes"],
        )

    def get_default_normalization(self, channel_count: int) -> Normalization:
        config = load_timm_config(self.settings)
        return list(config.mean), list(config.std)

    def get_hub_repository(self) -> str | None:
        return load_timm_config(self.settings).hf_hub_id

    def count_heads(self, network: nn.Module) -> int:
        is_distilled = any("head_dist" in name for name, _ in network.named_parameters())  # as DeiT and LeViT are
        return 2 if is_distilled else 1

    def get_feature_width(self, backbone: Any) -> int:
        return backbone.head_hidden_size


def load_timm_config(settings: ModelConfig) -> Any:
    """Load the `timm.models.PretrainedCfg` of the model that `settings` names."""
    import timm

    settings = resolve_source(settings)
    name = settings.name.partition("@")[0]
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name}. `timm.list_models()` lists those that it has.")
    stored_config = settings.arguments.get("pretrained_cfg")
    if isinstance(stored_config, dict):
        return timm.models.PretrainedCfg(**stored_config)
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known_names = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"timm has no weights {name}. It has: {', '.join(known_names)}.") from None


def resolve_source(settings: ModelConfig) -> ModelConfig:
    """Express an hf-hub: or local-dir: model as a registered name, with its configuration in `arguments`."""
    if ":" not in settings.name:
        return settings
    from timm.models import load_model_config_from_hf
    from timm.models._hub import load_model_config_from_path  # no public equivalent; tested in test_teachers.py

    layout = get_project_layout()
    try:
        if path := settings.get_local_path(layout):
            config, name, arguments = load_model_config_from_path(layout.resolve_path(path))
        else:
            repository = pin_revision(settings.name.partition(":")[2], settings)
            with disable_hub_telemetry():
                config, name, arguments = load_model_config_from_hf(repository)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"timm could not load {settings.name}: {describe_download_failure(error)}") from None
    arguments = arguments | {"pretrained_cfg": json.loads(json.dumps(config))} | settings.arguments
    return settings.model_copy(update={"architecture": f"timm:{name}", "arguments": arguments})


def pin_revision(repository: str, settings: ModelConfig) -> str:
    revision = get_revision(get_project_layout(), settings)
    return f"{repository.partition('@')[0]}@{revision}" if revision else repository


def zero_classifier(network: Any) -> None:
    """With few classes timm initialises a head with large weights, whose gradients damage the pretrained layers."""
    classifier = network.get_classifier()
    heads = classifier if isinstance(classifier, tuple) else [classifier]
    for head in heads:
        for parameter in head.parameters():
            nn.init.zeros_(parameter)

"""`hf:NAME`: transformers models, from the Hugging Face Hub or a directory. A repository's own code is never run."""

import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError, describe_download_failure, format_error_list
from stillhouse.hub import disable_hub_telemetry, get_revision
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.layout import get_project_layout
from stillhouse.models.class_mapping import make_names_unique
from stillhouse.models.providers.base import ModelProvider, PretrainedConfig, StateDict

# The first four describe the head, whose size depends on the classes. The others can name code to download.
EXCLUDED_CONFIG_KEYS = ("id2label", "label2id", "label_names", "num_classes", "auto_map", "attn_implementation")
MAX_PREPROCESSING_ERROR = 0.02  # mean absolute error, for pixels in [0, 1]
MAX_LISTED_WEIGHTS = 8


class HuggingFaceProvider(ModelProvider):
    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        settings = self.settings
        auto_class = "AutoModelForImageClassification" if class_count else "AutoModel"
        values = {key: value for key, value in settings.arguments.items() if key.strip("_") not in EXCLUDED_CONFIG_KEYS}
        with import_transformers(settings.name) as transformers:
            config = transformers.AutoConfig.for_model(**values, num_labels=class_count or 2)
            if not settings.pretrained:
                model_class = getattr(transformers, auto_class)
                return model_class.from_config(config, trust_remote_code=False, dtype=torch.float32)
        return load_pretrained_network(settings, auto_class, config)

    def resolve_config(self, is_backbone: bool = False) -> ModelConfig:
        settings = self.settings
        if "model_type" in settings.arguments:  # already resolved
            return settings
        config = load_pretrained_part(settings, "Config")
        if is_backbone:
            config = getattr(config, "vision_config", config)
        values = json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
        arguments = {key: value for key, value in values.items() if key not in EXCLUDED_CONFIG_KEYS}
        size, mean, std = infer_input_config(load_pretrained_part(settings, "ImageProcessor"))
        published = {"arguments": arguments | settings.arguments, "size": size, "mean": mean, "std": std}
        overrides = settings.model_dump(include={"size", "mean", "std"}, exclude_none=True)
        return settings.model_copy(update=published | overrides)

    def read_pretrained_config(self) -> PretrainedConfig:
        name = self.settings.name
        config = load_pretrained_part(self.settings, "Config")
        processor = load_pretrained_part(self.settings, "ImageProcessor")
        if config.model_type == "timm_wrapper":
            raise UserError(f"{name} is a timm model. Name it as timm:NAME, with --weights if it is your own.")
        if not is_classifier(config):
            raise UserError(f"{name} is not an image classifier, but a {', '.join(config.architectures or ['?'])}.")
        preprocessing = infer_preprocessing(processor)
        if not preprocessing:
            raise UserError(
                f"{name} cannot be a teacher: its image processor does more than resize, crop and normalise images."
            )
        labels = [config.id2label[index] for index in sorted(config.id2label)]  # indices may start at 1
        has_class_names = labels[0] != "LABEL_0" and len(labels) > 1
        classes = make_names_unique(labels) if has_class_names else None
        return replace(preprocessing, classes=classes, output_count=len(labels))

    def has_text_encoder(self) -> bool:
        config = load_pretrained_part(self.settings, "Config")
        return hasattr(config, "text_config") and not is_classifier(config)

    def get_feature_width(self, backbone: Any) -> int:
        config = backbone.config
        return config.hidden_sizes[-1] if hasattr(config, "hidden_sizes") else config.hidden_size

    def extract_features(self, backbone: nn.Module, images: Tensor) -> Tensor:
        # Without this option, a vision transformer takes only the size that it was trained at.
        option = "interpolate_pos_encoding"
        options = {option: True} if option in inspect.signature(backbone.forward).parameters else {}
        return backbone(images, **options).pooler_output.flatten(1)

    def rename_weights(self, network: Any, weights: StateDict) -> StateDict:
        """transformers renames some keys when it loads a file. Keys that `weights` cannot fill are omitted."""
        with import_transformers(type(network).__name__):
            loaded_network, loading_info = type(network).from_pretrained(
                None,
                config=network.config,
                state_dict=dict(weights),
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        unloaded_keys = set(list_unloaded_keys(loading_info))
        return {key: value for key, value in loaded_network.state_dict().items() if key not in unloaded_keys}


# Loading.


def load_pretrained_network(settings: ModelConfig, auto_class: str = "AutoModel", config: Any = None) -> Any:
    """Load the published weights with `auto_class` of transformers. `config` defaults to the published one."""
    with import_transformers(settings.name) as transformers:
        network, loading_info = getattr(transformers, auto_class).from_pretrained(
            **get_source_arguments(settings),
            config=config or load_pretrained_part(settings, "Config"),
            dtype=torch.float32,
            use_kernels=False,  # kernels are code from the hub too
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers initialises these randomly, which is acceptable only in a head for other classes.
    unloaded_keys = sorted(list_unloaded_keys(loading_info))
    if auto_class == "AutoModel" or not has_published_head(settings, config):
        unloaded_keys = [key for key in unloaded_keys if "classifier" not in key]
    if unloaded_keys:
        heading = f"{settings.name} has no matching weights for:"
        raise UserError(format_error_list(heading, unloaded_keys, MAX_LISTED_WEIGHTS))
    return network


def load_pretrained_part(settings: ModelConfig, part: str) -> Any:
    """Load the published `part`, which is "Config", "ImageProcessor" or "Tokenizer"."""
    with import_transformers(settings.name) as transformers:
        return getattr(transformers, f"Auto{part}").from_pretrained(**get_source_arguments(settings))


@contextmanager
def import_transformers(model_name: str) -> Iterator[Any]:
    """Yield transformers with no warnings or progress bars, and convert its exceptions to a one-line `UserError`."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    previous_hook = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        with disable_hub_telemetry():
            yield transformers
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        reason = describe_download_failure(error)
        if "trust_remote_code" in str(error):
            reason = "it needs code from its repository, which is never run. Export it to ONNX, and use onnx:FILE."
        raise UserError(f"transformers could not load {model_name}: {reason}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)


def get_source_arguments(settings: ModelConfig) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that locate the model."""
    layout = get_project_layout()
    if path := settings.get_local_path(layout):
        source = str(layout.resolve_existing_path(path))
        revision = None
    else:
        source = settings.name.partition("@")[0]
        revision = get_revision(layout, settings)
    return {"pretrained_model_name_or_path": source, "revision": revision, "trust_remote_code": False}


def list_unloaded_keys(loading_info: dict[str, Any]) -> list[str]:
    mismatched_keys = [key for key, *_ in loading_info["mismatched_keys"]]
    return [*loading_info["missing_keys"], *mismatched_keys]


def is_classifier(config: Any) -> bool:
    return any("ForImageClassification" in name for name in config.architectures or [])


def has_published_head(settings: ModelConfig, config: Any) -> bool:
    return is_classifier(config) and load_pretrained_part(settings, "Config").num_labels == config.num_labels


# Image processors.


def infer_preprocessing(processor: Any) -> PretrainedConfig | None:
    """Find the resizing, normalisation and channel order that reproduce `processor`, or None if none does."""
    size, mean, std = infer_input_config(processor)
    declared_resize = get_declared_resize(processor, size)
    levit_resize = replace(declared_resize, crop_from=max(size) * 256 // 224)  # LeViT's processor does not declare it
    for resize, channel_order in product([declared_resize, levit_resize], ["rgb", "bgr"]):
        candidate = PretrainedConfig(size=size, mean=mean, std=std, resize=resize, channel_order=channel_order)
        if measure_preprocessing_error(processor, candidate) <= MAX_PREPROCESSING_ERROR:
            return candidate
    return None


def infer_input_config(processor: Any) -> tuple[list[int], list[float], list[float]]:
    """Infer size, mean and std from a black and a white image: processors rescale in too many ways to enumerate."""
    black = run_processor(processor, Image.new("RGB", (64, 64), "black"))
    white = run_processor(processor, Image.new("RGB", (64, 64), "white"))
    std = 1 / (white - black).double().mean((1, 2))
    mean = -black.double().mean((1, 2)) * std
    return list(black.shape[1:]), mean.round(decimals=6).tolist(), std.round(decimals=6).tolist()


def get_declared_resize(processor: Any, size: list[int]) -> ResizeTransform:
    sides = dict(processor.size)
    crop_fraction = getattr(processor, "crop_pct", None) or 1
    interpolation = Image.Resampling(processor.resample).name.lower()
    if not sides.get("shortest_edge"):
        uncropped_size = [int(sides[side] / crop_fraction) for side in ("height", "width")]
        return ResizeTransform(None if uncropped_size == size else uncropped_size, interpolation, "down")
    if crop_fraction < 1 and sides["shortest_edge"] >= 384:  # ConvNeXt's processor does not crop at these sizes
        return ResizeTransform(None, interpolation)
    return ResizeTransform(int(sides["shortest_edge"] / crop_fraction), interpolation, "down")


def measure_preprocessing_error(processor: Any, candidate: PretrainedConfig) -> float:
    """Measure the mean absolute error between `processor` and `candidate` on a smooth, random, non-square image."""
    assert candidate.size
    if np.any(np.less(candidate.resize.crop_from or candidate.size, candidate.size)):  # the processor pads
        return math.inf
    noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    image = Image.fromarray(noise).resize((600, 400), Image.Resampling.BICUBIC)
    expected = run_processor(processor, image).permute(1, 2, 0).numpy() * candidate.std + candidate.mean
    actual = np.asarray(candidate.resize.apply(image, candidate.size)) / 255
    if candidate.channel_order == "bgr":
        actual = actual[..., ::-1]
    return float(np.abs(actual - expected).mean()) if actual.shape == expected.shape else math.inf


def run_processor(processor: Any, image: Image.Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0].float()

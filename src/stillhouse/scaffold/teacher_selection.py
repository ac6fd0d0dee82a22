"""Choose the teacher that `init` writes: a zero-shot model, or the user's own with its preprocessing."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from stillhouse.config import ModelConfig, TeacherConfig
from stillhouse.errors import UserError
from stillhouse.layout import get_project_layout
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.models.providers import PretrainedConfig, get_provider
from stillhouse.scaffold.backbones import SIGLIP
from stillhouse.scaffold.options import InitOptions
from stillhouse.tasks import DEFAULT_TASK
from stillhouse.tasks.multilabel import MultilabelTask
from stillhouse.teacher.factory import build_teacher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedTeacher:
    """A teacher with `train: none`."""

    settings: TeacherConfig
    pretrained_config: PretrainedConfig
    has_features: bool = True
    messages: list[str] = field(default_factory=list)


def get_zero_shot_model(options: InitOptions) -> str | None:
    """`options.teacher` if it has a text encoder, SigLIP if there is no teacher and no label, else None."""
    if options.teacher:
        provider = get_provider(ModelConfig(architecture=options.teacher))
        return options.teacher if provider.has_text_encoder() else None
    return None if options.labeled else SIGLIP.architecture


def configure_pretrained_teacher(options: InitOptions) -> PretrainedTeacher:
    """The settings of `options.teacher`, from its published configuration and the `teacher_*` options."""
    assert options.teacher
    model = ModelConfig(architecture=options.teacher)
    spec, provider = model.provider_spec, get_provider(model)
    if not (options.weights or spec.supports_pretrained or spec.is_inference_only):
        raise UserError(f"{options.teacher} needs --weights. Only hf:, timm: and onnx: teachers include their weights.")
    config = apply_overrides(provider.read_pretrained_config(), options)
    # The published class names belong to the published weights, not to those of --weights.
    needs_classes = bool(options.weights) or not config.classes
    require_options(options, model, config, needs_classes)

    values: dict[str, Any] = {
        "pretrained": spec.supports_pretrained and not options.weights,
        "arguments": provider.get_checkpoint_arguments(),
        "size": config.size,
        "mean": config.mean,
        "std": config.std,
    }
    if options.teacher_channels or config.channel_order != "rgb":
        values["channel_order"] = options.teacher_channels or config.channel_order
    settings = TeacherConfig(
        model=model.model_copy(update=values),
        train="none",
        weights=str(options.weights) if options.weights else None,
        classes=options.classes if needs_classes else None,
    )
    return PretrainedTeacher(settings, config)


def inspect_teacher(
    teacher: PretrainedTeacher, shape: list[int], classes: list[str], is_multilabel: bool
) -> PretrainedTeacher:
    """Build the teacher for images of `shape`, [channels, height, width], and fill in `has_features` and `messages`.

    Weights that do not load are only a warning: the remedy may be `arguments`, or a module, in the new project.
    """
    messages = describe_teacher(teacher, shape)
    task = MultilabelTask() if is_multilabel else DEFAULT_TASK
    try:
        model, build_messages = build_teacher(
            teacher.settings, shape, classes, get_project_layout(), download=False, task=task
        )
    except UserError as error:
        if not teacher.settings.weights:
            raise
        logger.warning(f"the teacher does not load yet: {error}")
        return replace(teacher, messages=messages)
    has_features = bool(FeatureExtractor(model, "features").width)
    return replace(teacher, has_features=has_features, messages=messages + build_messages)


def apply_overrides(config: PretrainedConfig, options: InitOptions) -> PretrainedConfig:
    """The `teacher_*` options take precedence over `config`. A changed size keeps the crop's fraction of the image."""
    size = config.size
    crop_from = config.resize.crop_from
    if options.teacher_size:
        if size and isinstance(crop_from, list):
            crop_from = [round(side * options.teacher_size / max(size)) for side in crop_from]
        elif size and isinstance(crop_from, int):
            crop_from = round(crop_from * options.teacher_size / max(size))
        size = [options.teacher_size] * 2
    if options.teacher_crop_from is not None:
        crop_from = options.teacher_crop_from or None
    interpolation = options.teacher_interpolation or config.resize.interpolation
    config = replace(config, size=size, resize=replace(config.resize, crop_from=crop_from, interpolation=interpolation))
    if not (options.teacher_mean and options.teacher_std):
        return config
    repeat_count = config.channels // len(options.teacher_mean) or 1  # a single value applies to every channel
    return replace(config, mean=options.teacher_mean * repeat_count, std=options.teacher_std * repeat_count)


def require_options(options: InitOptions, model: ModelConfig, config: PretrainedConfig, needs_classes: bool) -> None:
    """Raise a UserError that names the options for every value that neither `config` nor `options` provides."""
    missing_options = []
    if needs_classes and not options.classes:
        missing_options.append("--classes, in the order of its outputs")
    if not config.size:
        missing_options.append("--teacher-size")
    if model.provider_spec.is_inference_only and not config.mean:
        missing_options.append(
            "--teacher-mean and --teacher-std, for pixels from 0 to 1 (ImageNet's are 0.485,0.456,0.406 and "
            "0.229,0.224,0.225; 0 and 1 change nothing)"
        )
    if missing_options:
        raise UserError(f"{options.teacher} does not say how it was trained. Give {'; '.join(missing_options)}.")


def describe_teacher(teacher: PretrainedTeacher, shape: list[int]) -> list[str]:
    model = teacher.settings.model
    crop_from = teacher.pretrained_config.resize.crop_from
    region = f"the centre crop of each image resized to {crop_from}" if crop_from else "each whole image"
    messages = [
        f"Teacher: {model.architecture}, whose input is {region}, at {shape[1]}×{shape[2]} pixels (height×width)."
    ]
    if model.channel_order == "bgr":
        messages.append("Its channel order is BGR.")
    if teacher.settings.weights or model.provider_spec.is_inference_only:
        messages.append(
            "Check that size, crop_from, interpolation, mean and std in params.yaml are those of its training."
        )
    if model.arguments:
        messages.append("If it was not trained from torchvision's weights, set `transform_input` to false.")
    return messages

"""Save and load model.safetensors: the weights, and a header with all that is needed to rebuild the classifier.

A frozen teacher's backbones are in backbones.safetensors beside it. That file does not change when the head is fitted
again, so DVC and MLflow store it once.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.files import hash_file, write_atomic
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.layout import ProjectLayout
from stillhouse.models.classifier import Classifier, OutputMapping
from stillhouse.models.providers import get_provider
from stillhouse.models.providers.custom import extend_import_path
from stillhouse.models.safetensors_header import BACKBONES_FILE, encode_header, read_header


def save_model(model: Classifier, path: Path, notes: dict[str, Any] | None = None) -> None:
    """Write `model` to `path`. `notes` are extra header fields, such as `bit_depth` and `framing`."""
    metadata = ModelMetadata.create(model.classes, model.shape, model.task, notes)
    header = metadata.to_safetensors_header(model.provider.remove_weight_sources().model_dump(exclude={"pretrained"}))
    if model.outputs != OutputMapping(len(model.classes)):
        header["outputs"] = asdict(model.outputs)
    weights = copy_state_dict(model.net)
    if model.settings.provider_spec.is_ensemble:
        backbone_weights = {name: weights.pop(name) for name in list(weights) if name.startswith("backbones.")}
        # This is lossless: they were rounded to 16 bits when the model was built.
        rounded = {name: value.bfloat16() for name, value in backbone_weights.items() if value.is_floating_point()}
        write_atomic(path.with_name(BACKBONES_FILE), save(backbone_weights | rounded))
        header["backbones"] = hash_file(path.with_name(BACKBONES_FILE))
    write_atomic(path, save(weights, encode_header(header)))


def load_model(path: Path | str) -> Classifier:
    """The classifier in the model.safetensors at `path`, in eval mode on the CPU."""
    path = Path(path)
    header, metadata = read_header(path)
    settings = get_provider(ModelConfig.model_validate(header["model"])).remove_weight_sources()
    outputs = OutputMapping(**header["outputs"]) if "outputs" in header else None
    # A user's own class is in the project that holds outputs/<dataset>/<stage>/model.safetensors.
    project_roots = [root for root in path.absolute().parents[3:4] if ProjectLayout(root).params_path.exists()]
    is_ensemble = settings.provider_spec.is_ensemble
    with extend_import_path(*project_roots), skip_initialization() if is_ensemble else nullcontext():
        model = Classifier(settings, metadata.input_shape, metadata.classes, outputs=outputs, task=metadata.task)
    model.net.load_state_dict(read_weights(path, header), assign=is_ensemble)
    return model.float() if is_ensemble else model


def skip_initialization() -> AbstractContextManager:
    """Create parameters without storage until the context exits. Filling a large one with noise takes seconds."""

    def move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(move_to_meta)


def copy_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Contiguous CPU copies of the tensors of `module`."""
    return {name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()}


def read_weights(path: Path, header: dict[str, Any]) -> dict[str, Tensor]:
    if "backbones" not in header:
        return load_file(path)
    backbones_path = path.with_name(BACKBONES_FILE)
    if not backbones_path.is_file() or hash_file(backbones_path) != header["backbones"]:
        raise UserError(f"{path} needs the {BACKBONES_FILE} that was written beside it. Copy both files together.")
    return load_file(backbones_path) | load_file(path)

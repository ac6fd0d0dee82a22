"""The registry of model providers. Importing it loads no torch, so validation and fingerprints can use it.

To add a model library, subclass `ModelProvider` in a module of models/providers/, and register a `ProviderSpec` here.
"""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ProviderSpec:
    """What is known of a provider without importing its class."""

    name: str
    """The value of `ModelConfig.provider`, and the text before the first colon of `architecture`."""
    pattern: str
    """A regular expression that matches the whole `architecture`."""
    syntax: str
    """The form of `architecture`, for error messages."""
    class_path: str
    """The `ModelProvider` subclass, as MODULE:CLASS."""
    keys: tuple[str, ...] = ()
    """The provider-specific fields of `ModelConfig` that it accepts."""
    required_keys: tuple[str, ...] = ()

    # Roles.
    is_teacher_only: bool = False
    supports_backbone: bool = False
    supports_zero_shot: bool = False
    is_ensemble: bool = False
    """It is a linear head on frozen `backbones`."""
    is_builtin: bool = False
    """The settings determine its size, and it always trains and exports."""
    is_inference_only: bool = False
    """Its file contains the weights, and it has no layers to read or to train."""

    # Sources of code and weights.
    runs_user_code: bool = False
    path_kind: Literal["file", "directory"] | None = None
    """With `file`, the name is always a path. With `directory`, it is a path if it exists or is written as one."""
    side_files: tuple[str, ...] = ()
    """Files that it reads from the directory of its file."""
    has_onnx_external_data: bool = False
    hub_usage: Literal["never", "if_pretrained", "always"] = "never"
    """When it downloads from the Hugging Face Hub, so that hub.lock must pin its revision."""
    is_named_by_repository: bool = False
    """If false, `ModelProvider.get_hub_repository` maps its name to a repository."""

    # Privacy.
    public_pattern: str | None = None
    """Matches the architectures that start from random or published weights."""
    may_be_user_trained: bool = False
    """Even without `teacher.weights`, it may have been trained on the user's images."""

    @property
    def supports_pretrained(self) -> bool:
        return "pretrained" in self.keys


CUSTOM_PROVIDER = "import"
PROVIDER_SPECS = {
    spec.name: spec
    for spec in (
        ProviderSpec(
            name="mlp",
            pattern="mlp",
            syntax="mlp",
            class_path="stillhouse.models.providers.builtin:MlpProvider",
            keys=("hidden", "activation", "whiten", "local"),
            is_builtin=True,
            public_pattern="mlp",
        ),
        ProviderSpec(
            name="cnn",
            pattern="cnn",
            syntax="cnn",
            class_path="stillhouse.models.providers.builtin:CnnProvider",
            keys=("hidden", "activation", "channels", "pool_after", "global_pool"),
            required_keys=("channels",),
            is_builtin=True,
            public_pattern="cnn",
        ),
        ProviderSpec(
            name="frozen",
            pattern="frozen",
            syntax="frozen",
            class_path="stillhouse.models.providers.ensemble:EnsembleProvider",
            keys=("pretrained", "backbones"),
            required_keys=("backbones",),
            is_teacher_only=True,
            is_ensemble=True,
            public_pattern="frozen",
        ),
        ProviderSpec(
            name="timm",
            pattern=r"timm:([\w.-]+(@[\w./-]+)?|(hf[-_]hub|local-dir):.+)",
            syntax="timm:NAME",
            class_path="stillhouse.models.providers.timm:TimmProvider",
            keys=("pretrained", "arguments", "patch_layer"),
            supports_backbone=True,
            hub_usage="if_pretrained",
            public_pattern=r"timm:[\w.@-]+",
        ),
        ProviderSpec(
            name="torchvision",
            pattern=r"torchvision:[\w.-]+",
            syntax="torchvision:NAME",
            class_path="stillhouse.models.providers.torchvision:TorchvisionProvider",
            keys=("arguments",),
            public_pattern=r"torchvision:[\w.@-]+",
        ),
        ProviderSpec(
            name="hf",
            pattern="hf:.+",
            syntax="hf:NAME",
            class_path="stillhouse.models.providers.huggingface:HuggingFaceProvider",
            keys=("pretrained", "arguments"),
            is_teacher_only=True,
            supports_backbone=True,
            supports_zero_shot=True,
            path_kind="directory",
            hub_usage="always",  # for its configuration
            is_named_by_repository=True,
            may_be_user_trained=True,
        ),
        ProviderSpec(
            name="onnx",
            pattern="onnx:.+",
            syntax="onnx:FILE",
            class_path="stillhouse.models.providers.onnx:OnnxProvider",
            is_teacher_only=True,
            is_inference_only=True,
            path_kind="file",
            side_files=("config.json", "preprocessor_config.json"),
            has_onnx_external_data=True,
            may_be_user_trained=True,
        ),
        ProviderSpec(
            name=CUSTOM_PROVIDER,
            pattern=r"\w+(\.\w+)*:\w+",
            syntax="MODULE:CLASS",
            class_path="stillhouse.models.providers.custom:CustomProvider",
            keys=("arguments",),
            runs_user_code=True,
        ),
    )
}


def get_provider_spec(architecture: str) -> ProviderSpec:
    """Return the spec that matches `architecture`, or raise ValueError. A registered prefix precedes MODULE:CLASS."""
    for name in (architecture.partition(":")[0], CUSTOM_PROVIDER):
        spec = PROVIDER_SPECS.get(name)
        if spec and re.fullmatch(spec.pattern, architecture):
            return spec
    syntaxes = ", ".join(spec.syntax for spec in PROVIDER_SPECS.values())
    raise ValueError(f"`architecture` must be one of {syntaxes}; got architecture={architecture!r}")


def is_public_architecture(architecture: str) -> bool:
    """Whether `architecture`, which need not be valid, starts from random or published weights."""
    patterns = [spec.public_pattern for spec in PROVIDER_SPECS.values() if spec.public_pattern]
    return any(re.fullmatch(pattern, architecture) for pattern in patterns)


def list_provider_modules() -> list[str]:
    """List the modules that a stage which builds a model must declare: they are imported by name, not statically."""
    return sorted({spec.class_path.partition(":")[0] for spec in PROVIDER_SPECS.values()})

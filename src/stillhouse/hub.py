"""Access to the Hugging Face Hub: the revisions that hub.lock pins, and downloads without telemetry.

hub.lock holds the commit of each repository that the project uses. It is resolved once, and is committed to git.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.config import ModelConfig
from stillhouse.environment import override_environment_variable
from stillhouse.errors import UserError
from stillhouse.files import read_json
from stillhouse.layout import ProjectLayout


def list_hub_models(layout: ProjectLayout, model: ModelConfig) -> list[ModelConfig]:
    """List those of `model` and its backbones that download a configuration or weights from the hub."""
    return [part for part in (model, *model.list_backbones()) if is_hub_model(layout, part)]


def is_hub_model(layout: ProjectLayout, model: ModelConfig) -> bool:
    if model.get_local_path(layout):
        return False
    usage = model.provider_spec.hub_usage
    names_repository = model.name.startswith(("hf-hub:", "hf_hub:"))  # whose configuration is always downloaded
    return usage == "always" or (usage == "if_pretrained" and (model.pretrained or names_repository))


def read_hub_lock(layout: ProjectLayout) -> dict[str, dict[str, str]]:
    """Read the `repository` and `revision` of each architecture in hub.lock."""
    lock = read_json(layout.hub_lock_path)
    if layout.hub_lock_path.exists() and not isinstance(lock, dict):
        raise UserError(
            f"{layout.hub_lock_path} is not valid JSON. Restore it, or delete it to resolve the revisions again."
        )
    return lock or {}


def get_revision(layout: ProjectLayout, model: ModelConfig) -> str | None:
    """Return the locked commit of `model`, or else what follows @ in its name."""
    locked_revision = read_hub_lock(layout).get(model.architecture, {}).get("revision")
    return locked_revision or model.name.partition("@")[2] or None


@contextmanager
def disable_hub_telemetry() -> Iterator[None]:
    """Allow only requests for files. The change is temporary, since `init` and `load` run in users' processes."""
    from huggingface_hub import constants

    previous_value = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        # Otherwise transformers asks a web service to convert any .bin checkpoint that it loads.
        with override_environment_variable("DISABLE_SAFETENSORS_CONVERSION", "1"):
            yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = previous_value

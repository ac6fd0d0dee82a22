"""Clear errors for the features that the light install, `stillhouse-runtime`, lacks."""

from importlib.util import find_spec

from stillhouse.errors import UserError


def is_light_install() -> bool:
    """False if the full install is present too: the two distributions have the same modules."""
    from importlib.metadata import distributions  # slow to import, and prediction does not need it

    return any(distributions(name="stillhouse-runtime")) and not any(distributions(name="stillhouse"))


def require_full_install(feature: str) -> None:
    """Raise UserError if only the light install is present. `feature` is the subject of the message."""
    if is_light_install():
        raise UserError(
            f"{feature} needs the full install of Stillhouse, and this is the light one, which runs exported ONNX "
            "files. Run `sh install.sh` in a checkout of Stillhouse."
        )


def require_library(name: str, feature: str) -> None:
    """Raise UserError unless the optional library `name`, which `feature` needs, can be imported."""
    if not find_spec(name):
        raise UserError(f"{feature} needs the library {name}, which the light install leaves out: pip install {name}")

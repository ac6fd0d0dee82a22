"""Distil a large image classifier into a small one from unlabelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stillhouse.installation import is_light_install, require_full_install
from stillhouse.logs import configure_logging

if TYPE_CHECKING:
    from stillhouse.bundling.bundle import bundle
    from stillhouse.errors import UserError
    from stillhouse.model_loading import load
    from stillhouse.monitoring.drift import drift
    from stillhouse.monitoring.evaluation import evaluate
    from stillhouse.monitoring.explanation import explain
    from stillhouse.project import Project, Results, init
    from stillhouse.serving.server import serve

__all__ = ["Project", "Results", "UserError", "bundle", "drift", "evaluate", "explain", "init", "load", "serve"]

# Imported on first use: every stage imports this file, and needs none of them.
_DEFINING_MODULES = {
    "Project": "project",
    "Results": "project",
    "UserError": "errors",
    "bundle": "bundling.bundle",
    "drift": "monitoring.drift",
    "evaluate": "monitoring.evaluation",
    "explain": "monitoring.explanation",
    "init": "project",
    "load": "model_loading",
    "serve": "serving.server",
}
_FULL_INSTALL_NAMES = {"Project", "Results", "bundle", "init"}

configure_logging()


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _FULL_INSTALL_NAMES:
        require_full_install(f"stillhouse.{name}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(set(__all__) - _FULL_INSTALL_NAMES) if is_light_install() else __all__

"""One `ModelProvider` for each model library. They are registered in config/providers.py."""

from pkgutil import resolve_name

from stillhouse.config import ModelConfig
from stillhouse.models.providers.base import ModelProvider, PretrainedConfig

__all__ = ["ModelProvider", "PretrainedConfig", "get_provider"]


def get_provider(settings: ModelConfig) -> ModelProvider:
    """Return the provider of `settings.architecture`, bound to `settings`. Its module is imported on first use."""
    provider_class = resolve_name(settings.provider_spec.class_path)
    return provider_class(settings)

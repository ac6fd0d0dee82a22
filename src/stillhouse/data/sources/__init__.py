"""The registry of data sources, by the value of `prepare.source`."""

from typing import Any

from stillhouse.config import FashionMnistConfig, ImagesConfig, ShapesConfig
from stillhouse.config.sources import SourceConfig
from stillhouse.data.sources import fashion_mnist, images, shapes
from stillhouse.data.sources.base import DataSource

# The annotations make mypy check each module against the protocol, with its own settings class.
_shapes: DataSource[ShapesConfig] = shapes
_fashion_mnist: DataSource[FashionMnistConfig] = fashion_mnist
_images: DataSource[ImagesConfig] = images

SOURCES: dict[str, DataSource[Any]] = {"shapes": _shapes, "fashion_mnist": _fashion_mnist, "images": _images}


def get_data_source[Config: SourceConfig](settings: Config) -> DataSource[Config]:
    """Return the source that `settings.source` names, typed to accept these settings."""
    return SOURCES[settings.source]

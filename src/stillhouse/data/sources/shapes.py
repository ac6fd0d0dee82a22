"""The `shapes` source: synthetic 16×16 bars, rings and squares with Gaussian noise."""

from pathlib import Path

import numpy as np

from stillhouse.config import ShapesConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sources.base import FileInventory

CLASSES = ("bar", "ring", "square")
ROW_INDICES, COLUMN_INDICES = np.mgrid[:16, :16]


def list_classes(settings: ShapesConfig, root: Path, is_multilabel: bool = False) -> list[str]:
    return list(CLASSES)


def count_images(settings: ShapesConfig, root: Path, is_multilabel: bool = False) -> dict[str, int]:
    return {"labeled": settings.train, "unlabeled": settings.train, "val": settings.val, "test": settings.test}


def prepare_dataset(
    settings: ShapesConfig, data: PreparedDataset, root: Path, is_multilabel: bool = False
) -> FileInventory:
    train_rng, val_rng, test_rng = np.random.default_rng(settings.seed).spawn(3)
    images, labels = draw_images(settings.train, settings.noise, train_rng)
    data.write_subset("labeled", images, labels)
    data.write_subset("unlabeled", images)  # the tutorial distils on the teacher's own training rows
    data.write_subset("val", *draw_images(settings.val, settings.noise, val_rng))
    data.write_subset("test", *draw_images(settings.test, settings.noise, test_rng))
    data.write_subset("held_out", images[:0])
    data.write_added_rows({})
    data.write_classes(list_classes(settings, root))
    return FileInventory()


def draw_images(image_count: int, noise: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return images, (image_count, 1, 16, 16), and balanced labels. `noise` is a standard deviation."""
    draw_functions = (draw_bar, draw_ring, draw_square)  # in the order of CLASSES
    labels = rng.permutation(np.arange(image_count) % len(CLASSES))
    masks = np.stack([draw_functions[label](rng) for label in labels])[:, None]
    return (masks + rng.normal(0, noise, masks.shape)).astype(np.float32), labels


def draw_bar(rng: np.random.Generator) -> np.ndarray:
    return abs(ROW_INDICES - rng.integers(6, 11)) <= 1


def draw_ring(rng: np.random.Generator) -> np.ndarray:
    y, x = rng.integers(6, 9, size=2) + 0.5
    return abs(np.hypot(ROW_INDICES - y, COLUMN_INDICES - x) - 5.5) <= 1


def draw_square(rng: np.random.Generator) -> np.ndarray:
    top, left = rng.integers(2, 7, size=2)
    return (top <= ROW_INDICES) & (top + 8 > ROW_INDICES) & (left <= COLUMN_INDICES) & (left + 8 > COLUMN_INDICES)

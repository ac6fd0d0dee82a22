"""Small synthetic images in classes that are easy to separate."""

import numpy as np
from PIL import Image

COLORS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}


def create_color_image(color, seed, size=(20, 20)):
    noise = np.random.default_rng(seed).normal(0, 25, (*size, 3))
    return Image.fromarray((noise + COLORS[color]).clip(0, 255).astype(np.uint8))


def write_images(directory, count, first_seed, labeled=True, extension="png"):
    """Write `count` images of each colour, in one subdirectory for each class if `labeled`."""
    for class_index, color in enumerate(COLORS):
        class_directory = directory / color if labeled else directory
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = create_color_image(color, first_seed + 100 * class_index + index)
            image.save(class_directory / f"{color}{index}.{extension}")


def create_scene(seed, side=96):
    """A random low-frequency image, whose content survives resizing as a natural image's does."""
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def create_multilabel_images(count, seed, side=24):
    """Images (count, 3, side, side) in which each of COLORS may fill a stripe of its own, and labels (count, 3)."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((count, len(COLORS))) < 0.4).astype(np.int8)
    stripes = np.where(labels[:, :, None], np.array(list(COLORS.values())), 110)
    pixels = stripes.repeat(side // len(COLORS), 1).transpose(0, 2, 1)[..., None]
    return (pixels + rng.normal(0, 25, (count, 3, side, side))).clip(0, 255).astype(np.uint8), labels

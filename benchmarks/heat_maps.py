"""How much blanking the hottest fifth of a heat map lowers the predicted class's probability, beside random fifths.

The probability is the file's own, as `predict` prints it. Each cell is a mean over the images, with the ratio of the
hottest fifth's drop to it in brackets. The random fifths are:

- shifted: the hottest fifth itself, at a uniformly random offset, wrapping at the edges. Its shape is the same.
- blocks: 5 of the 25 cells of a 5×5 grid.
- another image's: the hottest fifth of another image. It is not random, since it has the heat maps' central bias.
- pixels: independent pixels. These are noise over the whole image, and not a region.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks.tables import print_table
from stillhouse.inference.image_files import walk_images
from stillhouse.inference.image_io import decode_image
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.monitoring.heat_maps import compute_heat_map

BLOCK_GRID_SIDE = 5
DRAW_COUNT = 3  # of each random mask, for each image


def select_top_fifth(values: np.ndarray) -> np.ndarray:
    return values.argsort(axis=None).argsort().reshape(values.shape) >= 0.8 * values.size


def create_random_masks(hottest: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One draw of each kind of mask, in the shape of `hottest`: (image_count, height, width)."""
    image_count, height, width = hottest.shape
    cells = np.ix_(*(np.arange(side) * BLOCK_GRID_SIDE // side for side in (height, width)))
    return {
        "shifted": np.stack([np.roll(mask, rng.integers((height, width)), (0, 1)) for mask in hottest]),
        "blocks": np.stack([select_top_fifth(rng.random((BLOCK_GRID_SIDE,) * 2))[cells] for _ in hottest]),
        "another image's": np.roll(hottest, rng.integers(1, image_count), 0),
        "pixels": np.stack([select_top_fifth(rng.random((height, width))) for _ in hottest]),
    }


def measure_blanking(model: OnnxModel, images: np.ndarray) -> None:
    inputs = model.prepare_inputs(images)
    probabilities = model.metadata.task.compute_probabilities(model.compute_logits(inputs))
    class_indices = probabilities.argmax(1)
    start_time = time.process_time()
    heat_maps = [compute_heat_map(model, *pair) for pair in zip(images, class_indices, strict=True)]
    seconds = (time.process_time() - start_time) / len(images)
    hottest = np.stack(list(map(select_top_fifth, heat_maps)))
    rng = np.random.default_rng(0)
    draws = [create_random_masks(hottest, rng) for _ in range(DRAW_COUNT)]

    def measure_drop(masks: np.ndarray, fill: np.ndarray | float) -> float:
        logits = model.compute_logits(np.where(masks[:, None], fill, inputs))
        drops = probabilities - model.metadata.task.compute_probabilities(logits)
        return drops[np.arange(len(images)), class_indices].mean()

    rows = []
    fills: dict[str, np.ndarray | float] = {
        "mean colour": inputs.mean((2, 3), keepdims=True),
        "grey": 0.5,
        "black": 0.0,
    }
    for name, fill in fills.items():
        drop = measure_drop(hottest, fill)
        row: dict[str, object] = {"fill": name, "hottest": f"{drop:.3f}"}
        for kind in draws[0]:
            random_drop = np.mean([measure_drop(draw[kind], fill) for draw in draws])
            row[kind] = f"{random_drop:.3f} ({drop / random_drop:.1f}×)"
        rows.append(row)
    print(f"{len(images)} images; mean probability {probabilities.max(1).mean():.3f}; {seconds:.2f} CPU s for a map\n")
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an exported student.onnx")
    parser.add_argument("photos", type=Path, help="a directory of images that the model was not trained on")
    parser.add_argument("--count", type=int, default=40)
    options = parser.parse_args()
    onnx_model = OnnxModel(options.model, thread_count=1)
    metadata = onnx_model.metadata
    names = np.random.default_rng(0).permutation(list(walk_images(options.photos)))[: options.count]
    decoding = (metadata.decode_shape, metadata.bit_depth, metadata.resize_transform)
    measure_blanking(onnx_model, np.stack([decode_image(options.photos / name, *decoding) for name in names]))

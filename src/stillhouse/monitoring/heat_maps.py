"""Heat maps, from a network's own patch logits or else by occlusion (Zeiler and Fergus, 2014)."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from stillhouse.data.prepared import convert_to_pil_image
from stillhouse.inference.model import InferenceModel
from stillhouse.inference.resizing import scale_to_unit_range

GRID_SIDE = 9  # window positions along each axis
# These three are fractions of the image's side.
WINDOW_SIDE = 0.3
WINDOW_EDGE = 0.1  # a soft edge, since a sharp one is itself a feature
SMOOTHING_SIGMA = 0.07

MIN_FULL_SCALE = 0.25  # in log-odds; a map whose maximum is lower is drawn fainter, so that noise is not amplified
COLOR_SCALE = np.array([(0, 0, 40), (110, 20, 120), (225, 60, 50), (255, 160, 10), (255, 250, 140)])
OVERLAY_OPACITY = 0.55


def compute_heat_map(model: InferenceModel, pixels: np.ndarray, class_index: int) -> np.ndarray:
    return compute_heat_maps(model, pixels, [class_index])[0]


def compute_heat_maps(model: InferenceModel, pixels: np.ndarray, class_indices: Sequence[int]) -> list[np.ndarray]:
    """The evidence at each pixel for each of `class_indices`, in log-odds.

    Args:
        pixels: One prepared image, (channels, height, width).

    Returns:
        Each is float32 of the height and width of the model's input. Negative values are evidence against the class.
    """
    image = scale_to_unit_range(model.prepare_inputs(pixels[None]))[0]
    compute_maps = compute_patch_maps if model.has_patch_logits else compute_occlusion_maps
    return list(compute_maps(model, image, class_indices))


def compute_patch_maps(model: InferenceModel, image: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    """These show every instance. Occlusion would not: a maximum hardly falls while a second instance remains."""
    logits, [patch_logits] = model.run_patch_batch(image[None])
    _, height, width = image.shape
    maps = []
    for index in class_indices:
        # The log-odds that the image would have if this patch were its strongest.
        log_odds = model.metadata.task.compute_log_odds(logits, index) + patch_logits[index] - patch_logits[index].max()
        evidence = np.logaddexp(0, log_odds)  # all patches without the class are alike
        patch_map = Image.fromarray((evidence - np.median(evidence)).astype(np.float32))
        maps.append(patch_map.resize((width, height), Image.Resampling.BILINEAR))
    return np.array(maps)


def compute_occlusion_maps(model: InferenceModel, image: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    """How much occluding the surroundings of each pixel lowers the log-odds."""
    occlusion = image.mean((1, 2), keepdims=True) - image
    row_distances, column_distances = map(compute_window_distances, image.shape[1:])
    row_windows, column_windows = (
        np.clip((WINDOW_SIDE / 2 - distances) / WINDOW_EDGE + 0.5, 0, 1)
        for distances in (row_distances, column_distances)
    )

    logits = [model.run_unguarded_batch(image[None])]
    for row_window in row_windows:
        masks = row_window[:, None] * column_windows[:, None, None, :]  # (GRID_SIDE, 1, height, width)
        for start in range(0, GRID_SIDE, model.batch_size):
            logits.append(model.run_unguarded_batch(image + masks[start : start + model.batch_size] * occlusion))
    log_odds = np.array([model.metadata.task.compute_log_odds(np.concatenate(logits), i) for i in class_indices])
    drops = (log_odds[:, :1] - log_odds[:, 1:]).reshape(-1, GRID_SIDE, GRID_SIDE).astype(np.float32)
    return compute_smoothing_weights(row_distances).T @ drops @ compute_smoothing_weights(column_distances)


def compute_window_distances(length: int) -> np.ndarray:
    """The distance from each window's centre to each pixel, as a fraction of `length`: (GRID_SIDE, length)."""
    centers, positions = ((np.arange(count, dtype=np.float32) + 0.5) / count for count in (GRID_SIDE, length))
    return np.abs(centers[:, None] - positions)


def compute_smoothing_weights(distances: np.ndarray) -> np.ndarray:
    weights = np.exp(-0.5 * (distances / SMOOTHING_SIGMA) ** 2)
    return weights / weights.sum(0)


def draw_heat_map(pixels: np.ndarray, heat_map: np.ndarray) -> Image.Image:
    """The positive part of `heat_map` in colour, over a greyscale copy of `pixels`, at the size of `heat_map`."""
    levels = heat_map / max(heat_map.max(), MIN_FULL_SCALE)
    stops = np.linspace(0, 1, len(COLOR_SCALE))
    colors = Image.fromarray(
        np.dstack([np.interp(levels, stops, channel) for channel in COLOR_SCALE.T]).astype(np.uint8)
    )
    background = convert_to_pil_image(pixels).convert("L").convert("RGB").resize(colors.size)
    return Image.blend(background, colors, OVERLAY_OPACITY)

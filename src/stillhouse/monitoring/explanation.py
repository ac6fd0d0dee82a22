"""`stillhouse.explain`: show which regions of an image support a model's prediction."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stillhouse.data.prepared import convert_to_pil_image
from stillhouse.errors import UserError
from stillhouse.inference.inputs import ImageInput, decode_sources, is_path, list_sources
from stillhouse.inference.predictor import FilePath, Predictor, UnreadableFilesError
from stillhouse.inference.resizing import resize_images
from stillhouse.model_loading import load
from stillhouse.monitoring.heat_maps import compute_heat_maps, draw_heat_map

OUTPUT_SUFFIX = ".heat-map.png"
MAX_STEM_BYTES = 200  # most file systems allow 255 for a name
MAX_CLASS_NAME_BYTES = 32
MIN_PANEL_WIDTH = 320
MARGIN = 8
FONT_SIZE = 18


@dataclass(frozen=True)
class Explanation:
    path: str | None
    label: str  # the class that is explained
    confidence: float  # its probability
    is_predicted: bool  # whether the class is among the model's labels for the image
    is_unfamiliar: bool
    pixels: np.ndarray = field(repr=False)  # the model's input: uint8, (channels, height, width)
    heat_map: np.ndarray = field(repr=False)  # (height, width); see `compute_heat_maps`
    output_path: Path | None = None

    def draw_figure(self) -> Image.Image:
        """The pixels and the heat map side by side, above a caption. They are enlarged without interpolation."""
        panels = [convert_to_pil_image(self.pixels), draw_heat_map(self.pixels, self.heat_map)]
        scale = math.ceil(MIN_PANEL_WIDTH / max(panels[0].size))
        width, height = (scale * side for side in panels[0].size)
        caption = f"{self.label}: {self.confidence:.1%}" + ("" if self.is_predicted else ", not predicted")
        caption += " (unfamiliar image)" if self.is_unfamiliar else ""
        font = ImageFont.load_default(FONT_SIZE)
        figure_width = max(2 * width + MARGIN, math.ceil(font.getlength(caption))) + 2 * MARGIN
        figure = Image.new("RGB", (figure_width, height + FONT_SIZE + 3 * MARGIN), "white")
        for index, panel in enumerate(panels):
            enlarged = panel.resize((width, height), Image.Resampling.NEAREST)
            figure.paste(enlarged, (MARGIN + index * (width + MARGIN), MARGIN))
        ImageDraw.Draw(figure).text((MARGIN, height + 1.5 * MARGIN), caption, "black", font)
        return figure


def explain(
    model: FilePath,
    images: ImageInput | Iterable[ImageInput],
    output: FilePath | None = None,
    label: str | None = None,
) -> list[Explanation]:
    """Compute a heat map for each predicted class of each of `images`, or else for its most probable class.

    Args:
        model: A file that `stillhouse.load` opens.
        images: As for `Predictor.predict`, without videos.
        output: A directory, which gets a PNG file for each map. No file is overwritten.
        label: The class to explain instead.
    """
    return list(stream_explanations(model, images, output, label))


def stream_explanations(
    model: FilePath, images: ImageInput | Iterable[ImageInput], output: FilePath | None, label: str | None
) -> Iterator[Explanation]:
    """`explain`, in bounded memory. One UserError at the end lists the unreadable files."""
    predictor = load(model)
    if label is not None and label not in predictor.classes:
        raise UserError(f"label={label!r} (--label) is not one of the classes: {', '.join(predictor.classes[:20])}.")
    sources = list_sources(images, predictor.model.decode_shape[0])
    source_paths = {Path(str(source)) for source in sources if is_path(source)}
    is_multilabel = predictor.model.metadata.task.is_multilabel
    errors = []
    for origin, pixels in decode_sources(sources, predictor.model.metadata, every=None):
        if isinstance(pixels, str):
            errors.append(pixels)
        elif not is_earlier_figure(origin.path, source_paths):
            for explanation in explain_pixels(predictor, origin.path, pixels, label):
                if output is not None:
                    output_path = save_figure(explanation, Path(output).expanduser(), names_class=is_multilabel)
                    explanation = replace(explanation, output_path=output_path)
                yield explanation
    if errors:
        raise UnreadableFilesError(errors)


def is_earlier_figure(path: str | None, source_paths: set[Path]) -> bool:
    """Whether `path` is a figure that was only found in an input directory, which may also be the output directory."""
    if not path or not path.endswith(OUTPUT_SUFFIX):
        return False
    return Path(path) not in source_paths and not source_paths.isdisjoint(Path(path).parents)


def explain_pixels(predictor: Predictor, path: str | None, pixels: np.ndarray, label: str | None) -> list[Explanation]:
    [prediction] = predictor.predict_pixels(pixels[None])
    labels = prediction.labels if label is None else [label]
    class_indices = list(map(predictor.classes.index, labels)) or [int(prediction.probabilities.argmax())]
    heat_maps = compute_heat_maps(predictor.model, pixels, class_indices)
    input_pixels = resize_images(pixels[None], predictor.model.shape)[0]
    return [
        Explanation(
            path=path,
            label=predictor.classes[class_index],
            confidence=float(prediction.probabilities[class_index]),
            is_predicted=predictor.classes[class_index] in prediction.labels,
            is_unfamiliar=prediction.unsure_reason == "unfamiliar",
            pixels=input_pixels,
            heat_map=heat_map,
        )
        for class_index, heat_map in zip(class_indices, heat_maps, strict=True)
    ]


def save_figure(explanation: Explanation, directory: Path, names_class: bool) -> Path:
    """Write the figure to a new file that is named after the image, with a number if that name exists."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except FileExistsError, NotADirectoryError:
        raise UserError(f"`output` (--output): {directory} is not a directory.") from None
    stem = truncate_name(Path(explanation.path or "image").stem, MAX_STEM_BYTES)
    if names_class:
        stem += "." + truncate_name(re.sub(r"\W+", "_", explanation.label), MAX_CLASS_NAME_BYTES)
    paths = (directory / f"{stem}{f'-{number}' if number > 1 else ''}{OUTPUT_SUFFIX}" for number in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        explanation.draw_figure().save(file, "PNG", compress_level=3)
    return path


def truncate_name(name: str, max_bytes: int) -> str:
    return name.encode(errors="replace")[:max_bytes].decode(errors="ignore")

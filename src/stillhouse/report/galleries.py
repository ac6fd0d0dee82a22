"""Select and encode the page's images. Their count and size are bounded, whatever the size of the data set."""

import base64
import io
import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
from PIL import Image

from stillhouse.config.base import MAX_THUMBNAIL_AREA
from stillhouse.data.label_sets import split_label
from stillhouse.data.prepared import PreparedDataset, convert_to_pil_image
from stillhouse.export.onnx_graph import THREAD_COUNT
from stillhouse.report.findings import Findings
from stillhouse.report.heat_maps import HeatMapRenderer
from stillhouse.report.mistakes import get_target_column, list_class_errors
from stillhouse.report.per_image_tables import ImageLists

MAX_IMAGE_SIZE = (320, 320)
MAX_MISTAKE_GROUPS = 8  # pairs of classes or, with several labels, classes
MAX_MISTAKE_IMAGES = 144  # of all groups together
MAX_LIST_IMAGES = 24  # of each other gallery
PROJECT_ROOT_URL = "../../../"  # from outputs/<dataset>/report/


@dataclass
class GalleryImage:
    pixels: np.ndarray  # prepared: (channels, height, width)
    path: str  # or the subset and the row, for a source without image files
    file_url: str
    caption: str
    prediction: str  # the shipped file's
    confidence: float
    explained_class: str  # by the heat map
    image_url: str = ""  # set by `encode_images`
    heat_map_url: str = ""  # stays empty beyond `HeatMapRenderer.max_count`


@dataclass(frozen=True)
class Gallery:
    """The first `images` of a list of `total_count`."""

    images: list[GalleryImage]
    total_count: int


@dataclass(frozen=True)
class Confusion:
    """An off-diagonal cell of the confusion matrix."""

    target: str
    prediction: str
    gallery: Gallery


@dataclass(frozen=True)
class ClassError:
    """With several labels, the images for which one class is missing from the answer, or else is surplus."""

    name: str
    is_missing: bool
    gallery: Gallery


@dataclass(frozen=True)
class Galleries:
    mistake_count: int
    group_count: int
    mistake_groups: list[list[Confusion | ClassError]]  # the one or two directions of each of the first groups
    suspects: Gallery
    outliers: Gallery
    label_next: Gallery


def build_galleries(
    findings: Findings,
    image_lists: ImageLists,
    mistakes: pd.DataFrame,
    data: PreparedDataset,
    renderer: HeatMapRenderer,
) -> Galleries:
    """The first rows of `mistakes` and of each of `image_lists`, with the prepared pixels in `data`."""
    shipped_answers = image_lists.predictions.set_index(["subset", "row"])[["prediction", "confidence"]]
    is_multilabel = findings.task.is_multilabel
    galleries = []

    def create_image(row: dict, caption_format: str) -> GalleryImage:
        prediction, confidence = shipped_answers.loc[(row["subset"], row["row"])]
        return GalleryImage(
            pixels=data.get_images(row["subset"])[row["row"]],
            path=row["path"] or f"{row['subset']} image {row['row']}",
            file_url=format_file_url(row["path"]),
            caption=caption_format.format_map(row),
            prediction=prediction,
            confidence=confidence,
            explained_class=find_disputed_class(row) if is_multilabel else prediction,
        )

    def add_gallery(table: pd.DataFrame, total_count: int, caption_format: str) -> Gallery:
        """The columns of `table` fill the fields of `caption_format`."""
        galleries.append(Gallery([create_image(row, caption_format) for row in table.to_dict("records")], total_count))
        return galleries[-1]

    groups: dict[Hashable, list[Confusion | ClassError]] = {}
    if is_multilabel:
        group_count = np.count_nonzero((findings.shipped_predictions != findings.targets).any(0))
        errors = list_class_errors(findings, mistakes, MAX_MISTAKE_GROUPS)
        for (name, is_missing), rows, count in sample_directions(errors, ["explained_class", "is_missing"]):
            gallery = add_gallery(rows, count, "{probability:.0%} probable")
            groups.setdefault(name, []).append(ClassError(name, is_missing, gallery))
    else:
        group_count = mistakes["pair"].nunique()
        errors = mistakes[mistakes["pair"] <= MAX_MISTAKE_GROUPS].reset_index(drop=True)
        key_columns = ["pair", get_target_column(findings), "prediction"]
        for (pair, target, prediction), rows, count in sample_directions(errors, key_columns):
            gallery = add_gallery(rows, count, "{confidence:.0%} sure")
            groups.setdefault(pair, []).append(Confusion(target, prediction, gallery))

    suspects, unlabeled = image_lists.label_errors, image_lists.label_next
    result = Galleries(
        mistake_count=len(mistakes),
        group_count=int(group_count),
        mistake_groups=list(groups.values()),
        suspects=add_gallery(suspects[:MAX_LIST_IMAGES], len(suspects), "labelled {label}, looks like {guess}"),
        outliers=add_gallery(unlabeled.nsmallest(MAX_LIST_IMAGES, "likeness"), len(unlabeled), "taken for {guess}"),
        label_next=add_gallery(unlabeled[:MAX_LIST_IMAGES], len(unlabeled), "{guess} or {guess_2}?"),
    )
    encode_images(galleries, findings.classes, renderer)
    return result


def sample_directions(errors: pd.DataFrame, key_columns: list[str]) -> Iterator[tuple[tuple, pd.DataFrame, int]]:
    """Each distinct key in `errors`, its first rows, and its count of rows. Short lists are complete."""
    directions = errors.groupby(key_columns, sort=False, observed=True)
    embedded_rows = directions.cumcount().nsmallest(MAX_MISTAKE_IMAGES).index
    for key, rows in directions:
        yield key, rows[rows.index.isin(embedded_rows)], len(rows)


def find_disputed_class(row: dict) -> str:
    """With several labels, the class of a test error, or one in which the guess differs from its alternative."""
    if "explained_class" in row:
        return row["explained_class"]
    classes = set(split_label(row["guess"])) ^ set(split_label(row["guess_2"] if "guess_2" in row else row["label"]))
    return min(classes)


def encode_images(galleries: list[Gallery], classes: list[str], renderer: HeatMapRenderer) -> None:
    """Set the data URLs of every image. If not all can have a heat map, the first of each gallery do."""
    ranked_images = [(rank, image) for gallery in galleries for rank, image in enumerate(gallery.images)]
    images = [image for _, image in sorted(ranked_images, key=lambda ranked_image: ranked_image[0])]

    def encode_image(index: int) -> None:
        image = images[index]
        thumbnail = convert_to_pil_image(image.pixels)
        thumbnail.thumbnail(MAX_IMAGE_SIZE)
        image.image_url = encode_data_url(thumbnail, quality=80)
        if index < renderer.max_count:
            heat_map = renderer.render_image(image.pixels, classes.index(image.explained_class), thumbnail.size)
            image.heat_map_url = encode_data_url(heat_map, quality=60)

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        list(executor.map(encode_image, range(len(images))))


def encode_data_url(image: Image.Image, quality: int) -> str:
    """JPEG of `quality`, or PNG for an image so small that enlarging it would show the JPEG blocks."""
    image_format = "png" if image.width * image.height <= MAX_THUMBNAIL_AREA else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=quality, optimize=True)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def format_file_url(path: str) -> str:
    """The URL, from the page, of the file at `path`, which is absolute or starts at the project's root."""
    if Path(path).is_absolute():
        return Path(path).as_uri()
    return path and PROJECT_ROOT_URL + quote(os.fsencode(path))

"""Classify images with an open model, and format the predictions as rows."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Literal

import numpy as np

from stillhouse.data_frames import create_data_frame
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_headers import register_image_formats
from stillhouse.inference.inputs import ImageInput, Origin, decode_sources, list_sources, resolve_frame_interval
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.model import UNFAMILIAR_ABOVE, InferenceModel

if TYPE_CHECKING:
    import pandas as pd

FilePath = str | os.PathLike[str]
UnsureReason = Literal["low_confidence", "unfamiliar"]
PROBABILITY_PREFIX = "probability_"  # of a multi-label model's column for each class
WITHHELD_LABELS = "?"  # for a multi-label model, whose empty label means that no class is present


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image."""

    labels: list[str]  # the predicted classes, in the model's order, even if there is an `unsure_reason`
    confidence: float  # the probability that `labels` is exactly right
    probabilities: np.ndarray  # (class_count,)
    unfamiliarity: float | None  # unfamiliar above UNFAMILIAR_ABOVE; None if the model computes none
    unsure_reason: UnsureReason | None  # why `--unsure` withholds the label

    @property
    def label(self) -> str:
        return ";".join(self.labels)


class UnreadableFilesError(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(format_error_list(f"{len(messages)} images could not be read:", messages))
        self.messages = messages  # each names a file and the cause


class Predictor:
    """What `stillhouse.load` returns."""

    def __init__(self, model: InferenceModel) -> None:
        self.model = model
        self.classes = model.classes
        register_image_formats()  # so that the caller's own Image.open reads HEIF too

    def predict(
        self, images: ImageInput | Iterable[ImageInput], top: int = 1, unsure: bool = False, every: float | None = None
    ) -> pd.DataFrame:
        """A row of `path`, `label` and `confidence` for each image.

        A multi-label model joins its labels with `;`, and adds `probability_<class>` for each class.

        Args:
            images: Paths of files or directories, bytes, file objects, Pillow images, or arrays of shape
                (height, width) or (height, width, channels) that are uint8 or floats from 0 to 1. Pass one of these,
                a list of them, or a stack of arrays.
            top: The number of classes to report. It adds `label_2`, `confidence_2` and so on; for a multi-label model,
                from `label_1`.
            unsure: Leave `label` empty where the image is unfamiliar or the confidence is below the model's threshold.
                It adds the most probable class as `guess`, and `reason`: `unfamiliar` or `low_confidence`. A
                multi-label model's withheld label is `?`.
            every: Read videos too, and classify a frame at this interval in seconds. It adds `time`. The default is 1
                if a path in `images` names a video.
        """
        sources = list_sources(images, self.model.decode_shape[0])
        every = resolve_frame_interval(sources, every)
        columns = PredictionColumns(self.model.metadata, top, unsure, has_time=every is not None)
        rows = [columns.format_row(*result) for result in self.stream_predictions(sources, every)]
        return create_data_frame(rows, columns.names)

    def predict_pixels(self, images: np.ndarray) -> list[Prediction]:
        """Classify decoded `images`: uint8, of shape (image_count, *model.decode_shape)."""
        model = self.model
        predictions: list[Prediction] = []
        for start in range(0, len(images), model.batch_size):
            inputs = model.prepare_inputs(images[start : start + model.batch_size])
            logits, scores = model.run_batch_with_unfamiliarity(inputs)
            predictions += map(
                self._create_prediction,
                model.metadata.task.decode_labels(logits),
                model.metadata.task.compute_confidences(logits).tolist(),
                model.metadata.task.compute_probabilities(logits),
                [None] * len(logits) if scores is None else scores.tolist(),
                strict=True,
            )
        return predictions

    def stream_predictions(
        self, images: ImageInput | Iterable[ImageInput], every: float | None = None
    ) -> Iterator[tuple[Origin, Prediction]]:
        """Yield the origin and the prediction of each image or video frame, in bounded memory. See `predict`.

        One UserError at the end lists the unreadable files.
        """
        sources = list_sources(images, self.model.decode_shape[0])
        decoded = decode_sources(sources, self.model.metadata, resolve_frame_interval(sources, every))
        errors = []
        for batch in batched(decoded, self.model.batch_size, strict=False):
            errors += [result for _, result in batch if isinstance(result, str)]
            readable = [(origin, result) for origin, result in batch if not isinstance(result, str)]
            if readable:
                origins, pixels = zip(*readable, strict=True)
                yield from zip(origins, self.predict_pixels(np.stack(pixels)), strict=True)
        if errors:
            raise UnreadableFilesError(errors)

    def _create_prediction(
        self, decoded: np.ndarray, confidence: float, probabilities: np.ndarray, unfamiliarity: float | None
    ) -> Prediction:
        reason: UnsureReason | None = None
        if unfamiliarity is not None and unfamiliarity > UNFAMILIAR_ABOVE:
            reason = "unfamiliar"
        elif confidence < (self.model.unsure_below or 0):
            reason = "low_confidence"
        labels = [self.classes[index] for index in self.model.metadata.task.list_class_indices(decoded)]
        return Prediction(labels, confidence, probabilities, unfamiliarity, reason)


@dataclass(frozen=True)
class PredictionColumns:
    """The columns of a prediction, shared by the command and the Python API. See `Predictor.predict`."""

    metadata: ModelMetadata
    top: int
    unsure: bool
    has_time: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.top, int | np.integer) or self.top < 1:
            raise UserError(f"`top` must be an integer of at least 1, got top={self.top!r}.")
        if self.unsure and self.metadata.unsure_below is None:
            raise UserError(
                "this model has no threshold for `unsure` (--unsure). Use an ONNX file that this release exported: "
                "`dvc repro` writes one."
            )

    @property
    def ranks(self) -> range:
        """The ranks that `top` adds. The first is `label` itself, unless that is a set of classes."""
        first_rank = 1 if self.metadata.task.is_multilabel and self.top > 1 else 2
        return range(first_rank, min(self.top, len(self.metadata.classes)) + 1)

    @property
    def names(self) -> list[str]:
        names = ["path", "label", "confidence"]
        if self.metadata.task.is_multilabel:
            names += [PROBABILITY_PREFIX + name for name in self.metadata.classes]
        if self.unsure:
            names.append("guess")
        for rank in self.ranks:
            names += [f"label_{rank}", f"confidence_{rank}"]
        if self.unsure:
            names.append("reason")
        if self.has_time:
            names.append("time")
        return names

    def is_withheld(self, prediction: Prediction) -> bool:
        return self.unsure and prediction.unsure_reason is not None

    def format_row(self, origin: Origin, prediction: Prediction) -> list[str | float | None]:
        """The cells under `names` for one image."""
        is_multilabel = self.metadata.task.is_multilabel
        label: str | None = prediction.label
        if self.is_withheld(prediction):
            label = WITHHELD_LABELS if is_multilabel else None
        row: list[str | float | None] = [origin.path, label, prediction.confidence]
        if is_multilabel:
            row += prediction.probabilities.tolist()
        if self.unsure:
            row.append(prediction.label)
        for index in np.argsort(-prediction.probabilities, kind="stable")[self.ranks.start - 1 : self.top]:
            row += [self.metadata.classes[index], float(prediction.probabilities[index])]
        if self.unsure:
            row.append(prediction.unsure_reason)
        if self.has_time:
            row.append(origin.time)
        return row

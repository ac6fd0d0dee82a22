"""Test whether a batch of images is further from a model's training images than held-out images are."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from stillhouse.errors import UserError
from stillhouse.inference.inputs import ImageInput
from stillhouse.inference.model import UNFAMILIAR_ABOVE
from stillhouse.inference.predictor import FilePath, UnreadableFilesError
from stillhouse.model_loading import load

SIGNIFICANCE_LEVEL = 0.01


@dataclass(frozen=True)
class ScoredImage:
    index: int  # among the readable images
    path: str | None
    time: float | None  # in seconds, for a video frame
    unfamiliarity: float
    guess: str


@dataclass(frozen=True)
class DriftReport:
    """A batch compared with the reference sample of held-out images that the model file stores."""

    has_drifted: bool  # whether `p_value` is below SIGNIFICANCE_LEVEL
    p_value: float
    image_count: int
    unfamiliar_share: float
    median_unfamiliarity: float
    reference_image_count: int
    reference_unfamiliar_share: float
    reference_median_unfamiliarity: float
    most_unfamiliar: list[ScoredImage]
    unreadable: list[str]  # a message for each file that was skipped


def drift(
    model: FilePath, images: ImageInput | Iterable[ImageInput], top: int = 10, every: float | None = None
) -> DriftReport:
    """Compare `images` with the training data of the ONNX file `model`.

    Args:
        images: Anything that `Predictor.predict` takes.
        top: The length of `most_unfamiliar`.
        every: The interval between video frames, in seconds.
    """
    if not isinstance(top, int) or top < 0:
        raise UserError(f"`top` must be an integer of at least 0, got top={top!r}.")
    predictor = load(model)
    if not predictor.model.metadata.reference_unfamiliarity:
        raise UserError(
            f"{model} has no unfamiliarity score, which `drift` needs. Use an ONNX file that this release exported: "
            "`stillhouse run` writes one."
        )

    scored_images: list[ScoredImage] = []
    unreadable = []
    try:
        for index, (origin, prediction) in enumerate(predictor.stream_predictions(images, every)):
            assert prediction.unfamiliarity is not None
            scored_images.append(ScoredImage(index, *origin, prediction.unfamiliarity, prediction.label))
    except UnreadableFilesError as error:
        if not scored_images:
            raise
        unreadable = error.messages
    if not scored_images:
        raise UserError("`images` is empty.")

    scores = np.array([image.unfamiliarity for image in scored_images])
    reference = np.array(predictor.model.metadata.reference_unfamiliarity)
    p_value = compute_drift_p_value(scores, reference)
    return DriftReport(
        has_drifted=p_value < SIGNIFICANCE_LEVEL,
        p_value=p_value,
        image_count=len(scores),
        unfamiliar_share=float(np.mean(scores > UNFAMILIAR_ABOVE)),
        median_unfamiliarity=float(np.median(scores)),
        reference_image_count=len(reference),
        reference_unfamiliar_share=float(np.mean(reference > UNFAMILIAR_ABOVE)),
        reference_median_unfamiliarity=float(np.median(reference)),
        most_unfamiliar=heapq.nlargest(top, scored_images, key=lambda image: image.unfamiliarity),
        unreadable=unreadable,
    )


def compute_drift_p_value(scores: np.ndarray, reference: np.ndarray) -> float:
    """Two one-sided tests with a Bonferroni correction: one for a shift of all `scores`, one for a few outliers."""
    return min(1.0, 2 * min(compute_mann_whitney_p_value(scores, reference), compute_fisher_p_value(scores, reference)))


def compute_mann_whitney_p_value(scores: np.ndarray, reference: np.ndarray) -> float:
    """Test whether `scores` tend to exceed `reference`. The normal approximation is conservative in the far tail."""
    reference = np.sort(reference)
    u_statistic = (
        sum(np.searchsorted(reference, scores, side).sum() for side in ("left", "right")) / 2
    )  # ties count half
    pair_count = len(scores) * len(reference)
    deviation = math.sqrt(pair_count * (len(scores) + len(reference) + 1) / 12)
    return NormalDist().cdf((pair_count / 2 - u_statistic + 0.5) / deviation)


def compute_fisher_p_value(scores: np.ndarray, reference: np.ndarray) -> float:
    """Fisher's exact test of whether a larger share of `scores` than of `reference` is unfamiliar."""
    reference_count = np.count_nonzero(reference >= UNFAMILIAR_ABOVE)  # one of them may have defined the threshold
    unfamiliar_count = int(reference_count + np.count_nonzero(scores > UNFAMILIAR_ABOVE))
    total_count = len(scores) + len(reference)
    # The hypergeometric probability that at most `reference_count` of the unfamiliar images fall in `reference`.
    sample_count = sum(
        math.comb(unfamiliar_count, count) * math.comb(total_count - unfamiliar_count, len(reference) - count)
        for count in range(reference_count + 1)
    )
    return sample_count / math.comb(total_count, len(reference))

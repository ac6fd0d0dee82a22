"""Cross-validate one frozen network on labelled images: pooled whole or by patch, and with more pixels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import SmallObjectsConfig
from stillhouse.evaluation.model_selection import SubsetScore, evaluate_logits, is_significantly_better
from stillhouse.evaluation.multilabel_metrics import compute_roc_area
from stillhouse.files import format_csv
from stillhouse.models.classifier import Classifier
from stillhouse.models.providers.ensemble import Backbone
from stillhouse.small_objects.patch_head import PooledHead, extract_feature_maps, fit_patch_head
from stillhouse.tasks import Task
from stillhouse.teacher.cross_validation import (
    assign_series_folds,
    compute_kappa,
    compute_kernel,
    cross_validate_ridge,
    remove_unused_classes,
)
from stillhouse.training.device import DeviceContext

FOLD_COUNT = 2  # each fold trains a patch head
MIN_FOLD_SIZE = 8
MAX_BACKGROUND_ROC_AREA = 0.6


@dataclass(frozen=True)
class Trial:
    pooling: Literal["whole", "patches"]
    size: list[int]  # height and width
    score: float  # the task's primary metric
    kappa: float
    evaluation: SubsetScore
    logits: np.ndarray  # out of fold

    @property
    def cost(self) -> float:
        return self.evaluation.cost


class TrialRunner:
    """Runs trials on one sample of images, at any size. The first must be `run_whole_trial`, which sets the folds.

    Args:
        labels, duplicate_groups: Of the sample.
    """

    def __init__(
        self,
        runtime: DeviceContext,
        settings: SmallObjectsConfig,
        task: Task,
        labels: np.ndarray,
        duplicate_groups: np.ndarray,
        seed: int,
    ) -> None:
        self.runtime = runtime
        self.settings = settings
        self.task = task
        self.classes, self.labels = remove_unused_classes(labels)
        self.duplicate_groups = duplicate_groups
        self.seed = seed
        self.folds = np.zeros(0, int)
        self.heads: list[PooledHead] = []  # for each fold

    def run_whole_trial(self, images: Tensor, size: list[int]) -> Trial:
        """The whole network at `size`, with average pooling and a linear head, as an ordinary student has."""
        torch.manual_seed(self.seed)
        model_config = self.settings.model.model_copy(update={"patch_layer": None, "size": size})
        backbone = Backbone(model_config, images.shape[1:]).eval().to(self.runtime.device)
        batch_size = self.runtime.get_inference_batch_size(backbone.preprocess.shape)
        features = self.runtime.run_inference(backbone, images, batch_size, use_autocast=True, title="whole images")[0]
        kernel = compute_kernel(features.cpu())
        if not len(self.folds):
            self.folds = assign_series_folds(kernel, self.labels, self.duplicate_groups) % FOLD_COUNT
            if np.bincount(self.folds, minlength=FOLD_COUNT).min() < max(MIN_FOLD_SIZE, 2 * self.runtime.world_size):
                self.folds = np.arange(len(self.labels)) % FOLD_COUNT  # nearly all are one series
        result = cross_validate_ridge(kernel, self.labels, self.folds, balance=self.settings.balance, task=self.task)
        return self.create_trial("whole", size, result.logits)

    def run_patch_trial(self, images: Tensor, size: list[int]) -> Trial:
        """The network's frozen trunk at `size`, with a patch head."""
        model = self.build_network(images, size)
        feature_maps = extract_feature_maps(self.runtime, model, images)
        self.heads = [
            fit_patch_head(self.runtime, model, feature_maps[rows], self.labels[rows], self.settings.balance, self.seed)
            for rows in (self.folds != fold for fold in range(FOLD_COUNT))
        ]
        return self.create_trial("patches", size, self.predict_out_of_fold(feature_maps))

    def run_rotated_trial(self, images: Tensor, size: list[int]) -> Trial:
        """The heads of the last patch trial, on its images rotated by 90 degrees."""
        feature_maps = extract_feature_maps(self.runtime, self.build_network(images, size), images, quarter_turns=1)
        return self.create_trial("patches", size, self.predict_out_of_fold(feature_maps))

    def find_background_class(self, trial: Trial) -> int | None:
        """The class of a single-label data set whose own patches do not reveal it in `trial`, if there is one.

        Of two classes, one always is: the other's evidence is enough.
        """
        if self.task.is_multilabel:
            return None
        logits = trial.logits.copy()
        for fold in range(FOLD_COUNT):  # each fold's head has its own offsets
            logits[self.folds == fold] -= logits[self.folds == fold].mean(0)
        areas = [compute_roc_area(scores, self.labels == index) for index, scores in enumerate(logits.T)]
        return int(self.classes[np.argmin(areas)]) if len(areas) == 2 or min(areas) < MAX_BACKGROUND_ROC_AREA else None

    def predict_out_of_fold(self, feature_maps: np.ndarray) -> np.ndarray:
        logits = np.zeros((len(self.labels), len(self.classes)), np.float32)
        for fold, head in enumerate(self.heads):
            rows = self.folds == fold
            logits[rows] = (
                self.runtime.run_inference(head, torch.tensor(feature_maps[rows]), batch_size=32)[0].cpu().numpy()
            )
        return logits

    def build_network(self, images: Tensor, size: list[int]) -> Classifier:
        model_config = self.settings.model.model_copy(update={"size": size})
        return Classifier(model_config, images.shape[1:], list(map(str, self.classes)), self.seed, task=self.task)

    def create_trial(self, pooling: Literal["whole", "patches"], size: list[int], logits: np.ndarray) -> Trial:
        is_balanced = self.settings.balance and not self.task.is_multilabel
        return Trial(
            pooling,
            size,
            self.task.compute_score(logits, self.labels),
            compute_kappa(logits, self.labels, self.task),
            evaluate_logits([logits], self.labels, is_balanced, self.task),
            logits,
        )


def format_trials(trials: list[Trial], larger_trials: list[Trial]) -> str:
    """trials.csv. `gain` is over the best of `trials`, for those of `larger_trials` that are significantly better."""
    best = min(trials, key=lambda trial: trial.cost, default=None)
    rows = []
    for trial in trials + larger_trials:
        assert best
        row = {"pooling": trial.pooling, "height": trial.size[0], "width": trial.size[1], "score": f"{trial.score:.3f}"}
        if trial.score > best.score and is_significantly_better(trial.evaluation, best.evaluation):
            row["gain"] = f"{trial.score - best.score:.3f}"
        rows.append(row)
    return format_csv(["pooling", "height", "width", "score", "gain"], rows)

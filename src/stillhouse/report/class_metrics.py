"""Each class's figures on the test images."""

import numpy as np
import pandas as pd

from stillhouse.evaluation import metrics, multilabel_metrics


def compute_recalls(predictions: np.ndarray, targets: np.ndarray, class_count: int) -> np.ndarray:
    """Each class's recall, for either form of labels, or NaN for a class that is absent from `targets`."""
    if targets.ndim == 2:
        return multilabel_metrics.compute_recalls(predictions, targets)
    return metrics.compute_recalls(predictions, targets, class_count)


def compute_class_metrics(predictions: np.ndarray, targets: np.ndarray, class_count: int) -> pd.DataFrame:
    """A row for each class: its `support`, which is its count of images, and its `precision` and `recall`."""
    return pd.DataFrame(
        {
            "support": metrics.count_class_images(targets, class_count),
            "precision": compute_recalls(targets, predictions, class_count),
            "recall": compute_recalls(predictions, targets, class_count),
        }
    )

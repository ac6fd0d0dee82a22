"""The outputs of a stage that produces a model: model.safetensors, logits, history.csv and metrics.json."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from stillhouse.evaluation.logits import compute_subset_metrics, find_scored_rows, save_logits
from stillhouse.files import format_csv, write_atomic, write_json
from stillhouse.models.serialization import save_model
from stillhouse.training.trainer import Trainer, TrainingResult

logger = logging.getLogger(__name__)


def save_results(
    trainer: Trainer,
    runs: Sequence[TrainingResult],
    directory: Path,
    notes: dict[str, Any],
    seen_before: Sequence[str] = (),
) -> dict[str, float]:
    """Write the outputs, on the main process only, and return the metrics on every process.

    Args:
        trainer: The trainer that produced `runs`.
        runs: One result for each seed. The model, the history and the plain metrics are the first seed's; metrics
            that end in `_mean` are averaged over all seeds.
        directory: The stage's output directory.
        notes: Metadata for the header of model.safetensors.
        seen_before: Subsets that the model may have been trained on. They get no label-based metrics, which would
            only measure memorisation.
    """
    metrics = compute_stage_metrics(trainer, runs, seen_before)
    if trainer.runtime.is_main:
        first_run = runs[0]
        save_model(first_run.model, directory / "model.safetensors", notes)
        save_logits(directory, [run.logits for run in runs])
        column_names = list(first_run.history[0]) if first_run.history else ["step", "loss"]
        write_atomic(directory / "history.csv", format_csv(column_names, first_run.history))
        write_json(directory / "metrics.json", metrics)
        if metrics.get("at_chance"):
            causes = "its learning_rate and steps" if first_run.history else "its weights, and the order of its classes"
            logger.warning(f"{trainer.title} is no better than chance. Check {causes}.")
    return metrics


def compute_stage_metrics(
    trainer: Trainer, runs: Sequence[TrainingResult], seen_before: Sequence[str]
) -> dict[str, float]:
    labels = {}
    for subset in ("val", "test"):
        subset_labels = trainer.data.get_labels(subset)
        if subset_labels is not None:
            labels[subset] = subset_labels
    unseen_labels = {subset: labels[subset] for subset in labels if subset not in seen_before}

    first_run = runs[0]
    run_metrics = [
        compute_subset_metrics(run.logits, unseen_labels, trainer.teacher_logits, run.model.task) | run.metrics
        for run in runs
    ]
    metrics = run_metrics[0] | {"parameters": first_run.model.parameter_count, "images_seen": first_run.images_seen}
    if len(runs) > 1:
        for name in run_metrics[0]:
            metrics[f"{name}_mean"] = fmean(values[name] for values in run_metrics)
    if labels:
        metrics["at_chance"] = 0
    for subset, subset_labels in labels.items():
        rows = find_scored_rows(first_run.logits[subset])
        if first_run.model.task.is_at_chance(first_run.logits[subset][rows], subset_labels[rows]):
            metrics["at_chance"] = 1
    return {name: round(value, 8) for name, value in metrics.items()}

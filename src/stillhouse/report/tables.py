"""Format the findings as tables of strings, for both the terminal and the HTML page."""

import numpy as np
import pandas as pd

from stillhouse.csv_escaping import escape_text
from stillhouse.export.registry import list_artifacts
from stillhouse.report import caveats
from stillhouse.report.findings import Findings

type ColumnFormats = dict[str, tuple[str, str]]  # each column's title and format string

# A table shows the columns that it has, in this order.
METRIC_COLUMNS: ColumnFormats = {
    "gigaflops": ("GFLOPs", "{:.1f}"),
    "parameters": ("parameters", "{:,}"),
    "images_seen": ("images seen", "{:,}"),
    "val_mean_average_precision": ("val mAP", "{:.2%}"),
    "val_accuracy": ("val", "{:.2%}"),
    "test_mean_average_precision": ("test mAP", "{:.2%}"),
    "macro_f1": ("macro F1", "{:.2%}"),
    "test_accuracy": ("test", "{:.2%}"),
    "balanced_accuracy": ("balanced", "{:.2%}"),
    "teacher_agreement": ("agreement", "{:.2%}"),
    "kl_to_teacher": ("KL", "{:.3f}"),
    "log_loss": ("log loss", "{:.3f}"),
    "calibration_error": ("ECE", "{:.3f}"),
    "mean_average_precision": ("mAP", "{:.1%}"),
    "accuracy": ("accuracy", "{:.1%}"),
}
CLASS_COLUMNS: ColumnFormats = {
    "support": ("images", "{:,}"),
    "average_precision": ("AP", "{:.1%}"),
    "precision": ("precision", "{:.1%}"),
    "recall": ("recall", "{:.1%}"),
    "threshold": ("threshold", "{:.2f}"),
}
SPEED_COLUMNS: ColumnFormats = {
    "bytes": ("bytes", "{:,.0f}"),
    "latency_ms": ("ms for one image", "{:.3f}"),
    "images_per_second": ("images per second", "{:,.0f}"),
}
MISSING_VALUE = "–"


def format_terminal_tables(findings: Findings) -> str:
    """All non-empty tables as plain text, followed by the notes and warnings."""
    tables = [format_models_table(findings), format_verdicts_table(findings), format_speed_table(findings)]
    paragraphs = [table.to_string(index=False) for table in tables if len(table)]
    warnings = [f"warning: {text}" for text in caveats.iter_warnings(findings)]
    choices = [findings.export["why"], findings.export["int8_why"]]
    paragraphs.append("\n".join([*choices, *caveats.iter_notes(findings), *warnings]))
    return "\n\n".join(paragraphs)


def format_models_table(findings: Findings) -> pd.DataFrame:
    """One row for each model, with the confidence interval after the primary metric."""
    models, metric = findings.models, findings.metric
    columns = METRIC_COLUMNS
    if findings.task.is_multilabel:
        models = models.drop(columns="val_accuracy", errors="ignore")
        columns = columns | {"test_accuracy": ("exact match", "{:.2%}")}
    table = format_table(models.rename(findings.format_title), columns)
    bounds = zip(models[f"{metric}_low"], models[f"{metric}_high"], strict=True)
    intervals = [MISSING_VALUE if pd.isna(low) else f"{100 * low:.2f} to {100 * high:.2f}" for low, high in bounds]
    metric_title, _ = METRIC_COLUMNS[metric]
    table.insert(list(table).index(metric_title) + 1, "95% interval", intervals)
    return table


def format_verdicts_table(findings: Findings) -> pd.DataFrame:
    """One row for each paired comparison, in percentage points."""
    return pd.DataFrame(
        {
            "comparison": f"{row['model']} against {row['against']}",
            "points": f"{100 * row['mean']:+.2f}",
            "95% interval": f"{100 * row['low']:+.2f} to {100 * row['high']:+.2f}",
            "verdict": row["verdict"],
            "they differ in": caveats.format_differences(findings, row["model"], row["against"]),
        }
        for row in findings.differences.to_dict("records")
    )


def format_speed_table(findings: Findings) -> pd.DataFrame:
    """One row for each file. Its metrics are those of the exported seed, unlike the means in the other tables."""
    table = findings.speed.copy()
    columns = dict(SPEED_COLUMNS)
    metrics = ["test_accuracy", "balanced_accuracy"] if findings.metric == "balanced_accuracy" else [findings.metric]
    for metric in metrics:
        scores = {
            artifact.speed_name: findings.export[artifact.metric_prefix + metric] for artifact in list_artifacts()
        }
        scores["teacher"] = findings.models.loc["teacher", metric]
        table[metric] = pd.Series(scores)
        title, value_format = METRIC_COLUMNS[metric]
        columns[metric] = (f"{title}, first seed" if findings.settings.repeats > 1 else title, value_format)
    return format_table(table.rename(findings.format_title), columns)


def format_candidates_table(findings: Findings) -> pd.DataFrame:
    """One row for each teacher that competed. A trained one has no figures, since it is not cross-validated."""
    candidates = findings.teacher_candidates.rename(columns={"score": findings.task.primary_metric})
    return format_table(candidates.set_index("teacher"), METRIC_COLUMNS)


def format_class_table(findings: Findings, class_indices: np.ndarray) -> pd.DataFrame:
    """With several labels: the shipped file's figures for `class_indices`, and the other models' average precision."""
    others = findings.average_precision.drop(columns=findings.export["source"])
    if not findings.has_test_labels:
        others = others.drop(columns="teacher")  # its answers are the targets
    columns = CLASS_COLUMNS | {f"AP {name}": (f"AP of {findings.format_title(name)}", "{:.1%}") for name in others}
    table = findings.class_metrics.join(others.add_prefix("AP ")).set_axis(findings.classes)
    return format_table(table.iloc[class_indices], columns, index_title="class")


def format_class_csv(table: pd.DataFrame, classes: list[str]) -> str:
    """The content of a CSV file for `table`, which has one row for each of `classes`."""
    table = table.round(6)
    table.insert(0, "class", [escape_text(name) for name in classes], allow_duplicates=True)
    return table.to_csv(index=False)


def format_table(table: pd.DataFrame, columns: ColumnFormats, index_title: str = "model") -> pd.DataFrame:
    formatted = pd.DataFrame({index_title: table.index}, table.index)
    for name, (title, value_format) in columns.items():
        if name in table:
            formatted[title] = [MISSING_VALUE if pd.isna(cell) else value_format.format(cell) for cell in table[name]]
    return formatted

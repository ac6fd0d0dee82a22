"""Format the results of `evaluate` for a terminal. Long lists are truncated, since the JSON has them whole."""

from collections.abc import Sequence

from stillhouse.errors import format_error_list
from stillhouse.monitoring.evaluation import MAX_LISTED_ITEMS
from stillhouse.monitoring.evaluation_results import Evaluation
from stillhouse.monitoring.multilabel_results import ClassScores, MultilabelEvaluation

MAX_LISTED_CLASSES = 20

type AnyEvaluation = Evaluation | MultilabelEvaluation


def format_evaluations(evaluations: Sequence[AnyEvaluation]) -> str:
    """The details come first, and the accuracies and verdicts last."""
    first, *others = evaluations
    sections = [format_images(first)]
    if single_label := [evaluation for evaluation in evaluations if isinstance(evaluation, Evaluation)]:
        sections.append(format_recalls(single_label))
        sections += [format_confusions(evaluation) for evaluation in single_label if evaluation.confusions]
    sections += [format_class_scores(item) for item in evaluations if isinstance(item, MultilabelEvaluation)]
    sections += [format_changes(evaluation) for evaluation in others if evaluation.changed]
    sections.append("\n".join(map(format_accuracy, evaluations)))
    if others:
        sections.append("\n".join(format_verdict(evaluation, first) for evaluation in others))
    return "\n\n".join(sections)


def format_images(evaluation: AnyEvaluation) -> str:
    subset = f" of the {evaluation.subset} subset" if evaluation.subset else ""
    rows = evaluation.recall if isinstance(evaluation, Evaluation) else evaluation.classes
    class_count = sum(row.image_count > 0 for row in rows)
    heading = f"{evaluation.image_count:,} images{subset}, in {class_count:,} class{'' if class_count == 1 else 'es'}."
    if evaluation.left_out:
        heading += f" {len(evaluation.left_out):,} more are left out:"
    return format_error_list(heading, [f"{path}: {reason}" for path, reason in evaluation.left_out.items()], 3)


def format_recalls(evaluations: list[Evaluation]) -> str:
    """A table with a column for each model, sorted by the last model's recall."""
    rows = sorted(zip(*(evaluation.recall for evaluation in evaluations), strict=True), key=lambda row: row[-1].recall)
    width = max(len(row[0].label) for row in rows[:MAX_LISTED_CLASSES])
    lines = []
    for row in rows:
        cells = "".join(f"{cell.recall:8.1%}" for cell in row)
        lines.append(f"{row[0].label:{width}}{cells}  of {row[0].image_count:,} images")
    columns = f", of {' and '.join(evaluation.model for evaluation in evaluations)}" if len(evaluations) > 1 else ""
    return format_error_list(f"Recall by class{columns}:", lines, MAX_LISTED_CLASSES)


def format_class_scores(evaluation: MultilabelEvaluation) -> str:
    """A table that starts with the lowest average precision."""
    rows = sorted(evaluation.classes, key=lambda row: (row.average_precision is None, row.average_precision))
    width = max(len(row.label) for row in rows[:MAX_LISTED_CLASSES])

    def format_row(row: ClassScores) -> str:
        cells = "".join(
            f"{format_percentage(value):>8}" for value in (row.average_precision, row.precision, row.recall)
        )
        return f"{row.label:{width}}{cells}  in {row.image_count:,} images, predicted for {row.predicted_count:,}"

    heading = f"Average precision, precision and recall of {evaluation.model}:"
    return format_error_list(heading, list(map(format_row, rows)), MAX_LISTED_CLASSES)


def format_percentage(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def format_confusions(evaluation: Evaluation) -> str:
    lines = [f"{item.label} predicted as {item.prediction}: {item.image_count:,}" for item in evaluation.confusions]
    return format_error_list(f"Confusions of {evaluation.model}:", lines, 5)


def format_changes(evaluation: AnyEvaluation) -> str:
    """The images that the first model had right are listed first."""
    changed = sorted(evaluation.changed, key=lambda item: item.before != item.label)
    regression_count = sum(item.before == item.label for item in changed)
    correction_count = sum(item.after == item.label for item in changed)
    heading = (
        f"{evaluation.model} changes {len(changed):,} predictions, {regression_count:,} from right to wrong and "
        f"{correction_count:,} from wrong to right:"
    )
    lines = [f"{item.path} (labelled {item.label}): {item.before} -> {item.after}" for item in changed]
    return format_error_list(heading, lines, MAX_LISTED_ITEMS)


def format_accuracy(evaluation: AnyEvaluation) -> str:
    accuracy = (
        f"accuracy {evaluation.accuracy:.1%} (95% interval {evaluation.low:.1%} to {evaluation.high:.1%}; "
        f"{evaluation.correct_count:,} of {evaluation.image_count:,} right)"
    )
    if isinstance(evaluation, Evaluation):
        return (
            f"{evaluation.model}: {accuracy}, balanced accuracy {evaluation.balanced_accuracy:.1%} "
            f"({evaluation.balanced_low:.1%} to {evaluation.balanced_high:.1%})."
        )
    if evaluation.mean_average_precision is None:
        return f"{evaluation.model}: exact-match {accuracy}."
    return (
        f"{evaluation.model}: mean average precision {evaluation.mean_average_precision:.1%} (95% interval "
        f"{evaluation.mean_average_precision_low:.1%} to {evaluation.mean_average_precision_high:.1%}), "
        f"macro F1 {evaluation.macro_f1:.1%}, exact-match {accuracy}."
    )


def format_verdict(evaluation: AnyEvaluation, reference: AnyEvaluation) -> str:
    comparison = evaluation.comparison
    assert comparison
    preposition = "than" if comparison.verdict in ("better", "worse") else "from"
    return (
        f"{evaluation.model} is {comparison.verdict} {preposition} {reference.model} "
        f"({comparison.format_difference()})."
    )

"""The sentences that open the report: any size advice, recommendation, accuracy, verdict and next step."""

import numpy as np
import pandas as pd

from stillhouse.config import ImagesConfig
from stillhouse.data.label_sets import count_class_names
from stillhouse.evaluation.confidence_intervals import estimate_accuracy
from stillhouse.report.estimates import PRECISION_METRIC
from stillhouse.report.findings import Findings
from stillhouse.report.per_image_tables import ImageLists
from stillhouse.report.size_advice import format_size_advice

MAX_SUSPECT_FRACTION = 0.08  # clean labels have some suspects too, since the out-of-fold model also makes errors
MIN_RELATIVE_CLASS_FREQUENCY = 0.1  # of a class's predictions, relative to the mean over classes
MIN_TEACHER_AGREEMENT = 0.8
SUGGESTED_LABEL_COUNT = 200
METRIC_TITLES = {
    "test_accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    PRECISION_METRIC: "mean average precision",
}
VERDICT_SENTENCES = {
    "better": "Distillation beat the labels alone",
    "worse": "Distillation did worse than the labels alone",
    "not distinguishable": "This test cannot tell distillation from the labels alone",
}


def format_summary(findings: Findings, image_lists: ImageLists) -> list[str]:
    """The sentences as plain text, in which backticks mark code."""
    size_advice = format_size_advice(findings)
    return [
        *([size_advice] if size_advice else []),
        format_recommendation(findings),
        format_accuracy(findings),
        format_verdict(findings),
        f"To improve it, {format_next_step(findings, image_lists)}",
    ]


def format_recommendation(findings: Findings) -> str:
    file_name = f"`{findings.shipped_file}`"
    subject = "It"
    if findings.is_at_baseline:
        reason = "does no better than one fixed answer"
        if findings.is_shipped_constant:
            reason = "gives one answer for every test image"
        elif findings.metric == PRECISION_METRIC:
            reason = "does no better than random scores"
        decision = f"Do not deploy {file_name}: it {reason}."
    elif not findings.export["file"]:
        decision = f"No file meets your limits; the best is {file_name}."
    elif control := find_better_control(findings):
        decision = (
            f"Do not deploy {file_name} yet: on the test images it is significantly worse than {control}, which learnt "
            "from the labels alone. Test data never chooses the file, so to ship that one instead, set "
            f"`student: {control}` under `export` in params.yaml, and run again."
        )
        subject = "The present file"
    else:
        decision = f"Deploy {file_name}."
    speed = findings.shipped_speed
    return (
        f"{decision} {subject} is {findings.export['source']}, takes {speed['bytes'] / 1e6:.3g} MB, "
        f"and needs {speed['latency_ms']:.2g} ms for one image on one CPU thread."
    )


def find_better_control(findings: Findings) -> str | None:
    """The supervised student that beats the shipped one by the most, if one does significantly and could ship."""
    if not findings.has_test_labels:
        return None
    settings, source = findings.settings, findings.export["source"]
    gains = {}
    for row in findings.differences.to_dict("records"):
        winner, loser = (row["model"], row["against"]) if row["mean"] > 0 else (row["against"], row["model"])
        if loser != source or row["verdict"] == "not distinguishable" or settings.students[winner].uses_teacher:
            continue
        is_same_model = settings.get_model_config(winner) == settings.get_model_config(source)
        if is_same_model or not findings.export["limits"]:  # another model may exceed the limits
            gains[winner] = abs(row["mean"])
    return max(gains, key=lambda name: gains[name], default=None)


def format_accuracy(findings: Findings) -> str:
    estimate = findings.shipped_estimate
    image_count = len(findings.targets)
    counts = f"{np.count_nonzero(findings.is_shipped_correct):,} of {image_count:,}"
    interval = f"95% interval {estimate.low:.1%} to {estimate.high:.1%}"
    is_multilabel = findings.task.is_multilabel
    answer, scope = ("set of classes", " about every class") if is_multilabel else ("class", "")
    baseline = f"always answering the commonest {answer} gives {findings.baseline:.1%}"
    if not findings.has_test_labels:
        return (
            f"Its accuracy is unknown until there are test labels (`prepare.test`). It agrees with the teacher{scope} "
            f"on {estimate.mean:.1%} ({interval}; {counts} images that it never saw), where {baseline}."
        )

    text = f"Its {METRIC_TITLES[findings.metric]} is {estimate.mean:.1%} "
    details = format_selective_accuracy(findings)
    if is_multilabel:
        text += f"({interval}), where random scores give {findings.baseline:.1%}"
        details = f" It gets every class right for {counts} test images.{details}"
    else:
        text += f"({interval}; {counts} test images right), where {baseline}"
    if "teacher" in findings.predictions:
        teacher_score = findings.models.loc["teacher", findings.metric]
        if findings.is_teacher_sampled:
            shipped_score = findings.compute_shipped_score_on_teacher_rows()
            metric_title = " mean average precision" if is_multilabel else ""
            details += (
                f" On a sample of {len(findings.teacher_rows):,} test images it has {shipped_score:.1%}{metric_title}, "
                f"and the teacher {teacher_score:.1%}."
            )
        else:
            text += f", and the teacher {teacher_score:.1%}"
    return f"{text}.{details}"


def format_selective_accuracy(findings: Findings) -> str:
    """Accuracy above the confidence threshold, with a leading space. Empty if it accepts all images or none."""
    image_count = len(findings.targets)
    accepted_count = round(findings.get_shipped_metric("answered_share") * image_count)
    if not 0 < accepted_count < image_count:
        return ""
    correct_count = round((1 - findings.get_shipped_metric("answered_error_rate")) * accepted_count)
    is_correct = np.arange(accepted_count) < correct_count
    estimate = estimate_accuracy(is_correct[None])
    return (
        f" With `--unsure` it answers for {accepted_count:,} of them, and {correct_count:,} of those answers "
        f"are right ({estimate.mean:.1%}; {estimate.low:.1%} to {estimate.high:.1%})."
    )


def format_verdict(findings: Findings) -> str:
    """Compare the highest-ranked distilled student with a supervised one, of the same model if there is one."""
    settings = findings.settings
    students = settings.students
    comparisons = [
        row
        for row in findings.differences.to_dict("records")
        if students[row["model"]].uses_teacher and not students[row["against"]].uses_teacher
    ]
    compared_names = {row["model"] for row in comparisons}
    name = next((name for name in findings.export["ranking"] if name in compared_names), None)
    if not name or not findings.has_test_labels:
        return "Nothing here compares distillation with the labels alone."

    comparisons = [row for row in comparisons if row["model"] == name]
    model_config = settings.get_model_config(name)
    same_model = [row for row in comparisons if settings.get_model_config(row["against"]) == model_config]
    row = (same_model or comparisons)[0]
    mean, low, high = (f"{100 * row[key]:+.1f}" for key in ("mean", "low", "high"))
    caveat = "" if same_model else f" But {row['against']} is another model, which may be the cause."
    return f"{VERDICT_SENTENCES[row['verdict']]}: {mean} points for {name} (95% interval {low} to {high}).{caveat}"


def format_next_step(findings: Findings, image_lists: ImageLists) -> str:
    """A heuristic: fix failures first, and then improve whichever of teacher and student causes more error."""
    settings = findings.settings
    if findings.stage_metrics["teacher"].get("at_chance"):
        return "mend the teacher, which is no better than chance: check its classes and their order."
    if findings.stage_metrics[findings.export["source"]].get("at_chance") or findings.is_at_baseline:
        return "mend the student, which is no better than chance: check its `learning_rate` and `steps`."
    if not findings.export["file"]:
        return "raise the limits under `export`, or add a smaller student."
    if not isinstance(settings.prepare, ImagesConfig):
        return "search the student's settings with `stillhouse tune`."
    return format_data_advice(findings, image_lists)


def format_data_advice(findings: Findings, image_lists: ImageLists) -> str:
    error_count = len(image_lists.label_errors)
    if error_count > max(MAX_SUSPECT_FRACTION * len(image_lists.suspect_labels), 2):
        return f"check the {error_count:,} labels that look wrong: `stillhouse label --suspects`."
    if not len(image_lists.label_next):
        return "add unlabelled photos (`prepare.unlabeled`), which the teacher can then teach from."

    guess_counts = count_class_names(image_lists.label_next["guess"], findings.task.is_multilabel)
    class_counts = pd.Series({name: guess_counts[name] for name in findings.classes})
    has_rare_class = class_counts.min() < MIN_RELATIVE_CLASS_FREQUENCY * class_counts.mean()
    if findings.settings.teacher.train == "zero_shot" and has_rare_class:
        return (
            f"describe “{class_counts.idxmin()}” better under `teacher.descriptions`, or label a few of its photos: "
            f"the teacher finds only {class_counts.min():,} among {len(image_lists.label_next):,}."
        )
    if is_student_the_bottleneck(findings):
        return "close the gap to the teacher: add unlabelled photos, or raise `student.size` or the `steps`."
    label_count = min(SUGGESTED_LABEL_COUNT, len(image_lists.label_next))
    command = f"stillhouse label --count {label_count}"
    return f"label the {label_count} photos that would teach the most: `{command}`, and then `stillhouse run`."


def is_student_the_bottleneck(findings: Findings) -> bool:
    """Whether the gap between student and teacher exceeds the teacher's own error rate."""
    if not findings.has_test_labels or "teacher" not in findings.predictions:
        return findings.get_shipped_metric("teacher_agreement") < MIN_TEACHER_AGREEMENT
    teacher_score = findings.models.loc["teacher", findings.metric]
    return teacher_score - findings.compute_shipped_score_on_teacher_rows() > 1 - teacher_score

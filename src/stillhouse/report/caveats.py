"""Notes and warnings that qualify the report's metrics, and the confounders of each comparison."""

from collections.abc import Iterator

import pandas as pd

from stillhouse.config import CONTROL_STUDENT_NAME, StudentConfig
from stillhouse.config.student import TERM_KEYS
from stillhouse.evaluation.model_selection import MIN_INT8_AGREEMENT
from stillhouse.export.onnx_exporter import INT8_ARTIFACT
from stillhouse.report.findings import Findings

MIN_CLASS_SUPPORT = 10  # test images; with fewer, one image moves a class's figures by over ten points
MAX_NAMED_CLASSES = 5
MAX_BUDGET_RATIO = 1.02  # of `images_seen`, up to which two training budgets count as equal


def iter_notes(findings: Findings) -> Iterator[str]:
    """How the metrics and their confidence intervals were computed, and what they do not cover."""
    settings = findings.settings
    image_count = len(findings.targets)
    if settings.repeats > 1:
        yield (
            f"Students' figures are means over {settings.repeats} paired seeds. The 95% intervals cover both the seeds "
            f"and the choice of {image_count:,} test images. The teacher is fixed."
        )
    else:
        yield (
            f"One seed: the 95% intervals cover the choice of {image_count:,} test images, and not seed variance. "
            "Raise repeats to cover it."
        )
    if findings.shipped_artifact == INT8_ARTIFACT:
        yield f"The test figures of {findings.export['source']} are its int8 file's. The other students are in float."
    if findings.metric == "balanced_accuracy":
        yield "The classes are uneven, so intervals and verdicts go by balanced accuracy: the classes' mean recall."
    if findings.task.is_multilabel:
        yield from iter_multilabel_notes(findings)
    if not findings.has_test_labels:
        yield "There are no test labels, so accuracy is unknown: figures are agreement with the teacher."
    if "teacher" not in findings.predictions:
        yield (
            "The teacher has no test figure: the test photos were split off the labelled ones, which it may have been "
            "trained on. Its students' figures may be flattered too. Name unseen photos as prepare.test."
        )
    if findings.is_teacher_sampled:
        yield (
            f"The teacher's figures and agreement with it are from {len(findings.teacher_rows):,} of the test images. "
            "Set teacher.max_test_images to null for all."
        )
    if findings.restricts_crops:
        yield "Crops lose what the teacher's answers depend on, so the students trained on nearly whole images."
    if patch_students := [name for name, student in settings.students.items() if student.patch_steps]:
        yield (
            "The labels depend on small regions, so the teacher is a patch network that learnt from the labels alone. "
            f"These students continue it, in place of their own model: {', '.join(patch_students)}."
        )
    if findings.teacher_kind == "frozen":
        yield "Unlike the students, the teacher learnt from the validation labels too. Its val is cross-validated."
    if CONTROL_STUDENT_NAME not in settings.students:
        yield "There is no supervised control, so nothing here says whether the labels alone would do as well."
    yield from iter_inconclusive_notes(findings)


def iter_multilabel_notes(findings: Findings) -> Iterator[str]:
    if findings.has_test_labels:
        yield "Intervals and verdicts go by mean average precision (mAP), which no threshold affects."
    yield "The shipped file has its own thresholds. The other models are uncalibrated, and their thresholds are 0.5."
    if not findings.has_test_labels:
        return
    support = findings.class_metrics["support"].set_axis(findings.classes).sort_values(kind="stable")
    if absent := support[support == 0].index.tolist():
        yield f"No test image has {format_class_list(absent)}, so the mean average precision leaves that out."
    if rare := [f"{name} ({count})" for name, count in support.items() if 0 < count < MIN_CLASS_SUPPORT]:
        yield (
            f"Fewer than {MIN_CLASS_SUPPORT} test images have {format_class_list(rare)}. The average precision of such "
            "a class is uncertain and tends to be too high; the intervals allow for both."
        )


def format_class_list(names: list[str]) -> str:
    omitted_count = len(names) - MAX_NAMED_CLASSES
    return ", ".join(names[:MAX_NAMED_CLASSES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def iter_inconclusive_notes(findings: Findings) -> Iterator[str]:
    for row in findings.differences.query("verdict == 'not distinguishable'").to_dict("records"):
        pair = f"{row['model']} from {row['against']}"
        required_count = row["images_needed"]
        if pd.isna(required_count):
            yield f"Seeds differ too much to tell {pair}, on any number of test images. Raise repeats."
        elif required_count > len(findings.targets):
            rounded_count = float(f"{required_count:.2g}")
            yield f"The test set is too small to tell {pair}: about {rounded_count:,.0f} images would do."


def iter_warnings(findings: Findings) -> Iterator[str]:
    """Results that need action: chance-level models, unequal budgets, unmet limits and a lossy int8 file."""
    stage_metrics, export = findings.stage_metrics, findings.export
    for name, metrics in stage_metrics.items():
        if metrics.get("at_chance"):
            yield f"{name} is no better than chance."
    for name, reference in findings.differences[["model", "against"]].to_numpy():
        if has_smaller_budget(findings, name, reference) or has_smaller_budget(findings, reference, name):
            counts = f"{stage_metrics[name]['images_seen']:,} and {stage_metrics[reference]['images_seen']:,}"
            yield f"The budgets are not equal, so this verdict is not fair: {name} and {reference} saw {counts} images."
    if not export["file"]:
        limits = ", ".join(f"{name} {value:g}" for name, value in export["limits"].items())
        yield f"No file meets the limits ({limits}). Raise them, or add a smaller student."
    agreement = export["int8_pytorch_agreement"]
    if agreement < MIN_INT8_AGREEMENT:
        ships_int8 = findings.shipped_artifact == INT8_ARTIFACT
        remedy = "Raise max_mb, or add a smaller student" if ships_int8 else "Ship student.onnx"
        unit = "the labels on test images" if findings.task.is_multilabel else "test images"
        yield f"The int8 copy gives the student's answer for only {agreement:.1%} of {unit}. {remedy}."


def has_smaller_budget(findings: Findings, name: str, reference: str) -> bool:
    """Whether `name` trained on fewer images and for fewer epochs: a control with few labels converges sooner."""
    images_seen = {student: findings.stage_metrics[student]["images_seen"] for student in (name, reference)}

    def count_epochs(student: str) -> float:
        image_count = sum(findings.subset_sizes[subset] for subset in findings.settings.students[student].subsets)
        return images_seen[student] / image_count

    has_fewer_images = images_seen[name] * MAX_BUDGET_RATIO < images_seen[reference]
    return has_fewer_images and count_epochs(name) < count_epochs(reference)


def format_differences(findings: Findings, first_name: str, second_name: str) -> str:
    """List every setting in which two students differ, except the settings of a loss term that either lacks."""
    settings = findings.settings
    first, second = settings.students[first_name], settings.students[second_name]
    budgets = [findings.stage_metrics[name]["images_seen"] for name in (first_name, second_name)]
    is_different = {
        "model": settings.get_model_config(first_name) != settings.get_model_config(second_name),
        "start": settings.get_start_student(first) != settings.get_start_student(second),
        "subsets": set(first.subsets) != set(second.subsets),
        "loss": first.weights != second.weights,
        "images seen": min(budgets) * MAX_BUDGET_RATIO < max(budgets),
    }
    # These are compared above, as "loss" and "images seen".
    skipped_keys = {*is_different, "alpha", "steps", "steps_for", "patch_steps"}
    for term, keys in TERM_KEYS.items():
        if term not in first.weights or term not in second.weights:
            skipped_keys.update(keys)
    for key in StudentConfig.model_fields:
        if key not in skipped_keys:
            is_different[key] = getattr(first, key) != getattr(second, key)
    return ", ".join(key for key, differs in is_different.items() if differs) or "nothing"

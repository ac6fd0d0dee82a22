import re

import numpy as np
import pandas as pd
import pytest
from sandbox import TINY

from stillhouse.config import DatasetConfig, ImagesConfig, load_params
from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.evaluation.logits import compute_subset_metrics, compute_test_metrics, save_logits
from stillhouse.files import write_atomic, write_json
from stillhouse.report.caveats import format_differences, iter_notes
from stillhouse.report.findings import collect_findings
from stillhouse.report.per_image_tables import ImageLists
from stillhouse.report.summary import (
    format_accuracy,
    format_next_step,
    format_recommendation,
    format_summary,
    format_verdict,
)
from stillhouse.report.tables import format_terminal_tables
from stillhouse.tasks import DEFAULT_TASK
from stillhouse.tasks.multilabel import MultilabelTask

SETTINGS = load_params(TINY).get_dataset("shapes").model_copy(update={"repeats": 1})


def write_model_outputs(directory, name, logits, labels, task, images_seen=1000, test_rows=slice(None)):
    subset_logits = {"val": logits, "held_out": logits, "test": np.full_like(logits, np.nan)}
    subset_logits["test"][test_rows] = logits[test_rows]
    save_logits(directory / name, [subset_logits])
    metrics = compute_subset_metrics(subset_logits, {"val": labels, "test": labels}, None, task)
    write_json(directory / name / "metrics.json", metrics | {"parameters": 1, "images_seen": images_seen})
    write_atomic(directory / name / "history.csv", "step,loss\n")
    write_atomic(directory / name / "candidates.csv", "teacher\n")


def write_export_outputs(directory, source, metrics, **calibration):
    metrics = metrics | {"pytorch_agreement": 1, "answered_share": 1}
    metrics |= {f"int8_{name}": value for name, value in metrics.items()}
    write_json(directory / "export/metrics.json", metrics | {"file": "student.onnx", "source": source})
    choice = {"why": "", "int8_why": "It is slower.", "temperature": 1, "limits": {}}
    write_json(directory / "export/choice.json", choice | calibration)
    write_json(directory / "export/speed.json", {"student": {"bytes": 1, "latency_ms": 1}})


def create_findings(
    directory,
    labels,
    predictions,
    images_seen=None,
    settings=SETTINGS,
    source="distill_hybrid",
    shipped_predictions=None,
    teacher_rows=slice(None),
):
    """Models without an entry in `predictions` are always correct. The shipped file defaults to its `source`'s."""
    data = PreparedDataset(directory / "data")
    for subset in SUBSETS:
        data.write_subset(subset, np.zeros((len(labels), 1, 4, 4), np.uint8), labels)
    data.write_classes(["common", "rare"])
    for name in ("teacher", *settings.students):
        logits = np.eye(2)[predictions.get(name, labels)]
        test_rows = teacher_rows if name == "teacher" else slice(None)
        write_model_outputs(
            directory, name, logits, labels, DEFAULT_TASK, (images_seen or {}).get(name, 1000), test_rows
        )
    write_export_outputs(directory, source, {"test_accuracy": 1, "balanced_accuracy": 1})
    if shipped_predictions is None:
        shipped_predictions = predictions.get(source, labels)
    return collect_findings(data, directory, settings, np.eye(2)[shipped_predictions])


def test_a_model_that_misses_the_rare_class_loses_the_verdict(working_directory):
    labels = np.repeat([0, 1], [2970, 30])
    false_positives = np.where(np.arange(3000) < 150, 1, labels)
    findings = create_findings(
        working_directory, labels, {"supervised_student": 0 * labels, "distill_kl": false_positives}
    )
    control = findings.models.loc["supervised_student"]
    assert (control["test_accuracy"], control["balanced_accuracy"]) == (0.99, 0.5)
    assert findings.recall["supervised_student"].tolist() == [1, 0]
    verdict = findings.differences.iloc[0]
    assert verdict[["model", "against", "verdict"]].tolist() == ["distill_kl", "supervised_student", "better"]
    assert verdict["mean"] == pytest.approx((1 - 150 / 2970 + 1) / 2 - 0.5)
    assert "go by balanced accuracy" in format_terminal_tables(findings)


@pytest.mark.parametrize(
    ("has_own_control", "sentence"),
    [(True, "cannot tell distillation"), (False, "supervised_student is another model")],
)
def test_the_gain_of_a_larger_model_is_not_attributed_to_distillation(working_directory, has_own_control, sentence):
    blocks = SETTINGS.model_dump(exclude_unset=True)
    large = {"model": {"architecture": "mlp", "hidden": [99]}}
    if has_own_control:
        blocks["supervised_large"] = blocks["supervised_student"] | large
    blocks["distill_large"] = blocks["distill_kl"] | large | {"start": "fresh"}
    labels = np.arange(100) % 2
    findings = create_findings(
        working_directory, labels, {"supervised_student": 0 * labels}, settings=DatasetConfig(**blocks)
    )
    findings.export["ranking"] = ["distill_large", "distill_kl"]
    assert sentence in format_verdict(findings)


def test_a_small_test_set_and_unequal_budgets_are_reported(working_directory):
    labels = np.arange(30) % 2
    two_errors = np.concatenate([1 - labels[:2], labels[2:]])
    findings = create_findings(working_directory, labels, {"supervised_student": two_errors}, {"distill_kl": 500})
    text = format_terminal_tables(findings)
    assert "too small to tell distill_kl from supervised_student: about 120 images would do" in text
    assert "not fair: distill_kl and supervised_student saw 500 and 1,000 images" in text
    assert "not fair: distill_hybrid and supervised_student" not in text


@pytest.mark.parametrize(
    ("teacher_accuracy", "student_accuracy", "error_count", "unlabeled_count", "advice"),
    [
        (0.8, 0.75, 0, 500, "label the 200 photos"),
        (0.95, 0.75, 0, 500, "close the gap"),
        (0.8, 0.75, 20, 500, "check the 20 labels"),
        (0.8, 0.75, 0, 0, "add unlabelled photos"),
    ],
)
def test_the_next_step_targets_the_largest_source_of_error(
    working_directory, teacher_accuracy, student_accuracy, error_count, unlabeled_count, advice
):
    labels = np.arange(100) % 2
    teacher_predictions = np.where(np.arange(100) < 100 * teacher_accuracy, labels, 1 - labels)
    student_predictions = np.where(np.arange(100) < 100 * student_accuracy, labels, 1 - labels)
    findings = create_findings(
        working_directory, labels, {"teacher": teacher_predictions, "distill_hybrid": student_predictions}
    )
    findings.settings = SETTINGS.model_copy(update={"prepare": ImagesConfig(source="images", labeled="images", size=4)})
    suspects = pd.DataFrame({"confidence": 0.6, "label_probability": np.where(np.arange(100) < error_count, 0, 1 / 3)})
    label_next = pd.DataFrame({"guess": ["common"] * unlabeled_count})
    assert advice in format_next_step(findings, ImageLists(pd.DataFrame(), suspects, label_next))


@pytest.mark.parametrize(
    ("gain", "teacher_kind", "expected"),
    [
        (0.12, "frozen", r"More pixels should gain about 12 points.*`--size 640`\.$"),
        (np.nan, "patch", "The labels depend on small regions: pooling by patch gained 20 points"),
        (np.nan, "frozen", "Deploy"),
    ],
)
def test_a_gain_from_pixels_or_patches_comes_first(working_directory, gain, teacher_kind, expected):
    findings = create_findings(working_directory, np.arange(100) % 2, {})
    findings.export["ranking"] = ["distill_hybrid"]
    findings.teacher_candidates = pd.DataFrame({"kind": [teacher_kind]})
    trials = [("whole", 224, 224, 0.5, np.nan), ("patches", 256, 400, 0.7, np.nan), ("patches", 512, 800, 0.82, gain)]
    findings.size_trials = pd.DataFrame(trials, columns=["pooling", "height", "width", "score", "gain"])
    assert re.match(expected, format_summary(findings, ImageLists(*[pd.DataFrame()] * 3))[0])


def test_a_teacher_on_a_sample_is_compared_with_the_student_on_that_sample(working_directory):
    labels = np.repeat([0, 1], [900, 100])
    teacher_rows = np.arange(0, 1000, 10)
    predictions = np.where((np.arange(1000) >= 950) & (np.arange(1000) % 10 > 0), 0, labels)
    predictions[900] = 0
    findings = create_findings(working_directory, labels, {"distill_hybrid": predictions}, teacher_rows=teacher_rows)
    text = format_accuracy(findings)
    assert text.startswith("Its balanced accuracy is 77.0%")
    assert text.endswith("gives 50.0%. On a sample of 100 test images it has 95.0%, and the teacher 100.0%.")
    tables = format_terminal_tables(findings)
    assert "teacher (100 of 1,000 images)" in tables
    assert "It is slower." in tables


@pytest.mark.parametrize(("rare_count", "is_named"), [(0, True), (4, True), (20, False)])
def test_a_class_that_a_zero_shot_teacher_rarely_predicts_is_named(working_directory, rare_count, is_named):
    findings = create_findings(working_directory, np.arange(100) % 2, {})
    prepare = ImagesConfig(source="images", labeled="images", size=4)
    teacher = SETTINGS.teacher.model_copy(update={"train": "zero_shot"})
    findings.settings = SETTINGS.model_copy(update={"prepare": prepare, "teacher": teacher})
    findings.export["source"] = "distill_kl"
    suspects = pd.DataFrame(columns=["confidence", "label_probability"])
    label_next = pd.DataFrame({"guess": ["rare"] * rare_count + ["common"] * (100 - rare_count)})
    assert (
        "describe “rare”" in format_next_step(findings, ImageLists(pd.DataFrame(), suspects, label_next))
    ) == is_named


def test_the_summary_has_the_shipped_accuracy_with_its_interval_baseline_and_counts(working_directory):
    labels = np.repeat([0, 1], [24, 16])
    findings = create_findings(
        working_directory, labels, {}, shipped_predictions=np.where(np.arange(40) < 10, 1, labels)
    )
    findings.export |= {"answered_share": 12 / 40, "answered_error_rate": 0.0}
    assert format_accuracy(findings) == (
        "Its accuracy is 75.0% (95% interval 59.4% to 86.1%; 30 of 40 test images right), where always answering "
        "the commonest class gives 60.0%, and the teacher 100.0%. With `--unsure` it answers for 12 of them, and 12 "
        "of those answers are right (100.0%; 70.6% to 100.0%)."
    )
    assert findings.models.loc["distill_hybrid", "test_accuracy"] == 0.75
    assert findings.recall["distill_hybrid"] @ [0.6, 0.4] == 0.75


def test_a_constant_model_is_not_recommended(working_directory):
    labels = np.repeat([0, 1], [24, 16])
    findings = create_findings(working_directory, labels, {"distill_hybrid": 0 * labels})
    assert format_recommendation(findings).startswith("Do not deploy `student.onnx`: it gives one answer")


def test_a_verdict_names_every_setting_that_differs(working_directory):
    blocks = SETTINGS.model_dump(exclude_unset=True)
    blocks["distill_hybrid"] |= {"temperature": 1.0, "learning_rate": 0.5}
    findings = create_findings(working_directory, np.arange(10) % 2, {}, settings=DatasetConfig(**blocks))
    assert format_differences(findings, "distill_hybrid", "distill_kl") == "loss, learning_rate, temperature"


@pytest.mark.parametrize(("error_count", "is_worse"), [(2, False), (20, True)])
def test_a_student_that_is_significantly_worse_than_its_control_is_not_recommended(
    working_directory, error_count, is_worse
):
    labels = np.arange(100) % 2
    predictions = np.where(np.arange(100) < error_count, 1 - labels, labels)
    findings = create_findings(working_directory, labels, {"distill_hybrid": predictions})
    text = format_recommendation(findings)
    assert text.startswith("Do not deploy `student.onnx` yet" if is_worse else "Deploy `student.onnx`.")
    assert ("set `student: supervised_student` under `export`" in text) == is_worse
    findings.export["source"] = "supervised_student"
    assert format_recommendation(findings).startswith("Deploy")


def create_multilabel_findings(directory, labels, logits, thresholds):
    """Every model has `logits`, and the shipped file has `thresholds` too."""
    settings = SETTINGS.model_copy(update={"task": "multilabel"})
    data = PreparedDataset(directory / "data")
    for subset in SUBSETS:
        data.write_subset(subset, np.zeros((len(labels), 1, 4, 4), np.uint8), labels)
    data.write_classes(["common", "rare", "absent"])
    write_model_outputs(directory, "teacher", logits, labels, MultilabelTask())
    for name in settings.students:
        write_model_outputs(directory, name, logits, labels, MultilabelTask())
    metrics = compute_test_metrics(logits, labels, MultilabelTask(thresholds))
    write_export_outputs(directory, "distill_hybrid", metrics, thresholds=thresholds)
    return collect_findings(data, directory, settings, logits)


def test_several_labels_have_a_chance_level_and_notes_on_rare_classes(working_directory):
    labels = (np.arange(100)[:, None] < [40, 3, 0]).astype(np.int8)
    logits = np.where(labels, -0.5, -5.0)  # under 0.5, and over the file's thresholds
    findings = create_multilabel_findings(working_directory, labels, logits, thresholds=[0.3] * 3)
    assert findings.models.loc[["distill_kl", "distill_hybrid"], "test_accuracy"].tolist() == [0.6, 1]
    rng = np.random.default_rng(0)
    random_scores = [findings.task.compute_score(rng.random(labels.shape), labels) for _ in range(1000)]
    assert findings.baseline == pytest.approx(np.mean(random_scores), abs=0.005)
    assert format_recommendation(findings).startswith("Deploy")
    notes = " ".join(iter_notes(findings))
    assert "No test image has absent," in notes
    assert "Fewer than 10 test images have rare (3)." in notes


@pytest.mark.parametrize(("scale", "reason"), [(-2, "does no better than random scores"), (0.1, "gives one answer")])
def test_a_useless_multilabel_model_is_not_recommended(working_directory, scale, reason):
    labels = (np.arange(100)[:, None] < [40, 3, 0]).astype(np.int8)
    findings = create_multilabel_findings(working_directory, labels, scale * labels + 1.0, thresholds=[0.5] * 3)
    assert format_recommendation(findings).startswith(f"Do not deploy `student.onnx`: it {reason}")

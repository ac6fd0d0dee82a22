"""Students that the user defines in params.yaml: training, comparison and selection for export."""

import pandas as pd
import pytest
from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    format_stage_names,
    list_runs,
    parse_executed_stages,
    read_output_json,
)
from forking import run_forked

WIDE_STUDENT = {
    "model": {"architecture": "mlp", "hidden": [128]},
    "subsets": ["labeled", "unlabeled"],
    "loss": {"labels": 1, "responses": 1},
    "steps": 100,
    "learning_rate": 0.01,
    "augment": {"shift": 0.5},
}
CNN_STUDENT = WIDE_STUDENT | {
    "model": {"architecture": "cnn", "channels": [8, 8], "pool_after": [1, 2]},
    "loss": {"labels": 1, "responses": 1, "features": 1},
    "optimizer": "muon",
}
CUSTOM_MODEL_SOURCE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(256, 3))
"""


def test_students_are_added_and_removed_by_editing_params_yaml(project):
    project.append("dvc.yaml", "  mine:\n    cmd: echo my own stage # my note\n")
    project.set({"wide": WIDE_STUDENT, "conv": CNN_STUDENT})
    assert "Run the same command again" in run_forked(project, "dvc repro", succeeds=False)
    output = run_forked(project, "dvc repro")
    assert parse_executed_stages(output) == format_stage_names("wide", "conv", "export", "report")
    assert "my own stage" in output
    assert "# my note" in (project.root / "dvc.yaml").read_text()

    assert read_output_json(project, "shapes/export/metrics.json")["source"] in ("wide", "conv")
    report = project.root / "outputs/shapes/report"
    assert pd.read_csv(report / "comparison.csv", index_col=0)["parameters"][["wide", "conv"]].tolist() == [33283, 1067]
    verdicts = pd.read_csv(report / "differences.csv")
    assert {"wide", "conv"} <= set(verdicts["model"][verdicts["against"] == "supervised_student"])
    assert assert_matches_workspace(project)["conv"].data.params["model.architecture"] == "cnn"
    assert "label_smoothing" in run_forked(project, "stillhouse tune shapes --stage wide --trials 2")
    assert "tune_wide" in {run.info.run_name for run in list_runs(create_mlflow_client(project))}

    project.set({"export.max_mb": 0.012})
    assert parse_executed_stages(run_forked(project, "dvc repro")) == format_stage_names("export", "report")
    shipped = read_output_json(project, "shapes/export/metrics.json")
    assert shipped["source"] != "wide"
    assert (project.root / "outputs/shapes/export" / shipped["file"]).stat().st_size <= 12_000

    project.run("git checkout params.yaml")
    project.set({"export.max_ms": 1e-6})
    assert "No file meets the limits (max_ms 1e-06)" in run_forked(project, "stillhouse repair", "dvc repro")
    assert read_output_json(project, "shapes/export/metrics.json")["file"] is None
    current_run_names = {
        run.info.run_name for run in list_runs(create_mlflow_client(project)) if run.data.tags.get("current") == "true"
    }
    assert "distill_kl" in current_run_names
    assert not {"wide", "conv"} & current_run_names


@pytest.mark.usefixtures("offline_tracking")
def test_distillation_beats_the_control_where_labels_are_scarce(project):
    """The teacher is translation-invariant, while the MLP student has to learn each shift from data."""
    teacher = {"architecture": "cnn", "channels": [8, 16], "pool_after": [1], "global_pool": True}
    project.set({"teacher.model": teacher, "teacher.epochs": 150, "teacher.augment": {"shift": 1, "shift_pixels": 2}})
    project.set({"prepare.train": 12, "prepare.test": 1500, "repeats": 1, "score.views": 100})
    project.set(
        {"score.augment": {"shift": 1, "shift_pixels": 2}, "distill_kl.steps": 200, "supervised_student.steps": 200}
    )
    run_forked(project, "dvc repro")
    verdicts = pd.read_csv(project.root / "outputs/shapes/report/differences.csv", index_col=["model", "against"])
    assert verdicts["verdict"]["distill_kl", "supervised_student"] == "better"
    assert read_output_json(project, "shapes/export/metrics.json")["source"] == "distill_kl"


@pytest.mark.usefixtures("offline_tracking")
def test_an_experiment_finds_a_model_file_that_git_does_not_track(project):
    (project.root / "mine.py").write_text(CUSTOM_MODEL_SOURCE)
    project.set({"supervised_student.model": {"architecture": "mine:Net"}})
    output = run_forked(project, "stillhouse repair", "dvc exp run --temp supervised_student@shapes")
    assert parse_executed_stages(output) == format_stage_names("supervised_student")

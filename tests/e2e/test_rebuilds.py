"""Which stages rerun after an edit to settings or code, and which are restored from DVC's cache."""

import json
import re

import pandas as pd
import pytest
from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    format_stage_names,
    parse_executed_stages,
    read_output_json,
)
from forking import run_forked
from ruamel.yaml import YAML
from sandbox import TINY

from stillhouse.config import parse_params
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.fingerprints import compute_fingerprint
from stillhouse.pipeline.graph import build_stage_graph


def list_stale_stages(project):
    output = run_forked(project, "dvc repro check", "dvc status --json", imports_project=True)
    return set(json.loads(output.splitlines()[-1])) - {"check", "publish"}


def test_shapes_has_the_tutorials_models_and_budget(built_project):
    teacher = read_output_json(built_project, "shapes/teacher/metrics.json")
    hybrid = read_output_json(built_project, "shapes/distill_hybrid/metrics.json")
    assert (teacher["parameters"], teacher["images_seen"]) == (16643, 2400)
    assert (hybrid["parameters"], hybrid["images_seen"]) == (4163, 600)
    for stage in ("teacher", "baseline_student", "supervised_student", "distill_kl", "distill_hybrid"):
        assert read_output_json(built_project, f"shapes/{stage}/metrics.json")["test_accuracy"] >= 0.92
    assert read_output_json(built_project, "shapes/export/metrics.json")["source"] == "supervised_student"
    assert hybrid["cosine_matched"] > hybrid["cosine_mismatched"] + 0.3
    table = pd.read_csv(built_project.root / "outputs/shapes/report/comparison.csv", index_col="model")
    assert abs(table.loc["distill_hybrid", "test_accuracy"] - hybrid["test_accuracy_mean"]) < 1e-5
    page = (built_project.root / "outputs/shapes/report/index.html").read_text()
    assert not re.search(r"(src|href)=\"(?!#|data:|\w+\.csv\")", page)


def test_an_edit_reruns_downstream_stages_and_reverting_it_runs_nothing(project, built_project):
    project.set({"distill_hybrid.alpha": 0.9})
    assert parse_executed_stages(run_forked(project, "dvc repro")) == format_stage_names(
        "distill_hybrid", "export", "report"
    )
    assert "cosine_matched" in run_forked(project, "dvc metrics diff")
    assert "index.html" in run_forked(project, "dvc plots show")
    edited_run = assert_matches_workspace(project)["distill_hybrid"]
    assert edited_run.data.params["alpha"] == "0.9"

    project.set({"distill_hybrid.alpha": 0.5})
    assert parse_executed_stages(run_forked(project, "dvc repro")) == set()
    assert project.results() == built_project.results()
    assert assert_matches_workspace(project)["distill_hybrid"].data.params["alpha"] == "0.5"
    assert create_mlflow_client(project).get_run(edited_run.info.run_id).info.run_name.startswith("distill_hybrid ")


def test_edits_invalidate_only_the_dependent_stages(project):
    project.append("src/stillhouse/report/page.html", "\n")
    project.append("src/stillhouse/training/trainer.py", "# a comment\n")
    project.append("src/stillhouse/losses/features/cosine.py", "EDITED = 1\n")
    assert list_stale_stages(project) == format_stage_names("report", "distill_hybrid")
    project.run("git checkout src")
    project.set({"distill_kl.temperature": 2.0, "distill_hybrid.start": "baseline"})
    # The report depends on these settings too, since it lists those in which students differ.
    assert list_stale_stages(project) == format_stage_names("distill_kl", "distill_hybrid", "report")


def test_an_edit_does_not_change_the_fingerprints_of_other_datasets():
    def compute_fingerprints(alpha):
        values = YAML(typ="safe").load(TINY)
        values["datasets"]["other"] = YAML(typ="safe").load(TINY)["datasets"]["shapes"]
        values["datasets"]["other"]["distill_hybrid"]["alpha"] = alpha
        params = parse_params(values)
        return {
            (dataset, name): compute_fingerprint(get_project_layout(), params, dataset, node)
            for dataset, settings in params.datasets.items()
            for name, node in build_stage_graph(dataset, settings).items()
        }

    before, after = compute_fingerprints(0.5), compute_fingerprints(0.123)
    changed_stages = [stage for stage in before if before[stage] != after[stage]]
    assert changed_stages == [("other", "distill_hybrid"), ("other", "report")]


def test_an_invalid_setting_stops_the_pipeline_and_preserves_the_outputs(project, built_project):
    project.set({"teacher.epochs": 41, "distill_hybrid.alhpa": 0.5})
    output = run_forked(project, "dvc repro", succeeds=False)
    assert "error: params.yaml: datasets.shapes.distill_hybrid.alhpa: unknown key\n" in output
    assert project.results() == built_project.results()


@pytest.mark.usefixtures("offline_tracking")
def test_chance_level_students_are_flagged_and_class_names_are_escaped(project):
    project.set({"distill_kl.learning_rate": 1e-9})
    output = run_forked(project, "dvc repro -s distill_kl@shapes")
    assert "warning: distill_kl@shapes is no better than chance" in output
    (project.root / "data/prepared/shapes/classes.json").write_text(json.dumps(["<script>", "$x^$", "猫"]))
    (project.root / "outputs/shapes/prepare/record.json").unlink()
    (project.root / "outputs/shapes/export/record.json").unlink()
    export = read_output_json(project, "shapes/export/metrics.json") | {"int8_pytorch_agreement": 0.5}
    (project.root / "outputs/shapes/export/metrics.json").write_text(json.dumps(export))
    output = run_forked(project, "sh run-stage.sh report shapes")
    assert "warning: distill_kl is no better than chance" in output
    assert "warning: The int8 copy" in output
    page = (project.root / "outputs/shapes/report/index.html").read_text()
    assert "no better than chance" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_after_garbage_collection_the_workspace_is_still_restored_from_the_cache(project, built_project):
    run_forked(project, "dvc gc -w -f")
    project.set({"distill_kl.temperature": 2.0})
    run_forked(project, "dvc repro distill_kl@shapes")
    project.set({"distill_kl.temperature": 3.0})
    assert parse_executed_stages(run_forked(project, "dvc repro")) == set()
    assert project.results() == built_project.results()

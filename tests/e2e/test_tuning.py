"""The `stillhouse tune` command and its search space."""

import os
import re
import signal
from collections import Counter

import pytest
from checks import create_mlflow_client, list_runs, parse_executed_stages, read_output_json
from forking import run_forked

from stillhouse.config import StudentConfig, load_params
from stillhouse.tuning import build_search_space


@pytest.mark.parametrize(("labels", "alpha", "is_searched"), [(0, None, True), (1, 0.5, True), (1, None, False)])
def test_alpha_is_searched_only_if_it_can_reproduce_the_configured_loss_weights(labels, alpha, is_searched):
    loss = {"labels": labels, "responses": 1, "features": 16}
    student = StudentConfig(subsets=["labeled"], loss=loss, alpha=alpha, steps=1, batch_size=2, learning_rate=0.1)
    assert ("alpha" in build_search_space(student, pretrained=True)) == is_searched


def test_a_killed_search_resumes_and_its_best_settings_reproduce(project):
    project.set({"distill_hybrid.steps": 64, "distill_hybrid.learning_rate": 0.0003, "distill_hybrid.alpha": 0.02})
    project.set({"precision": "fp32"}, "compute.")  # the precision of the reported metrics
    project.append("params.yaml", "# my note\n")
    search = project.start("stillhouse tune shapes --trials 500")
    assert any(line.startswith("trial 2:") for line in search.stdout)
    os.killpg(search.pid, signal.SIGKILL)
    search.wait()
    names = {run.info.run_name.partition(":")[0] for run in list_runs(create_mlflow_client(project))}
    assert {"trial 0", "trial 1", "trial 2"} <= names

    output = project.run("stillhouse tune shapes --trials 16 --workers 2 --apply")
    assert "Resuming after" in output
    assert parse_executed_stages(output) == set()
    runs = list_runs(create_mlflow_client(project))
    [parent] = [run for run in runs if run.info.run_name == "tune_distill_hybrid"]
    states = Counter(
        run.data.tags["state"] for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    )
    assert states.total() == 16
    assert states["pruned"] > 0
    best_score, best_number = re.search(r"Best on validation: ([\d.]+)%, in trial (\d+)", output).groups()
    assert parent.data.tags["best_trial"] == f"trial {best_number}: {float(best_score):.1f}%"
    [best_run] = [run for run in runs if run.info.run_name == parent.data.tags["best_trial"]]
    assert best_run.data.metrics["val_score"] == parent.data.metrics["best_val_score"]
    assert (project.root / "outputs/shapes/tune/distill_hybrid.png").exists()

    assert "# my note" in (project.root / "params.yaml").read_text()
    student = load_params(project.root / "params.yaml").get_dataset("shapes").students["distill_hybrid"]
    assert student.learning_rate > 0.0003
    run_forked(project, "dvc repro distill_hybrid@shapes")
    tuned_accuracy = read_output_json(project, "shapes/distill_hybrid/metrics.json")["val_accuracy"]
    assert abs(tuned_accuracy - parent.data.metrics["best_val_score"]) < 1e-5

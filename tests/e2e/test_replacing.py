"""Evaluating a project's exported file, and replacing the registry's current model."""

import json
import shutil

from checks import assert_matches_workspace, create_mlflow_client, read_output_json
from forking import run_forked
from sample_images import create_color_image, write_images

STUDENTS = ("baseline_student", "supervised_student", "distill_kl", "distill_hybrid")


def get_aliases(project, name="shapes-student"):
    aliases = create_mlflow_client(project).get_registered_model(name).aliases
    return {alias: int(version) for alias, version in aliases.items()}


def test_a_worse_model_becomes_current_only_when_promoted(project):
    project.set({f"{name}.learning_rate": 1e-6 for name in STUDENTS})
    output = run_forked(project, "dvc repro")
    warning = "warning: models:/shapes-student@current stays at version 1: the workspace's model, version 2, is worse"
    assert f"{warning} on 120 validation images" in output
    assert get_aliases(project) == {"current": 1, "workspace": 2}
    assert_matches_workspace(project)
    assert warning in run_forked(project, "sh run-stage.sh publish")

    assert "warning" not in run_forked(project, "stillhouse promote", "sh run-stage.sh publish")
    assert get_aliases(project) == {"current": 2, "workspace": 2}

    assert "moves from version 2 to 1: better" in run_forked(project, "git checkout params.yaml", "dvc repro")
    assert get_aliases(project) == {"current": 1, "workspace": 1}


def assert_evaluate_matches_report(project, arguments, expected_text):
    """`expected_text` is a part of the report's answer, with fields of the JSON in braces."""
    file_name = read_output_json(project, "images/export/metrics.json")["file"]
    [result] = json.loads(
        run_forked(project, f"stillhouse evaluate outputs/images/export/{file_name} {arguments} --json")
    )
    expected_text += "; {correct_count} of {image_count} test images right)"
    assert expected_text.format(**result) in (project.root / "outputs/images/report/answer.txt").read_text()


def test_evaluate_matches_the_report_and_changed_data_is_compared_on_shared_images(probe_project):
    project = probe_project
    assert_evaluate_matches_report(
        project,
        "--labeled outputs/images/prepare/files.csv --image-folder .",
        "Its accuracy is {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}",
    )

    # An imbalanced test directory, with an exact duplicate and with errors.
    test_directory = project.root.parent / "photos/test"
    write_images(test_directory, 2, first_seed=5000)
    shutil.copy(test_directory / "red/red0.png", test_directory / "red/copy.png")
    for seed in range(6000, 6005):
        create_color_image("green", seed).save(test_directory / f"blue/{seed}.png")
    project.set({"prepare.size": 24, "prepare.test": "../photos/test"}, "datasets.images.")
    output = run_forked(project, "dvc repro")
    assert_evaluate_matches_report(
        project,
        "--labeled ../photos/test",
        "Its balanced accuracy is {balanced_accuracy:.1%} (95% interval {balanced_low:.1%} to {balanced_high:.1%}",
    )
    val_count = (project.root / "outputs/images/prepare/files.csv").read_text().count(",val,")
    assert f"moves from version 1 to 2: not distinguishable on {val_count} validation images" in output

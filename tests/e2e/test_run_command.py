"""The `stillhouse run` command, and how run-stage.sh locates the package."""

import re

import pytest
from checks import format_stage_names, parse_executed_stages

STUDENT = {"subsets": ["labeled"], "loss": {"labels": 1}, "steps": 50, "batch_size": 60}


@pytest.mark.usefixtures("offline_tracking")
def test_one_call_trains_a_new_student_shows_progress_and_ends_with_the_summary(project):
    project.set({"added": STUDENT})
    output = project.run("stillhouse run")
    assert parse_executed_stages(output) == format_stage_names("added", "export", "report")
    headers = re.findall(r"(?m)^stage (\d+) of 12: ([\w@]+)(?:, (.*))?$", output)
    assert [int(position) for position, _, _ in headers] == list(range(1, 13))
    statuses = {title: status for _, title, status in headers}
    assert statuses["teacher@shapes"] == "up to date"
    assert re.fullmatch(r"about \d+ (s|min) left", statuses["added@shapes"])
    summary = (project.root / "outputs/shapes/report/answer.txt").read_text()
    assert summary.startswith("Deploy")
    assert output.endswith(summary)
    assert output.count("Deploy") == 1
    assert "dvc.lock" not in output

    project.set({"added.learning_rate": 1e30})
    output = project.run("stillhouse run added", succeeds=False)
    assert "stage 3 of 3: added@shapes" in output
    assert output.count("NaN") == 1
    assert output.splitlines()[-1].startswith("error: added@shapes: the loss became NaN")


def test_stages_find_the_installed_command_without_a_link(project):
    (project.root / ".venv").unlink()
    bin_directory = project.root.parent / "bin"
    bin_directory.mkdir()
    project.run(f"ln -s $(command -v stillhouse) '{bin_directory}'")
    assert "error: the stillhouse command" in project.run("sh run-stage.sh check", succeeds=False, PATH="/usr/bin:/bin")
    project.run("sh run-stage.sh check", PATH=f"{bin_directory}:/usr/bin:/bin")

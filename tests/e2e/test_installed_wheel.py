"""Projects that `stillhouse init` creates from an installed wheel, including the manual's tutorial."""

import csv
import io
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from checks import parse_executed_stages, read_output_json
from sample_images import COLORS, write_images
from sandbox import CHECKOUT, Sandbox

CUSTOM_TEACHER_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def forward(self, images):
        return self.head(images.view(-1, 3, 144).mean(2))
"""


EXAMPLE_EPILOGUE = """
print(json.dumps({
    "labels": list(zip(predictions.path, predictions.label)),
    "models": list(results.models.index),
    "verdicts": results.differences[["model", "against"]].values.tolist(),
    "same state": get_state() == before,
    "package": stillhouse.__file__,
}))
"""
EXAMPLE_PROLOGUE = """
import json, logging, os, sys, torch, timm, pandas
def get_state():
    return dict(os.environ), os.getcwd(), list(sys.path), logging.root.level, torch.get_rng_state().tolist()
before = get_state()
"""


def install_wheel(directory):
    """Install the checkout into `directory`/site, and return the environment variables that select it."""
    options = f"-q --python '{sys.executable}' --no-deps --no-build-isolation --no-cache --target site"
    Sandbox(directory).run(f"sh '{CHECKOUT}/scripts/uv.sh' pip install {options} '{CHECKOUT}'")
    return {"PYTHONPATH": str(directory / "site")}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.network
def test_the_tutorial_from_an_installed_wheel_in_python_and_in_the_shell(tmp_path):
    write_images(tmp_path / "photos/labeled", 6, 0, extension="jpg")
    write_images(tmp_path / "photos/unlabeled", 5, 1000, labeled=False)
    write_images(tmp_path / "photos/new", 4, 2000, labeled=False)
    parent_sandbox = Sandbox(tmp_path)
    wheel_environment = install_wheel(tmp_path)

    example = read_code_blocks("python.md", "python")[0]
    assert len(example.strip().splitlines()) <= 10
    example = example.replace("flip=True", 'flip=True, effort="quick"')  # the default downloads 1.3 GB
    (tmp_path / "example.py").write_text(EXAMPLE_PROLOGUE + example + EXAMPLE_EPILOGUE)
    result = json.loads(parent_sandbox.run("python example.py", **wheel_environment).splitlines()[-1])
    assert sum(label in Path(path).name for path, label in result["labels"]) >= 11
    assert result["models"] == ["teacher", "supervised_student", "distill_hybrid"]
    assert result["verdicts"] == [["distill_hybrid", "supervised_student"]]
    assert result["same state"]
    assert result["package"].startswith(wheel_environment["PYTHONPATH"])

    # The shell commands define the same pipeline if every stage is restored from the Python example's DVC cache.
    commands = [block.replace("--flip", "--flip --effort quick") for block in read_code_blocks("tutorial.md", "sh")]
    assert "install.sh" in commands[0]
    (tmp_path / "my-model").rename(tmp_path / "by-python")
    commands.insert(2, "cp -r ../by-python/.dvc/cache .dvc\n")
    assert parse_executed_stages(parent_sandbox.run("".join(commands[1:]), **wheel_environment)) == set()
    rows = csv.DictReader((tmp_path / "my-model/predictions.csv").open())
    assert [row["label"] for row in rows] == [label for _, label in result["labels"]]


def test_an_installed_wheel_distills_a_pretrained_teacher_without_labels(tmp_path):
    parent_sandbox = Sandbox(tmp_path)
    wheel_environment = install_wheel(tmp_path)
    write_images(tmp_path / "unlabeled", 20, 0, labeled=False)
    write_images(tmp_path / "truth", 5, 1000)
    torch.save({"head.weight": 20 * torch.eye(3), "head.bias": torch.zeros(3)}, tmp_path / "teacher.pt")
    teacher_options = "--teacher mine:Net --weights teacher.pt --classes red,green,blue --teacher-size 12"
    parent_sandbox.run(
        f"stillhouse init project --unlabeled unlabeled --student cnn {teacher_options}", **wheel_environment
    )
    project = Sandbox(tmp_path / "project")
    project.environment |= wheel_environment
    (project.root / "mine.py").write_text(CUSTOM_TEACHER_SOURCE)
    project.set({"score.max_gigabytes": 0, "distill_hybrid.steps": 80}, "datasets.images.")

    output = project.run("stillhouse run")
    assert "accuracy is unknown" in output
    assert "supervised_student" not in (project.root / "outputs/images/report/index.html").read_text()
    metrics = read_output_json(project, "images/distill_hybrid/metrics.json")
    assert metrics["teacher_agreement"] > 0.8
    assert "test_accuracy" not in metrics

    command = "python -X importtime $(which stillhouse) predict outputs/images/export/student.onnx ../truth 2>imports"
    rows = list(csv.DictReader(io.StringIO(project.run(command))))
    assert {(row["path"].split("/")[2], row["label"]) for row in rows} == {(color, color) for color in COLORS}
    assert not re.search(r"\| +torch$", (project.root / "imports").read_text(), re.MULTILINE)

    parent_sandbox.append("site/stillhouse/report/tables.py", "NEW_RELEASE = 1\n")
    assert parse_executed_stages(project.run("dvc repro")) == {"report@images"}
    (tmp_path / "unlabeled/red0.png").unlink()
    assert parse_executed_stages(project.run("dvc repro prepare@images")) == {"prepare@images"}
    assert "already has" in parent_sandbox.run("stillhouse init project", succeeds=False)

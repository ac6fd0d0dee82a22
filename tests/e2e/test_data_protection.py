"""The user's files are never deleted, rewritten, committed or uploaded."""

import shutil

import pandas as pd
import pytest
import torch
from checks import create_mlflow_client, read_output_json
from forking import run_forked
from sample_images import write_images
from sandbox import Sandbox

TEACHER_SOURCE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.AvgPool2d(12), nn.Flatten(), nn.Linear(3, 3))
"""
# Ctrl-C at the worst moment: DVC has cleared the workspace, and has not yet put the untracked files back.
INTERRUPTED_APPLY = """
import signal, sys
from dvc.cli import main
from dvc.repo.experiments.stash import ApplyStash

assert ApplyStash._apply_difference
ApplyStash._apply_difference = lambda *_: signal.raise_signal(signal.SIGINT)
sys.exit(main(["exp", "apply", "other"]))
"""
MODEL_OPTIONS = "--teacher mine:Net --classes red,green,blue --teacher-size 12 --student cnn"
USER_FILE_PREFIXES = ("red", "green", "blue", "link", "best", "notes")
# Directories that params.yaml does not name, some of which contain the pipeline's own files.
UNDECLARED_DIRECTORIES = [
    "",
    "new",
    "data",
    "data/raw",
    "data/prepared/images/mine",
    "outputs",
    "outputs/images/prepare",
    "outputs/images/export",
]


def stat_user_files(directory):
    """The inode and ctime of each user file and symlink under `directory`. Rewriting a file changes them."""
    files = [path for path in directory.rglob("*") if path.stem.startswith(USER_FILE_PREFIXES)]
    return {
        path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in files if path.is_symlink() or path.is_file()
    }


@pytest.mark.parametrize("inside_a_repository", [False, True])
def test_no_image_is_deleted_committed_or_uploaded(tmp_path, inside_a_repository):
    work_directory = tmp_path / "work"
    home = tmp_path / "home"
    root = work_directory / "project"
    parent_sandbox = Sandbox(work_directory)
    write_images(root / "data/inputs", 8, 0)
    write_images(work_directory / "unlabeled [2024]", 5, 1000, labeled=False, extension="JPG")
    (root / "link").symlink_to(work_directory / "unlabeled [2024]")
    (root / "data/inputs/notes.txt").write_text("not an image, and still the user's")
    (root / "mine.py").write_text(TEACHER_SOURCE)
    torch.save({"2.weight": 20 * torch.eye(3), "2.bias": torch.zeros(3)}, root / "best.weights")
    home.mkdir()
    project = Sandbox(root)
    for sandbox in (parent_sandbox, project):
        sandbox.environment = {
            name: value
            for name, value in sandbox.environment.items()
            if not name.endswith("TELEMETRY") and not name.startswith("XDG_")
        }
        sandbox.environment |= {"HOME": str(home), "DVC_SITE_CACHE_DIR": str(tmp_path / "site-cache")}
    if inside_a_repository:
        parent_sandbox.run(
            "git init -q; printf '*.log' > project/.gitignore; git add project/.gitignore; git commit -qm start"
        )
    data_options = "--labeled project/data/inputs --unlabeled 'unlabeled [2024]' --weights project/best.weights"
    parent_sandbox.run(f"stillhouse init project {data_options} {MODEL_OPTIONS}")
    assert (root / ".git").exists() != inside_a_repository
    assert (root / ".gitignore").read_text().startswith("*.log\n") == inside_a_repository
    for index, directory in enumerate(UNDECLARED_DIRECTORIES):
        write_images(root / directory, 1, 2000 + index, labeled=False)
    project.set({"unlabeled": "link"}, "datasets.images.prepare.")
    project.set({"supervised_student.steps": 20, "distill_hybrid.steps": 20}, "datasets.images.")
    initial_stats = stat_user_files(work_directory)
    tracking_uri = f"sqlite:///{tmp_path}/shared.db"
    project.environment["MLFLOW_TRACKING_URI"] = tracking_uri

    # Libraries look for the home directory as they are imported, so one case runs in new processes.
    output = run_forked(project, "dvc repro") if inside_a_repository else project.run("dvc repro")
    project.run("git add -A :/ && git commit -qm results")
    run_forked(project, "dvc exp run -n other -S datasets.images.supervised_student.steps=21 supervised_student@images")
    project.run("git reset -q --hard; echo '# unsaved' >> params.yaml")
    assert "interrupted by the user" in project.run(f"python -c '{INTERRUPTED_APPLY}'", succeeds=False)
    assert stat_user_files(work_directory) == initial_stats
    project.run("dvc exp apply other && git add -A :/ && stillhouse predict outputs/images/export/student.onnx new")

    assert stat_user_files(work_directory) == initial_stats
    assert len(initial_stats) == 24 + 15 + 3 + 3 * len(UNDECLARED_DIRECTORIES)
    git_paths = project.run("git ls-files :/; git log --all --name-only --format=")
    assert [path for path in initial_stats if path.name in git_paths] == []
    assert [file for file in home.rglob("*") if file.is_file() and "matplotlib" not in file.parts] == []

    client = create_mlflow_client(project, tracking_uri)
    [experiment] = [candidate for candidate in client.search_experiments() if candidate.name != "Default"]
    assert experiment.name.startswith("project-") and experiment.name.endswith("-images")
    assert [model.name for model in client.search_registered_models()] == [f"{experiment.name}-student"]
    assert list(root.glob("mlartifacts/**/class_counts.csv"))
    assert not list(root.glob("mlartifacts/**/*.png"))
    [teacher] = client.search_runs([experiment.experiment_id], "attributes.run_name = 'teacher'")
    assert not teacher.outputs.model_outputs

    # The test images were split off the labelled ones, which a pretrained teacher has probably been trained on.
    assert "test_accuracy" not in read_output_json(project, "images/teacher/metrics.json")
    assert "The teacher has no test figure" in output
    models = pd.read_csv(root / "outputs/images/report/comparison.csv", index_col="model")
    assert models["test_accuracy"].isna().to_dict() == {
        "teacher": True,
        "supervised_student": False,
        "distill_hybrid": False,
    }


@pytest.mark.parametrize(
    "weights_path", ["outputs/shapes/teacher/model.safetensors", ".fingerprints/w.pt", "data/prepared/shapes/w.pt"]
)
def test_user_data_under_an_output_path_is_rejected_before_dvc_deletes_it(project, weights_path):
    weights = project.root / weights_path
    if not weights.exists():
        shutil.copy(project.root / "outputs/shapes/teacher/model.safetensors", weights)
    content = weights.read_bytes()
    project.set({"teacher.weights": weights_path})
    assert "which the pipeline writes over" in run_forked(project, "dvc repro", succeeds=False)
    assert weights.read_bytes() == content

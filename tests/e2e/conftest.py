import os
import shutil
from pathlib import Path

import pytest
from checks import disable_tracking
from filelock import FileLock
from forking import run_forked
from sample_images import write_images
from sandbox import Sandbox

from stillhouse import Project

TRAINING = {"steps": 20, "batch_size": 16, "learning_rate": 0.01}
PROBE_SETTINGS = {
    "prepare": {
        "source": "images",
        "labeled": "../photos/labeled",
        "unlabeled": "../photos/unlabeled",
        "added_labels": "added_labels.csv",
        "size": 32,
        "held_out_share": 0.1,
    },
    "teacher": {
        "model": {"architecture": "frozen", "backbones": [{"architecture": "timm:test_resnet", "size": 32}]},
        "train": "probe",
        "self_training": 1,
    },
    "student": {"architecture": "mlp", "size": 8},
    "supervised_student": {"subsets": ["labeled"], "loss": {"labels": 1}, **TRAINING},
    "distill_hybrid": {"subsets": ["labeled", "unlabeled"], "loss": {"responses": 1, "features": 1}, **TRAINING},
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Order the tests so that one worker builds the shared project while the others run tests that do not need it.

    The short unit tests come last, to balance the workers.
    """
    e2e_items = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    for item in e2e_items:
        item.add_marker(pytest.mark.e2e)
    dependent_items = [item for item in e2e_items if "built_project" in item.fixturenames]
    independent_items = [item for item in e2e_items if item not in dependent_items]
    items[:] = (
        dependent_items[:1]
        + independent_items
        + dependent_items[1:]
        + [item for item in items if item not in e2e_items]
    )


def build_shared_project(tmp_path_factory, name, create_project):
    """Build and commit a project in a directory that all xdist workers share. Returns that directory."""
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / name
    with FileLock(f"{root}.lock"):
        if not root.exists():
            run_forked(create_project(root), "dvc repro", "git add -A && git commit -qm results")
    return root


@pytest.fixture(scope="session")
def built_project(tmp_path_factory):
    """A project after one `dvc repro`. Tests that change anything use `project`."""
    return Sandbox(build_shared_project(tmp_path_factory, "built", lambda root: Sandbox(root).create("shapes")))


def create_probe_project(parent):
    write_images(parent / "photos/labeled", 8, 0)
    write_images(parent / "photos/unlabeled", 20, 1000, labeled=False)
    project = Sandbox(parent / "project").create("images")
    (project.root / "added_labels.csv").touch()
    Project(project.root).set({"datasets.images": PROBE_SETTINGS}).repair()
    return project


@pytest.fixture
def probe_project(tmp_path_factory, tmp_path):
    """A built project with a linear-probe teacher, whose images are in a sibling directory."""
    built_directory = build_shared_project(tmp_path_factory, "probe-built", create_probe_project)
    shutil.copytree(built_directory, tmp_path / "first", symlinks=True)
    return Sandbox(tmp_path / "first/project")


@pytest.fixture
def project(built_project, tmp_path):
    return built_project.copy_to(tmp_path / "project")


@pytest.fixture
def offline_tracking(project):
    """Disables MLflow in `project`, which saves seconds of imports in each `dvc repro`."""
    disable_tracking(project.root, project.root / "stages")
    return project

"""A project with image files and a linear-probe teacher: cloning, relocating, adding labels and sharing runs."""

import re
import shutil
import sqlite3
from contextlib import closing

import mlflow
import numpy as np
from checks import create_mlflow_client, parse_executed_stages
from forking import run_forked
from sandbox import Sandbox

from stillhouse import Project
from stillhouse.data.prepared import PreparedDataset
from stillhouse.files import hash_file
from stillhouse.models.torch_inference import TorchModel


def add_label(project):
    path = Project(project.root).results().label_next["path"][0]
    label = re.search(r"([a-z]+)\d+\.png", path)[1]
    (project.root / "added_labels.csv").write_text(f"path,label\n{path},{label}\n")


def test_a_pulled_and_relocated_clone_reproduces_the_same_bytes(probe_project, tmp_path):
    add_label(probe_project)
    run_forked(probe_project, "dvc repro", f"dvc remote add -d store {tmp_path}/remote", "dvc push")
    probe_project.run("git add -A && git commit -qm labels")
    Sandbox(tmp_path).run("git clone -q first/project second/clone")
    shutil.copytree(tmp_path / "first/photos", tmp_path / "elsewhere/my copy", copy_function=shutil.copyfile)
    clone = Sandbox(tmp_path / "second/clone")

    run_forked(clone, "dvc pull")
    assert "stillhouse relocate" in run_forked(clone, "dvc repro", succeeds=False)
    assert (
        parse_executed_stages(run_forked(clone, f"stillhouse relocate '{tmp_path}/elsewhere/my copy'", "dvc repro"))
        == set()
    )
    assert clone.run("git status --porcelain") == ""

    clone.run("git clean -fdXq -e '!.stillhouse' -e '!.stillhouse/**'")
    output = run_forked(clone, "dvc repro")
    assert "used 1 added label" in output
    assert len(parse_executed_stages(output)) == 7
    for directory in ("outputs", "data/prepared"):
        assert clone.results(directory) == probe_project.results(directory)


def test_an_added_label_stores_neither_the_pixels_nor_the_backbones_again(probe_project):
    root = probe_project.root
    large_files = [
        *root.glob("data/prepared/images/*/images.npy"),
        root / "outputs/images/teacher/backbones.safetensors",
    ]
    hashes = list(map(hash_file, large_files))
    add_label(probe_project)
    assert len(parse_executed_stages(run_forked(probe_project, "dvc repro"))) == 7
    assert list(map(hash_file, large_files)) == hashes
    first, second = root.glob("mlartifacts/**/backbones.safetensors")
    assert first.samefile(second)
    cached_inodes = {file.stat().st_ino for file in root.glob(".dvc/cache/files/md5/*/*")}
    logged_models = [*root.glob("mlartifacts/**/*.onnx"), *root.glob("mlartifacts/**/*.safetensors")]
    assert {file.stat().st_ino for file in logged_models} <= cached_inodes


def test_a_logged_probe_teacher_gives_the_same_logits_as_its_file(probe_project):
    run_forked(probe_project, "sh run-stage.sh publish")
    client = create_mlflow_client(probe_project)
    [logged_model] = client.search_logged_models(
        [client.get_experiment_by_name("images").experiment_id], "name = 'teacher'"
    )
    images = np.asarray(PreparedDataset(probe_project.root / "data/prepared/images").get_images("test"))
    expected = TorchModel(probe_project.root / "outputs/images/teacher/model.safetensors").compute_logits(images)
    logits = mlflow.pyfunc.load_model(logged_model.artifact_location).predict(images.astype(np.float32) / 255)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_shared_tracking_store_receives_no_image_or_source_path(probe_project, tmp_path):
    shutil.rmtree(probe_project.root / "mlartifacts")
    probe_project.environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/shared.db"
    run_forked(probe_project, "sh run-stage.sh publish")
    with closing(sqlite3.connect(tmp_path / "shared.db")) as connection:
        tables = ("params", "tags", "logged_model_tags", "logged_model_params")
        stored_contents = [str(connection.execute(f"SELECT * FROM {table}").fetchall()).encode() for table in tables]
    files = [file for file in probe_project.root.glob("mlartifacts/**/*") if file.is_file()]
    assert b"distill_hybrid" in stored_contents[1]
    assert {"recall.csv", "settings.yaml"} <= {file.name for file in files}
    stored_contents += [file.read_bytes() for file in files if file.name != "MLmodel"]  # which names its own location
    for private_path in ("photos/", "red0.png", "first/project", "/src/stillhouse"):
        assert not any(private_path.encode() in content for content in stored_contents), private_path

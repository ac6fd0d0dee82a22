"""Inputs that DVC does not track: an edit of each makes exactly the stages that read it stale."""

import json
from functools import partial
from pathlib import Path

import onnx
import pytest
from onnx_teachers import save_color_teacher
from sample_images import write_images

import stillhouse
from stillhouse.config.providers import list_provider_modules
from stillhouse.errors import UserError
from stillhouse.files import write_atomic
from stillhouse.hub import read_hub_lock
from stillhouse.models.classifier import Classifier
from stillhouse.pipeline.code_hash import PACKAGE_DIRECTORY, hash_stage_code
from stillhouse.pipeline.fingerprints import compute_fingerprint
from stillhouse.pipeline.graph import build_stage_graph
from stillhouse.pipeline.hub_revisions import lock_hub_revisions

STUDENTS = {"supervised_student", "distill_hybrid"}
CUSTOM_MODULE_SOURCE = """
import importlib, json, pathlib, sys
sys.path.insert(0, "../shared_code")
blocks = importlib.import_module("blocks")

class Net:
    def __init__(self):
        self.config = json.loads(pathlib.Path("../shared_code/widths.json").read_text())

    def forward(self):
        from . import late
        late.load_natively("native.safetensors")
"""


@pytest.fixture
def project(working_directory, monkeypatch):
    write_images(working_directory / "labeled", 3, 0)
    project = stillhouse.init("project", labeled="labeled", student="cnn")
    monkeypatch.chdir(project.root)
    return project.set({"datasets.images.teacher": {"model": {"architecture": "mlp"}}})


def compute_fingerprints(project):
    params = project.params
    stages = build_stage_graph("images", params.get_dataset("images"))
    return {name: compute_fingerprint(project.layout, params, "images", node) for name, node in stages.items()}


def find_stale_stages(project, edit):
    before = compute_fingerprints(project)
    edit()
    return {name for name, parts in compute_fingerprints(project).items() if parts != before[name]}


def append_text(path, text=" "):
    with Path(path).open("a") as file:
        file.write(text)


@pytest.mark.parametrize("name", ["weights.bin", "config.json", "preprocessor_config.json"])
def test_onnx_side_files_invalidate_the_teacher(project, name):
    path = Path("../teacher/t.onnx")
    save_color_teacher(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    project.set({"datasets.images.teacher": {"model": {"architecture": f"onnx:{path}"}, "train": "none"}})
    assert find_stale_stages(project, lambda: append_text(path.with_name(name))) == {"teacher"}
    assert find_stale_stages(project, lambda: append_text(path.with_name("notes.txt"))) == set()


@pytest.mark.parametrize(("key", "expected"), [("teacher.model", {"teacher"}), ("student", STUDENTS)])
@pytest.mark.parametrize("arguments", [{"checkpoint_path": "w.pt"}, {"pretrained_cfg_overlay": {"file": "w.pt"}}])
def test_a_file_in_model_arguments_invalidates_its_stages(project, key, expected, arguments):
    append_text("w.pt")
    project.set({f"datasets.images.{key}": {"architecture": "timm:test_resnet", "arguments": arguments}})
    assert find_stale_stages(project, lambda: append_text("w.pt")) == expected


def test_a_file_of_the_fine_tuned_candidate_invalidates_the_teacher(project):
    append_text("w.pt")
    frozen = {"architecture": "frozen", "backbones": [{"architecture": "timm:test_resnet", "size": 32}]}
    fine_tuned = {
        "model": {"architecture": "timm:test_resnet", "arguments": {"checkpoint_path": "w.pt"}},
        "train": "all",
    }
    project.set(
        {"datasets.images.teacher": {"model": frozen, "train": "probe", "selection": {"fine_tuned": fine_tuned}}}
    )
    assert find_stale_stages(project, lambda: append_text("w.pt")) == {"teacher"}


def test_a_nested_file_of_a_directory_in_model_arguments_invalidates_the_teacher(project):
    write_atomic(Path("assets/v1/nested/w.bin"), "")
    model = {"architecture": "timm:test_resnet", "arguments": {"cache_dir": "assets/v1"}}
    project.set({"datasets.images.teacher.model": model})
    assert find_stale_stages(project, lambda: append_text("assets/v1/nested/w.bin")) == {"teacher"}


@pytest.mark.slow
def test_user_modules_outside_the_project_invalidate_the_teacher(project, working_directory, monkeypatch):
    files = {
        "shared_code/blocks.py": "",
        "shared_code/widths.json": "[1]",
        "elsewhere/nets/mine.py": CUSTOM_MODULE_SOURCE,
        "elsewhere/nets/late.py": "",
        "elsewhere/nets/native.safetensors": "",
    }
    for name, text in files.items():
        write_atomic(working_directory / name, text)
    monkeypatch.setenv("PYTHONPATH", str(working_directory / "elsewhere"), prepend=":")
    project.set({"datasets.images.teacher.model": {"architecture": "nets.mine:Net"}})
    assert find_stale_stages(project, lambda: append_text("../shared_code/other.py")) == set()
    for name in files:
        text = "\nWIDTH = 2" if name.endswith(".py") else " "
        assert find_stale_stages(project, partial(append_text, working_directory / name, text)) == {"teacher"}


@pytest.mark.slow
def test_a_function_level_import_invalidates_the_teacher(project):
    write_atomic(Path("nets/mine.py"), "def forward():\n    from . import late\n\nNet = dict")
    project.set({"datasets.images.teacher.model": {"architecture": "nets.mine:Net"}})
    assert find_stale_stages(project, lambda: append_text("nets/late.py", "WIDTH = 2")) == {"teacher"}


@pytest.mark.parametrize("changes", [{"bit_depth": 12}, {"crop_from": 20}])
def test_decoding_settings_invalidate_every_stage_that_writes_a_model(project, changes):
    changes = {f"datasets.images.prepare.{key}": value for key, value in changes.items()}
    assert find_stale_stages(project, lambda: project.set(changes)) == {"prepare", "teacher", *STUDENTS, "export"}


def test_provider_modules_are_hashed_for_every_stage_except_prepare(project):
    provider_files = {PACKAGE_DIRECTORY.parent / f"{module.replace('.', '/')}.py" for module in list_provider_modules()}
    for name, node in build_stage_graph("images", project.params.get_dataset("images")).items():
        hashed_files = hash_stage_code(node.script, node.modules, True).keys()
        assert provider_files & hashed_files == (set() if name == "prepare" else provider_files), name


def test_hub_revisions_are_resolved_once_and_then_used(project, monkeypatch):
    requests = []

    def download_file(repository, filename, revision):
        requests.append((repository, revision))
        return f"cache/snapshots/commit{len(requests)}/{filename}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    student = {"architecture": "timm:test_resnet.r160_in1k", "pretrained": True}
    project.set({"datasets.images.student": student, "datasets.images.teacher.model.architecture": "hf:me/mine@v2"})
    for _ in range(2):
        lock_hub_revisions(project.layout, project.params)
    assert requests == [("me/mine", "v2"), ("timm/test_resnet.r160_in1k", None)]

    lock = read_hub_lock(project.layout)
    lock[student["architecture"]]["revision"] = "other"
    assert find_stale_stages(project, lambda: project.layout.hub_lock_path.write_text(json.dumps(lock))) == STUDENTS

    def refuse_download(*arguments, revision, **options):
        raise OSError(f"no {revision}")

    for name in ("timm.models._hub.hf_hub_download", "transformers.AutoConfig.from_pretrained"):
        monkeypatch.setattr(name, refuse_download)
    settings = project.params.get_dataset("images")
    for model, revision in ((settings.student, "other"), (settings.teacher.model, "commit1")):
        with pytest.raises(UserError, match=f"no {revision}"):
            Classifier(model, [3, 20, 20], "abc")

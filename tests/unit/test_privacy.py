from pathlib import Path

import pytest
from sandbox import TINY

from stillhouse.config import TeacherConfig, TrackingConfig, load_params
from stillhouse.hub import disable_hub_telemetry
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.data_protection import resolve_data_paths
from stillhouse.tracking import privacy, sync


def create_frozen_teacher(backbone):
    return {"model": {"architecture": "frozen", "backbones": [{"architecture": backbone}]}, "train": "probe"}


def create_selecting_teacher(architecture):
    return create_frozen_teacher("timm:test_vit") | {
        "selection": {"fine_tuned": {"model": {"architecture": architecture}}}
    }


@pytest.fixture
def remote_store(monkeypatch):
    monkeypatch.setattr(privacy, "get_remote_uri", lambda: "http://127.0.0.1:1")


@pytest.mark.usefixtures("remote_store")
@pytest.mark.parametrize(
    ("teacher", "is_uploaded"),
    [
        (create_frozen_teacher("timm:test_vit"), True),
        (create_frozen_teacher("hf:mine"), False),
        (create_frozen_teacher("hf:google/siglip-base-patch16-224"), True),
        (create_selecting_teacher("timm:resnet18"), True),
        (create_selecting_teacher("timm:hf-hub:me/mine"), False),
        (create_frozen_teacher("timm:hf-hub:me/mine"), False),
        ({"model": {"architecture": "onnx:mine.onnx"}}, False),
        ({"model": {"architecture": "mine:Net"}}, False),
        ({"model": {"architecture": "mlp"}, "weights": "mine.pt"}, False),
        ({"model": {"architecture": "timm:resnet18", "arguments": {"checkpoint_path": "mine.pt"}}}, False),
    ],
)
def test_weights_that_may_be_private_reach_a_server_only_on_request(teacher, is_uploaded):
    record = {"stage": "teacher", "settings": {"teacher": teacher}}
    for file in map(Path, ("model.safetensors", "backbones.safetensors")):
        assert privacy.may_upload(TrackingConfig(), record, file) == is_uploaded
        assert privacy.may_upload(TrackingConfig(upload_own_weights=True), record, file)


@pytest.mark.usefixtures("remote_store")
@pytest.mark.parametrize(("arguments", "is_uploaded"), [({}, True), ({"checkpoint_path": "mine.pt"}, False)])
def test_an_exported_student_that_starts_from_private_weights_is_uploaded_only_on_request(arguments, is_uploaded):
    model = {"architecture": "timm:resnet18", "arguments": arguments}
    for settings in ({"student": model, "wide": {"model": None}}, {"student": None, "wide": {"model": model}}):
        record = {"stage": "export", "settings": {"export": {}, "repeats": 1, **settings}}
        assert privacy.may_upload(TrackingConfig(), record, Path("student.int8.onnx")) == is_uploaded
        assert privacy.may_upload(TrackingConfig(upload_own_weights=True), record, Path("student.onnx"))


@pytest.mark.usefixtures("remote_store")
def test_a_local_directory_that_looks_like_a_repository_is_redacted():
    record = {"settings": {"teacher": {"model": {"architecture": "hf:clients/acme"}}}}
    assert "acme" in str(privacy.redact_record(record))
    assert "acme" not in str(privacy.redact_record(record | {"fingerprint": {"model files": "0"}}))


@pytest.mark.usefixtures("remote_store")
def test_paths_are_redacted_and_other_settings_are_unchanged():
    teacher = {"model": {"architecture": "onnx:/home/me/t.onnx"}, "classes": ["T-shirt/top"], "train": "none"}
    settings = {"prepare": {"labeled": "photos", "test": None, "size": [8, 8]}, "teacher": teacher}
    assert privacy.redact_record({"settings": settings})["settings"] == {
        "prepare": {"labeled": "(private)", "test": None, "size": [8, 8]},
        "teacher": teacher | {"model": {"architecture": "onnx:(private)"}},
    }


def test_the_hub_gets_no_telemetry_and_no_request_for_a_conversion():
    from huggingface_hub.utils import build_hf_headers
    from transformers.utils import is_env_variable_true

    with disable_hub_telemetry():
        assert "torch" not in build_hf_headers(token=False)["user-agent"]
        assert is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION")
    assert not is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION")


def test_a_backbone_directory_is_listed_as_user_data(working_directory):
    (working_directory / "mine").mkdir()
    params = load_params(TINY)
    teacher = TeacherConfig(**create_frozen_teacher("hf:mine"))
    shapes = params.get_dataset("shapes").model_copy(update={"teacher": teacher})
    params = params.model_copy(update={"datasets": {"shapes": shapes}})
    data_paths = resolve_data_paths(ProjectLayout(working_directory, working_directory), params)
    assert list(data_paths.values()) == [working_directory / "mine"]


def test_credentials_and_queries_are_removed_from_messages(monkeypatch):
    monkeypatch.setattr(sync, "get_remote_uri", lambda: "https://user:secret@tracking.invalid")
    message = "https://user:secret@tracking.invalid/api?token=1 rejected secret; see s3://key@bucket/log"
    assert sync.remove_credentials(message) == "https://tracking.invalid/api rejected ***; see s3://bucket/log"

import json
from types import SimpleNamespace

import pytest
from sandbox import TINY

from stillhouse import progress
from stillhouse.config import ComputeConfig, ModelConfig, TeacherConfig, load_params
from stillhouse.models.classifier import Classifier
from stillhouse.pipeline import dvc_repro
from stillhouse.pipeline.time_estimates import select_stages
from stillhouse.teacher.finetuning import fit_all_layers
from stillhouse.training.trainer import Trainer


@pytest.mark.parametrize("is_supervised", [False, True])
def test_training_has_a_named_bar_counted_in_images(data, monkeypatch, capsys, is_supervised):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    if is_supervised:
        monkeypatch.setenv(progress.SUPERVISED_VARIABLE, "1")
    settings = TeacherConfig(model=ModelConfig(architecture="mlp"), epochs=3, batch_size=20)
    trainer = Trainer(data, ComputeConfig(device="cpu"), title="teacher@shapes")
    fit_all_layers(trainer, Classifier(settings.model, data.shape, data.classes), settings, 0)
    output = capsys.readouterr().err
    if is_supervised:
        events = [json.loads(line.removeprefix(progress.EVENT_PREFIX)) for line in output.splitlines()]
        counts = {event["title"]: (event["count"], event["total"]) for event in events}
        assert (counts["teacher@shapes"], counts["teacher@shapes on test"]) == ((180, 180), (60, 60))
    else:
        assert "teacher@shapes: 100%" in output and "180/180" in output and " images/s" in output


def test_the_time_left_is_scaled_by_finished_stages_and_follows_the_bar_rate(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(dvc_repro, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = dvc_repro.RunDisplay(stage_count=3, quiet=False)
    display.pending_seconds = {"a": 540, "b": 300, "c": 300}
    display.start_stage("a")
    clock.now = 1140  # twice the estimate, with the prior
    display.start_stage("b")
    display.update_bar("training", count=1000, total=4000, rate=10)
    assert capsys.readouterr().out.splitlines() == [
        "stage 1 of 3: a, about 19 min left",
        "stage 2 of 3: b, about 20 min left",
        "  training: 1,000/4,000 images, 10/s; about 15 min left",
    ]


def test_training_a_patch_network_does_not_inflate_the_other_estimates(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(dvc_repro, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = dvc_repro.RunDisplay(stage_count=2, quiet=False)
    display.pending_seconds = {"small_objects@images": 10, "teacher@images": 300}
    display.start_stage("small_objects@images")
    clock.now = 600
    display.start_stage("teacher@images")
    assert capsys.readouterr().out.endswith("teacher@images, about 5 min left\n")


def test_a_target_selects_its_upstream_stages():
    selected = select_stages(load_params(TINY), ["score", "baseline_student@shapes"])
    assert list(selected) == [f"{name}@shapes" for name in ("prepare", "teacher", "score", "baseline_student")]

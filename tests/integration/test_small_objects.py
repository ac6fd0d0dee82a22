"""The search for small objects, from `init` to the report, with a tiny untrained network."""

import csv

import numpy as np
import pytest
from PIL import Image
from sample_images import create_scene
from teachers import check, run_stages

import stillhouse
from stillhouse.models.serialization import load_model
from stillhouse.small_objects import patch_head
from stillhouse.teacher.patch_store import PatchStore

NETWORK = {"architecture": "timm:test_efficientnet", "patch_layer": "blocks.2.0"}
BLIND_BACKBONE = {"architecture": "timm:test_resnet", "size": 4, "mean": [0], "std": [1e30]}


def write_scenes(directory, count, first_seed, draw_object, side=160, labeled=True):
    """Grey scenes, every second of which `draw_object` changes in place."""
    for seed in range(first_seed, first_seed + count):
        pixels = np.array(create_scene(seed, side).convert("L").convert("RGB")) // 2 + 64
        if seed % 2:
            draw_object(pixels, *np.random.default_rng(seed).integers(0, side - 10, 2))
        path = directory / (("empty", "object")[seed % 2] if labeled else "") / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=1)


def draw_red_square(pixels, top, left):
    pixels[top : top + 10, left : left + 10] = (255, 0, 0)


def tint_everything(pixels, top, left):
    pixels[..., 0] = 255


def draw_fine_stripes(pixels, top, left):
    """They average out when the image is halved."""
    pixels[:, ::2] += 60
    pixels[:, 1::2] -= 60


@pytest.fixture(autouse=True)
def shorten_head_training(monkeypatch):
    monkeypatch.setattr(patch_head, "STEP_COUNT", 40)


def create_project(directory, draw_object, side=160, **options):
    write_scenes(directory / "labeled", 56, 0, draw_object, side)
    write_scenes(directory / "unlabeled", 12, 100, draw_object, side, labeled=False)
    write_scenes(directory / "test", 20, 200, draw_object, side)
    project = stillhouse.init(
        "project", labeled="labeled", unlabeled="unlabeled", test="test", effort="quick", **options
    )
    settings = {
        "small_objects.model": NETWORK,
        "small_objects.whole_size": 64,
        "small_objects.steps": 4,
        "small_objects.batch_size": 4,
        "teacher.model": {"architecture": "frozen", "backbones": [BLIND_BACKBONE]},
        **{f"{name}.patch_steps": 2 for name in ("supervised_student", "distill_hybrid")},
    }
    return project.set({f"datasets.images.{key}": value for key, value in settings.items()})


def read_trials(project):
    return list(csv.DictReader((project.root / "outputs/images/small_objects/trials.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_patch_network_finds_a_small_object_and_ships(working_directory):
    project = create_project(working_directory, draw_red_square)
    check(project)
    metrics = run_stages(project, "prepare", "small_objects")
    assert metrics["patches_accuracy"] > metrics["whole_accuracy"] + 0.1

    metrics = run_stages(project, "teacher", "score", "supervised_student", "distill_hybrid", "export")
    assert metrics["shipped_test_accuracy"] >= 0.9
    for name in ("teacher", "supervised_student", "distill_hybrid"):
        model = load_model(project.root / "outputs/images" / name / "model.safetensors")
        has_weights = model.net.head.classifier.weight.flatten(1).any(1)
        assert dict(zip(model.classes, has_weights.tolist(), strict=True)) == {"empty": False, "object": True}
    run_stages(project, "report")


@pytest.mark.slow
def test_a_label_that_the_whole_image_shows_needs_no_patch_network(working_directory):
    project = create_project(working_directory, tint_everything)
    run_stages(project, "prepare", "small_objects")
    assert [trial["pooling"] for trial in read_trials(project)] == ["whole"]
    assert PatchStore(project.root / "outputs/images/small_objects").read_info() is None


@pytest.mark.slow
def test_detail_that_only_the_files_have_gives_a_gain_from_more_pixels(working_directory):
    project = create_project(working_directory, draw_fine_stripes).set({"datasets.images.prepare.size": 80})
    run_stages(project, "prepare", "small_objects")
    gains = {(trial["pooling"], trial["height"]): trial["gain"] for trial in read_trials(project)}
    assert gains["whole", "64"] == gains["patches", "80"] == ""
    assert float(gains["patches", "160"]) > 0.2

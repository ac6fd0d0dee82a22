"""`stillhouse explain`, with a linear model whose evidence is known, and with the stored models."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from linear_models import write_linear_model
from multilabel_models import write_stripe_images, write_stripe_model
from PIL import Image
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from stillhouse.errors import UserError
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.monitoring.heat_maps import compute_heat_map, draw_heat_map

STORED = Path(__file__).parents[1] / "stored"
HEIGHT, WIDTH = 40, 60
LEFT_PATCH, RIGHT_PATCH, IGNORED_PATCH = np.s_[24:32, 6:18], np.s_[4:12, 42:54], np.s_[4:12, 6:18]


@pytest.fixture(autouse=True)
def image_and_model(working_directory):
    """Each class responds to one of three bright patches. The logits are so far apart that probabilities saturate."""
    weights = {"left": np.zeros((3, HEIGHT, WIDTH)), "right": np.zeros((3, HEIGHT, WIDTH))}
    weights["left"][:, *LEFT_PATCH] = 2
    weights["right"][:, *RIGHT_PATCH] = 0.2
    write_linear_model("model.onnx", weights)
    pixels = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
    for patch in (LEFT_PATCH, RIGHT_PATCH, IGNORED_PATCH):
        pixels[patch] = 250
    Path("photos").mkdir()
    Image.fromarray(pixels).save("photos/a.png")


def is_peak_inside(heat_map, patch):
    return heat_map[patch].max() == heat_map.max() > 0


def test_the_map_marks_the_evidence_for_and_against_the_class():
    [result] = stillhouse.explain("model.onnx", "photos/a.png")
    assert (result.label, result.confidence, result.output_path) == ("left", 1, None)
    assert is_peak_inside(result.heat_map, LEFT_PATCH)
    assert is_peak_inside(-result.heat_map, RIGHT_PATCH)
    assert np.abs(result.heat_map[IGNORED_PATCH]).max() < 0.05 * result.heat_map.max()

    [other] = stillhouse.explain("model.onnx", Image.open("photos/a.png"), label="right")
    assert (other.label, other.confidence) == ("right", pytest.approx(0))
    assert is_peak_inside(other.heat_map, RIGHT_PATCH)


def test_the_command_draws_the_model_input_beside_the_map():
    output = CliRunner().invoke(app, ["explain", "model.onnx", "photos", "--output", "maps/new"]).stdout
    [row] = csv.DictReader(output.splitlines())
    assert list(row.values()) == ["photos/a.png", "left", "1.0000", "maps/new/a.heat-map.png"]
    figure = np.asarray(Image.open(row["heat_map"]))[8 : 8 + 6 * HEIGHT : 6]  # margins of 8, and a scale of 6
    assert np.array_equal(figure[:, 8 : 8 + 6 * WIDTH : 6], Image.open("photos/a.png"))
    assert is_peak_inside(figure[:, 16 + 6 * WIDTH : -8 : 6].sum(2), LEFT_PATCH)


def test_no_file_is_overwritten_and_earlier_figures_are_not_explained():
    Path("photos/other").mkdir()
    Image.open("photos/a.png").save("photos/other/a.bmp")
    names = [item.output_path.name for _ in range(2) for item in stillhouse.explain("model.onnx", "photos", "photos")]
    assert names == ["a.heat-map.png", "a-2.heat-map.png", "a-3.heat-map.png", "a-4.heat-map.png"]
    named_figures = ["photos/a.heat-map.png", Image.open("photos/a-2.heat-map.png")]
    assert len(stillhouse.explain("model.onnx", named_figures)) == 2


def test_a_multi_label_model_explains_each_predicted_class_or_else_the_most_probable():
    write_stripe_model("stripes.onnx", classes=["blue", "../green", "red"], is_guarded=False)
    paths, labels = write_stripe_images("stripes", 20)
    both, empty = paths[labels.index(["green", "red"])], paths[labels.index([])]
    green, red, absent = stillhouse.explain("stripes.onnx", [both, empty], "maps")
    assert green.output_path == Path(f"maps/{both.stem}._green.heat-map.png")
    assert is_peak_inside(green.heat_map, np.s_[8:16]) and is_peak_inside(red.heat_map, np.s_[16:])
    assert [item.is_predicted for item in (green, red, absent)] == [True, True, False]
    assert absent.confidence == stillhouse.load("stripes.onnx").predict(empty).filter(like="probability").max(axis=None)


def test_invalid_arguments_name_their_cause():
    with pytest.raises(UserError, match=r"label='up' .* classes: left, right"):
        stillhouse.explain("model.onnx", "photos", label="up")
    with pytest.raises(UserError, match=r"model.onnx is not a directory"):
        stillhouse.explain("model.onnx", "photos", "model.onnx")
    Path("photos/0.jpg").write_text("not an image")
    with pytest.raises(UserError, match=r"photos/0.jpg: not an image"):
        stillhouse.explain("model.onnx", "photos", "maps")
    assert Path("maps/a.heat-map.png").exists()


def test_the_damping_of_an_unfamiliar_image_does_not_change_its_map():
    path = Path(shutil.copy(STORED / "format1/student.onnx", "guarded.onnx"))
    [original] = stillhouse.explain(path, "photos")
    dark_images = np.random.default_rng(0).integers(0, 20, (200, 1, 16, 16), np.uint8)
    add_unfamiliarity_guard(path, dark_images[:150], dark_images[150:])
    [guarded] = stillhouse.explain(path, "photos")
    assert (original.is_unfamiliar, guarded.is_unfamiliar) == (False, True)
    assert guarded.confidence < original.confidence
    assert np.allclose(guarded.heat_map, original.heat_map, atol=1e-4)


def test_a_nearly_flat_map_is_not_amplified():
    pixels, ramp = np.zeros((1, 8, 8), np.uint8), np.linspace(0, 1, 64).reshape(8, 8)
    faint, strong = (np.ptp(draw_heat_map(pixels, scale * ramp).convert("L")) for scale in (0.01, 1))
    assert faint < strong / 10


@pytest.mark.parametrize("name", ["format1", "format1-cnn"])
def test_blanking_the_hottest_fifth_lowers_the_probability_twice_as_much_as_random_pixels(name):
    model = OnnxModel(STORED / name / "student.onnx")
    rng = np.random.default_rng(0)
    drops = []
    for image in np.load(STORED / name / "images.npy"):
        class_index = model.compute_logits(image[None]).argmax()
        heat_map = compute_heat_map(model, image, class_index)
        hottest = heat_map > np.quantile(heat_map, 0.8)
        masks = [hottest, *(rng.permutation(hottest.ravel()).reshape(hottest.shape) for _ in range(50))]
        logits = model.compute_logits(np.stack([image, *(np.where(mask, 0, image) for mask in masks)]))
        original, *blanked = model.metadata.task.compute_probabilities(logits)[:, class_index]
        drops.append([original - blanked[0], original - np.mean(blanked[1:])])
    hottest_drop, random_drop = np.mean(drops, 0)
    assert hottest_drop > 2 * abs(random_drop)


@pytest.mark.parametrize(
    "path",
    sorted(STORED.glob("**/student/*.*[xs]")) + sorted(STORED.glob("format*/*.onnx")),
    ids=lambda path: path.name,
)
def test_every_stored_student_explains_its_own_prediction(path):
    predictor = stillhouse.load(path)
    [result] = stillhouse.explain(path, "photos", "maps")
    assert result.label == predictor.predict("photos")["label"][0]
    assert list(result.pixels.shape) == predictor.model.shape == [len(result.pixels), *result.heat_map.shape]
    assert np.ptp(result.heat_map) > 0

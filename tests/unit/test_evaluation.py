"""`stillhouse evaluate`, with linear models of red, green and blue images."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from linear_models import write_color_model
from sample_images import COLORS, create_color_image, save_image, write_images
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from stillhouse.errors import UserError
from stillhouse.evaluation.comparison import compare_outcomes
from stillhouse.monitoring.evaluation_results import Confusion

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def model_files(working_directory):
    """30 images in `new`. good.onnx classifies them all correctly, and bad.onnx predicts green for the red ones."""
    write_images(working_directory / "new", 10, 0)
    write_color_model("good.onnx", {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)})
    write_color_model("bad.onnx", {"blue": (0, 0, 1), "green": (1, 1, 0), "red": (0, 0, 0)}, side=12)


def run_command(arguments):
    return CliRunner().invoke(app, ["evaluate", *arguments.split()], catch_exceptions=False)


def write_label_file(path, columns, format_row):
    images = sorted(Path("new").glob("*/*.png"))
    Path(path).write_text("\n".join([columns, *map(format_row, images)]))


def test_models_with_different_class_orders_and_sizes_are_compared_by_name():
    good, bad = json.loads(run_command("good.onnx bad.onnx --labeled new --json").stdout)
    assert (good["model"], good["accuracy"], good["high"], good["comparison"]) == ("good.onnx", 1, 1, None)
    assert bad["accuracy"] == pytest.approx(2 / 3)
    assert (bad["low"], bad["high"]) == pytest.approx((0.4837, 0.8104), abs=1e-3)  # Agresti and Coull's, for 20 of 30
    assert {row["label"]: row["recall"] for row in bad["recall"]} == {"blue": 1, "green": 1, "red": 0}
    assert bad["confusions"] == [{"label": "red", "prediction": "green", "image_count": 10}]
    assert (bad["comparison"]["verdict"], bad["comparison"]["difference"]) == ("worse", pytest.approx(-1 / 3))
    assert bad["changed"] == [
        {"path": f"new/red/red{index}.png", "label": "red", "before": "red", "after": "green"} for index in range(10)
    ]


def test_only_a_significantly_worse_later_model_fails_the_command():
    result = run_command("good.onnx bad.onnx --labeled new --fail-if-worse")
    assert result.exit_code == 3
    assert "10 from right to wrong and 0 from wrong to right" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("bad.onnx is worse than good.onnx (-33.3 points of accuracy")
    assert run_command("good.onnx bad.onnx --labeled new").exit_code == 0
    assert run_command("bad.onnx good.onnx --labeled new --fail-if-worse").exit_code == 0
    with pytest.raises(UserError, match="two or more models"):
        run_command("bad.onnx --labeled new --fail-if-worse")

    for index in range(2, 10):
        for color in COLORS:
            Path(f"new/{color}/{color}{index}.png").unlink()
    result = run_command("good.onnx bad.onnx --labeled new --fail-if-worse")
    assert (result.exit_code, "not distinguishable from" in result.stdout) == (0, True)


def test_label_files_and_nested_directories_give_the_result_of_class_directories():
    [expected] = stillhouse.evaluate("bad.onnx", "new")
    write_label_file("labels.csv", "file;class", lambda path: f"{path};{path.parent.name}")
    assert stillhouse.evaluate("bad.onnx", "labels.csv") == [expected]

    write_label_file("capitals.csv", "a,b,c", lambda path: f"{path.stem},x,{path.parent.name.title()}")
    [result] = stillhouse.evaluate("bad.onnx", "capitals.csv", image_folder="new", path_column="a", label_column="c")
    assert result.confusions == [Confusion("Red", "Green", 10)]

    for color, parent in (("red", "warm"), ("green", "cool"), ("blue", "cool")):
        shutil.copytree(f"new/{color}", f"nested/{parent}/{color}")
    assert stillhouse.evaluate("bad.onnx", "nested")[0].recall == expected.recall


def test_split_images_are_evaluated_on_their_test_subset():
    for name, count in (("train", 3), ("valid", 2), ("test", 1)):
        write_images(Path("split", name), count, first_seed=10 * count)
    results = [stillhouse.evaluate("good.onnx", "split", subset=subset)[0] for subset in (None, "val", "train")]
    assert [(result.subset, result.image_count) for result in results] == [("test", 3), ("val", 6), ("train", 9)]

    shutil.rmtree("split/train")
    assert stillhouse.evaluate("good.onnx", "split")[0].image_count == 3

    write_label_file("test.csv", "path,label,split", lambda path: f"{path},{path.parent.name},test")
    assert stillhouse.evaluate("good.onnx", "test.csv")[0].image_count == 30
    with pytest.raises(UserError, match=r"subset='val' .* must be one of those in `labeled`: test"):
        stillhouse.evaluate("good.onnx", "test.csv", subset="val")


def test_a_label_that_a_model_lacks_counts_as_its_error(capsys):
    write_color_model("two.onnx", {"green": (0, 1, 0), "blue": (0, 0, 1)})
    two, good = stillhouse.evaluate(["two.onnx", "good.onnx"], "new")
    assert (two.correct_count, good.correct_count, good.comparison.verdict) == (20, 30, "better")
    assert capsys.readouterr().err.endswith("count as its errors:\n  red: 10 images\n")

    write_color_model("other.onnx", {"cat": (0, 1, 0), "dog": (0, 0, 1)})
    with pytest.raises(UserError, match=r"no label is among the classes of other.onnx \(cat, dog\)"):
        stillhouse.evaluate("other.onnx", "new")


def test_a_class_may_have_no_images():
    for path in Path("new/green").iterdir():
        path.unlink()
    [result] = stillhouse.evaluate("bad.onnx", "new")
    assert (result.balanced_accuracy, [row.label for row in result.recall]) == (0.5, ["blue", "red"])


def test_unreadable_files_and_duplicates_are_left_out(capsys):
    Path("new/red/broken.jpg").write_text("not an image")
    save_image(create_color_image("blue", 0), Path("new/blue/copy.bmp"))
    shutil.copy("new/green/green0.png", "new/red/mislabelled.png")
    [result] = stillhouse.evaluate("good.onnx", "new")
    assert (result.image_count, result.correct_count) == (29, 29)
    assert {Path(path).stem for path in result.left_out} == {"broken", "copy", "green0", "mislabelled"}
    assert "1 of 33 images cannot be read" in capsys.readouterr().err

    for path in Path("new").glob("*/*"):
        path.write_text("not an image")
    with pytest.raises(UserError, match="no image is left"):
        stillhouse.evaluate("good.onnx", "new")


def test_groups_widen_the_interval():
    write_label_file("groups.csv", "path,label,group", lambda path: f"{path},{path.parent.name},{path.stem[-1]}")
    plain, grouped = (stillhouse.evaluate("bad.onnx", labeled)[0] for labeled in ("new", "groups.csv"))
    assert grouped.high - grouped.low == pytest.approx(3**0.5 * (plain.high - plain.low))


def test_imbalanced_labels_are_compared_by_balanced_accuracy_unless_that_hides_a_loss():
    rows = np.arange(1000)
    labels = (rows >= 950).astype(int)
    majority_only = compare_outcomes(labels == 0, rows >= 100, labels, rows)
    assert (majority_only.measure, majority_only.verdict) == ("balanced_accuracy", "worse")
    assert compare_outcomes(rows >= 100, labels == 0, labels, rows).verdict == "better"

    one_rare_image = compare_outcomes(rows >= 200, rows >= 0, (rows == 999).astype(int), rows)
    assert (one_rare_image.measure, one_rare_image.verdict) == ("accuracy", "worse")


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("photo_models/*/student/student*.onnx")), ids=lambda path: path.name
)
def test_stored_models_get_the_accuracy_of_their_predictions(path):
    predictions = stillhouse.load(path).predict("new")
    expected = np.mean([Path(row.path).parent.name == row.label for row in predictions.itertuples()])
    assert stillhouse.evaluate(path, "new")[0].accuracy == pytest.approx(expected)


@pytest.mark.slow
def test_evaluation_imports_only_the_libraries_of_the_light_install():
    script = "import sys, stillhouse; stillhouse.evaluate(['good.onnx', 'bad.onnx'], 'new'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "onnxruntime" in modules
    assert not {"torch", "scipy", "cv2", "pandas", "safetensors", "onnx", "mlflow", "dvc", "filelock"} & set(modules)


def test_class_names_that_the_prepare_stage_escaped_are_restored():
    write_color_model("signs.onnx", {"+red": (1, 0, 0), "+green": (0, 1, 0), "+blue": (0, 0, 1)})
    subsets = itertools.cycle(["labeled", "test"])
    write_label_file("files.csv", "path,subset,label", lambda path: f"{path},{next(subsets)},'+{path.parent.name}")
    assert stillhouse.evaluate("signs.onnx", "files.csv")[0].accuracy == 1

import csv
import io
import shutil

import numpy as np
import pytest
from label_forms import (
    create_voc_files,
    create_yolo_files,
    format_cells,
    format_coco,
    format_one_hot,
    format_rows,
    list_classes,
    write_files,
)
from sample_images import create_color_image
from teachers import run_stages

import stillhouse
from stillhouse.config import ImagesConfig
from stillhouse.data.overview import iter_class_warnings
from stillhouse.data.prepared import LABELED_SUBSETS, NEGATIVES, PreparedDataset
from stillhouse.data.sources import images
from stillhouse.errors import UserError
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.fingerprints import hash_images
from stillhouse.scaffold.task_detection import detect_multilabel

LABEL_SETS = [["cat"], ["hot dog", "cat"], [], ["hot dog"]]
LABELS = {f"{index:02}.png": LABEL_SETS[index % 4] + ["rare"] * (index in (0, 1, 3)) for index in range(20)}
CLASSES = list_classes(LABELS)


def encode_image(name):
    file = io.BytesIO()
    create_color_image("red", int(name[:2]), (8, 8)).save(file, "png")
    return file.getvalue()


def create_images(names, directory="images"):
    return {f"{directory}/{name}": encode_image(name) for name in names}


def create_class_directories(labels):
    return {f"{name}/{image}": encode_image(image) for image, names in labels.items() for name in names or ["(none)"]}


def create_settings(labeled="set", **settings):
    return ImagesConfig(source="images", labeled=labeled, size=8, **settings)


def prepare_dataset(root, **settings):
    data = PreparedDataset(root / "prepared")
    return data, images.prepare_dataset(create_settings(**settings), data, root, is_multilabel=True)


def read_prepared_labels(data):
    """Return the subset and the classes of each prepared image, by the file name that its pixels identify."""
    names = {np.asarray(create_color_image("red", index, (8, 8))).tobytes(): f"{index:02}.png" for index in range(40)}
    return {
        names[pixels.transpose(1, 2, 0).tobytes()]: (subset, {data.classes[index] for index in np.flatnonzero(row)})
        for subset in LABELED_SUBSETS
        for pixels, row in zip(data.get_images(subset)[:], data.get_labels(subset), strict=True)
    }


FORMS = {
    "cells": create_images(LABELS) | {"labels.csv": format_cells(LABELS, ",".join)},
    "rows": create_images(LABELS) | {"labels.csv": format_rows(LABELS)},
    "one-hot": create_images(LABELS) | {"labels.csv": format_one_hot(LABELS)},
    "directories": create_class_directories(LABELS),
    "coco": create_images(LABELS) | {"annotations/instances.json": format_coco(LABELS, CLASSES)},
    "voc": create_images(LABELS, "JPEGImages") | create_voc_files(LABELS, "Annotations"),
    "yolo": create_images(LABELS) | create_yolo_files(LABELS, "labels", CLASSES) | {"data.yaml": f"names: {CLASSES}"},
}


def test_every_form_gives_the_same_prepared_files(tmp_path):
    contents_by_form = {}
    for form, contents in FORMS.items():
        write_files(tmp_path / form / "set", contents)
        data, inventory = prepare_dataset(tmp_path / form)
        assert not inventory.label_conflicts
        paths = data.directory.rglob("*.*")
        contents_by_form[form] = {path.relative_to(data.directory): path.read_bytes() for path in paths}
    assert [form for form, contents in contents_by_form.items() if contents != contents_by_form["cells"]] == []
    assert data.classes == ["cat", "hot dog", "rare"]
    actual = read_prepared_labels(data)
    assert {name: classes for name, (_, classes) in actual.items()} == {name: set(LABELS[name]) for name in LABELS}
    assert {subset for subset, classes in actual.values() if "rare" in classes} == set(LABELED_SUBSETS)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_recognised(working_directory, form):
    write_files(working_directory / "set", FORMS[form])
    assert detect_multilabel(create_settings())


def test_a_few_conflicts_are_not_taken_for_multilabel_data(working_directory):
    labels = {image: ["cat", "dog"] if index < 2 else [("cat", "dog")[index % 2]] for index, image in enumerate(LABELS)}
    write_files(working_directory / "set", create_class_directories(labels))
    assert not detect_multilabel(create_settings())
    write_files(working_directory, create_images(labels) | {"labels.csv": format_rows(labels)})
    with pytest.raises(UserError, match=r"(?s)00.png has two labels.*--multi-label"):
        stillhouse.init("project", labeled="labels.csv")


def test_a_name_of_two_other_names_needs_the_option(working_directory):
    labels = {image: [["red"], ["car"], ["red", "car"]][index % 3] for index, image in enumerate(LABELS)}
    write_files(working_directory, create_images(labels) | {"labels.csv": format_cells(labels, " ".join)})
    with pytest.raises(UserError, match=r"(?s)'red car': 6 images.*--multi-label"):
        stillhouse.init("project", labeled="labels.csv")


def test_init_and_prepare_agree_on_a_space_delimited_file(working_directory, capsys):
    labels = {f"{index:02}.png": [name for bit, name in enumerate("abc") if index >> bit & 1] for index in range(24)}
    write_files(working_directory, create_images(labels) | {"labels.csv": format_cells(labels, " ".join)})
    project = stillhouse.init("project", labeled="labels.csv", student="cnn")
    settings = project.params.get_dataset("images")
    assert (settings.task, settings.prepare.label_delimiter) == ("multilabel", "space")
    run_stages(project, "prepare")
    output = capsys.readouterr().out
    assert "This is multi-label data: 12 images have several labels" in output
    assert output.count("3 classes: a (12), b (12), c (12); 3 images have no class") == 2

    with (project.root / "outputs/images/prepare/class_counts.csv").open() as file:
        totals = {name: sum(map(int, counts)) for name, *counts in list(csv.reader(file))[1:]}
    assert totals == {"a": 12, "b": 12, "c": 12, "(none)": 3}
    listing = str(project.root / "outputs/images/prepare/files.csv")
    data, _ = prepare_dataset(working_directory, labeled=listing, image_folder="project")
    original = PreparedDataset(project.root / "data/prepared/images")
    for subset in LABELED_SUBSETS:
        assert np.array_equal(data.get_labels(subset), original.get_labels(subset))


def test_a_zero_shot_project_may_have_one_class(working_directory):
    write_files(working_directory, create_images(LABELS))
    project = stillhouse.init("project", unlabeled="images", classes="cat", multi_label=True, student="cnn")
    assert project.params.get_dataset("images").task == "multilabel"
    run_stages(project, "prepare")
    data = PreparedDataset(project.root / "data/prepared/images")
    assert (data.classes, data.get_labels("test")) == (["cat"], None)


def test_adding_images_moves_no_other(tmp_path):
    labels = {f"{index:02}.png": LABEL_SETS[index % 4] for index in range(40)}
    results = []
    for count in (34, 40):
        text = format_rows(dict(list(labels.items())[:count]))
        write_files(tmp_path / "set", create_images(labels) | {"labels.csv": text})
        results.append(read_prepared_labels(prepare_dataset(tmp_path, val_share=0.3, test_share=0.3)[0]))
    assert {name: results[1][name] for name in results[0]} == results[0]


def test_identical_images_with_different_labels_are_merged_and_reported(tmp_path):
    labels = LABELS | {"copy.png": ["hot dog"]}
    write_files(tmp_path / "set", create_images(LABELS) | {"labels.csv": format_cells(labels, ";".join)})
    shutil.copy(tmp_path / "set/images/04.png", tmp_path / "set/images/copy.png")
    data, inventory = prepare_dataset(tmp_path)
    assert read_prepared_labels(data)["04.png"][1] == {"cat", "hot dog"}
    assert inventory.label_conflicts == ["set/images/04.png (cat) and set/images/copy.png (hot dog)"]


def test_added_labels_replace_the_set_and_no_class_is_a_row_of_zeros(working_directory):
    sheet = "path,label\nnew/30.png,(none)\nnew/31.png,fox;cat\nset/images/05.png,(none)\n"
    write_files(working_directory / "set", FORMS["rows"])
    write_files(working_directory, create_images(["30.png", "31.png", "32.png"], "new") | {"added_labels.csv": sheet})
    data, _ = prepare_dataset(working_directory, unlabeled="new")
    actual = read_prepared_labels(data)
    assert (actual["30.png"], actual["31.png"]) == (("labeled", set()), ("labeled", {"cat", "fox"}))
    assert actual["05.png"][1] == set()
    assert (data.classes[-1], len(data.get_images(NEGATIVES)), len(data.get_images("unlabeled"))) == ("fox", 0, 1)


def test_classes_that_cannot_be_learned_or_measured_are_named(tmp_path):
    labels = {image: ["always"] + ["once"] * (index == 0) for index, image in enumerate(LABELS)}
    write_files(tmp_path / "set", create_images(labels) | {"labels.csv": format_cells(labels, ";".join)})
    warnings = "\n".join(iter_class_warnings(prepare_dataset(tmp_path)[0]))
    assert "no test image has these classes, so mean average precision omits them:\n  once\n" in warnings
    assert "so the model cannot learn their absence:\n  always\n" in warnings


@pytest.mark.parametrize(
    ("name", "text"), [("labels/02.txt", "0 .5 .5 .1 .1"), ("data.yaml", f"names: {CLASSES[::-1]}")]
)
def test_annotation_files_are_in_the_fingerprint(working_directory, name, text):
    write_files(working_directory / "set", FORMS["yolo"])
    before = hash_images(get_project_layout(), create_settings(), "x", is_multilabel=True)
    write_files(working_directory / "set", {name: text})
    assert hash_images(get_project_layout(), create_settings(), "x", is_multilabel=True) != before

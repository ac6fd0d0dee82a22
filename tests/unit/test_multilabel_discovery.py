import json
from pathlib import PurePath

import pytest
from label_forms import (
    create_voc_files,
    create_yolo_files,
    format_cells,
    format_coco,
    format_cvat,
    format_one_hot,
    format_rows,
    list_classes,
    write_files,
)

from stillhouse.config import ImagesConfig
from stillhouse.data.discovery import list_subsets
from stillhouse.errors import UserError

TRAIN = {"1.jpg": ["hot dog", "cat"], "2.jpg": ["dog"], "3.jpg": [], "4.jpg": ["cat"], "5.jpg": ["hot dog"]}
VAL = {"6.jpg": ["dog", "cat"], "7.jpg": []}
CLASSES = list_classes(TRAIN)
DATA_YAML = f"train: ../train/images\nval: ../valid/images\nnames: {CLASSES}\n"


def join_labels(labels):
    return {image: ";".join(sorted(names)) or "(none)" for image, names in labels.items()}


def read_labels(root, is_multilabel=True, **settings):
    subsets = list_subsets(ImagesConfig(source="images", size=8, **settings), root, is_multilabel)
    return {
        subset: {PurePath(name).name: label for name, label in zip(files.names, files.labels, strict=True)}
        for subset, files in subsets.items()
    }


def create_images(labels, directory):
    return {f"{directory}/{image}": "" for image in labels}


def read_cells(root, *cell_lists, **settings):
    """Return the labels of a CSV file for `labeled`, followed by those of one for `test` if there are two lists."""
    paths = {}
    for subset, cells in zip(("labeled", "test"), cell_lists, strict=False):
        labels = {f"{subset}{index:02}.jpg": cell for index, cell in enumerate(cells)}
        write_files(root, create_images(labels, ".") | {f"{subset}.csv": format_cells(labels, str)})
        paths[subset] = f"{subset}.csv"
    subsets = read_labels(root, **paths, **settings)
    return [label for subset in paths for label in subsets[subset].values()]


LABEL_STUDIO_TASKS = [
    {"data": {"image": image}, "annotations": [{"result": [{"value": {"choices": names}}] if names else []}]}
    for image, names in TRAIN.items()
]
LABEL_FILES = {
    "rows.csv": format_rows(TRAIN),
    "semicolons.csv": format_cells(TRAIN, "; ".join),
    "commas.csv": format_cells(TRAIN, ", ".join),
    "unquoted.csv": format_cells(TRAIN, ",".join).replace('"', ""),
    "lines.csv": format_cells(TRAIN, "\n".join),
    "pipes.csv": format_cells(TRAIN, "|".join),
    "python.csv": format_cells(TRAIN, repr),
    "numpy.csv": format_cells(TRAIN, lambda names: repr(names).replace(",", "")),
    "brackets.csv": format_cells(TRAIN, lambda names: f"[{', '.join(names)}]"),
    "none.csv": format_cells(TRAIN, lambda names: "|".join(names) or "None"),
    "numbered.csv": "path,label1,label2\n" + "".join(f"{image},{','.join(names)}\n" for image, names in TRAIN.items()),
    "mapping.json": json.dumps(TRAIN),
    "records.jsonl": "\n".join(json.dumps({"file_name": image, "labels": names}) for image, names in TRAIN.items()),
    "tasks.json": json.dumps([*LABEL_STUDIO_TASKS, {"data": {"image": "new.jpg"}, "annotations": []}]),
    "partial.csv": format_cells(TRAIN, lambda names: ";".join(names) or "(none)") + "new.jpg,\n",
    "blank_row.csv": format_one_hot(TRAIN) + "new.jpg,,,\n",
    **{
        f"one_hot_{present}{absent}.csv": format_one_hot(TRAIN, present, absent)
        for present, absent in [
            ("1", "0"),
            ("TRUE", "FALSE"),
            ("Yes", "No"),
            ("x", ""),
            ("1", "-1"),
            ("1.0E+00", "0.0"),
        ]
    },
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_every_form_of_label_file_gives_the_same_labels(tmp_path, name):
    write_files(tmp_path, create_images([*TRAIN, "new.jpg"], "images") | {name: LABEL_FILES[name]})
    assert read_labels(tmp_path, labeled=name) == {"labeled": join_labels(TRAIN)}


def create_split_images(train_directory, val_directory):
    return create_images(TRAIN, train_directory) | create_images(VAL, val_directory)


def create_split_yolo_files(train_directory, val_directory):
    return create_yolo_files(TRAIN, train_directory, CLASSES) | create_yolo_files(VAL, val_directory, CLASSES)


COCO = create_split_images("train2017", "val2017") | {
    "annotations/instances_train2017.json": format_coco(TRAIN, CLASSES),
    "annotations/instances_val2017.json": format_coco(VAL, CLASSES),
    "annotations/captions_val2017.json": "{}",
}
ULTRALYTICS = {
    **create_split_images("images/train", "images/val"),
    **create_split_yolo_files("labels/train", "labels/val"),
    **create_images(["unlabelled.jpg"], "images/test"),
    "data.yaml": f"path: /elsewhere\ntrain: images/train\nval: images/val\nnames: {dict(enumerate(CLASSES))}\n",
}
ROBOFLOW_YOLO = {
    **create_split_images("train/images", "valid/images"),
    **create_split_yolo_files("train/labels", "valid/labels"),
    "data.yaml": DATA_YAML,
    "README.roboflow.txt": "text",
}
VOC = {
    **create_images(TRAIN | VAL, "VOC2007/JPEGImages"),
    **create_voc_files(TRAIN | VAL, "VOC2007/Annotations"),
    "VOC2007/SegmentationClass/1.png": "",
    "VOC2007/ImageSets/Main/val.txt": "6\n7\n",
    "VOC2007/ImageSets/Main/cat_test.txt": "1\n",
}
SPLIT_LAYOUTS = {
    "coco": (COCO, {}),
    "coco files": (
        COCO,
        {"labeled": "set/annotations/instances_train2017.json", "val": "set/annotations/instances_val2017.json"},
    ),
    "roboflow coco": (
        create_split_images("train", "valid")
        | {
            "train/_annotations.coco.json": format_coco(TRAIN, CLASSES),
            "valid/_annotations.coco.json": format_coco(VAL, CLASSES),
        },
        {},
    ),
    "voc": (VOC, {}),
    "voc annotations": (VOC, {"labeled": "set/VOC2007/Annotations"}),
    "roboflow voc": (
        create_split_images("train", "valid") | create_voc_files(TRAIN, "train") | create_voc_files(VAL, "valid"),
        {},
    ),
    "ultralytics": (ULTRALYTICS, {}),
    "ultralytics yaml": (ULTRALYTICS, {"labeled": "set/data.yaml"}),
    "ultralytics halves": (ULTRALYTICS, {"labeled": "set/images/train", "val": "set/labels/val"}),
    "roboflow yolo": (ROBOFLOW_YOLO, {}),
    "roboflow yolo subsets": (ROBOFLOW_YOLO, {"labeled": "set/train", "val": "set/valid/images"}),
    "yolo with other directory names": (
        create_split_images("images/north", "images/south")
        | create_split_yolo_files("labels/north", "labels/south")
        | {"data.yaml": f"train: images/north\nval: ./images/south/\nnames: {CLASSES}\n"},
        {},
    ),
    "cvat yolo": (
        create_split_images("obj_Train_data", "obj_Validation_data")
        | create_split_yolo_files("obj_Train_data", "obj_Validation_data")
        | {"obj.names": "\n".join(CLASSES), "obj.data": "classes = 3"},
        {},
    ),
}


@pytest.mark.parametrize("name", SPLIT_LAYOUTS)
def test_every_annotation_layout_gives_the_same_labels_and_subsets(tmp_path, name):
    contents, settings = SPLIT_LAYOUTS[name]
    write_files(tmp_path / "set", contents)
    expected = {"val": join_labels(VAL), "labeled": join_labels(TRAIN)}
    assert read_labels(tmp_path, **{"labeled": "set"} | settings) == expected


UNSPLIT_LAYOUTS = {
    "cvat coco": create_images(TRAIN, "images/default")
    | {"annotations/instances_default.json": format_coco(TRAIN, CLASSES)},
    "cvat xml": create_images(TRAIN, "images") | {"annotations.xml": format_cvat(TRAIN)},
    "label studio coco": create_images(TRAIN, "images") | {"result.json": format_coco(TRAIN, CLASSES)},
    "label studio yolo": {
        **create_images(TRAIN, "images"),
        **create_yolo_files(TRAIN, "labels", CLASSES),
        "classes.txt": "\n".join(CLASSES),
        "notes.json": "{}",
    },
    "labelimg": create_images(TRAIN, ".")
    | create_yolo_files(TRAIN, ".", CLASSES)
    | {"classes.txt": "\n".join(CLASSES)},
    "only val": create_images(TRAIN, "valid") | create_voc_files(TRAIN, "valid"),
}


@pytest.mark.parametrize("name", UNSPLIT_LAYOUTS)
def test_annotations_without_a_split_are_all_labeled(tmp_path, name):
    write_files(tmp_path / "set", UNSPLIT_LAYOUTS[name])
    assert read_labels(tmp_path, labeled="set") == {"labeled": join_labels(TRAIN)}


def test_annotations_may_be_apart_from_their_images(tmp_path):
    write_files(tmp_path, create_images(TRAIN, "photos") | create_voc_files(TRAIN, "boxes"))
    assert read_labels(tmp_path, labeled="boxes", image_folder="photos") == {"labeled": join_labels(TRAIN)}


def test_class_directories_with_annotation_files_in_them_stay_class_directories(tmp_path):
    for directory in ("set/train/cat", "set/train/dog"):
        write_files(tmp_path, create_images([f"{directory[-3:]}.jpg"], directory))
        write_files(tmp_path, create_voc_files({f"{directory[-3:]}.jpg": ["other"]}, directory))
    assert read_labels(tmp_path, False, labeled="set") == {"labeled": {"cat.jpg": "cat", "dog.jpg": "dog"}}


@pytest.mark.parametrize("contents", [{"labels.csv": format_one_hot(TRAIN)}, {"a.json": format_coco(TRAIN, CLASSES)}])
def test_classes_select_among_one_hot_columns_and_categories(tmp_path, contents):
    write_files(tmp_path, create_images(TRAIN, ".") | contents)
    labels = read_labels(tmp_path, labeled=next(iter(contents)), classes=["cat"])["labeled"]
    assert list(labels.values()) == ["cat", "(none)", "(none)", "cat", "(none)"]


def test_one_boolean_column_is_one_class(tmp_path):
    write_files(tmp_path, create_images(["1.jpg", "2.jpg"], ".") | {"a.csv": "path,defect\n1.jpg,1\n2.jpg,0\n"})
    assert read_labels(tmp_path, labeled="a.csv") == {"labeled": {"1.jpg": "defect", "2.jpg": "(none)"}}


@pytest.mark.parametrize(
    ("cell_lists", "settings", "expected"),
    [
        ([["a", "b", "b a", ""]], {}, ["a", "b", "a;b", "(none)"]),
        ([["a", "b"], ["a b"]], {}, ["a", "b", "a;b"]),
        ([["a b", "b c", "a c", "c b a"]], {}, ["a;b", "b;c", "a;c", "a;b;c"]),
        ([["stop sign", "red car"]], {}, ["stop sign", "red car"]),
        ([["red|car", "red"], ["red car", "car"]], {}, ["car;red", "red", "red car", "car"]),
        ([["red;red car", "car"], ["red car"]], {}, ["red;red car", "car", "red car"]),
        ([["hot dog", "dog"]], {"label_delimiter": "none"}, ["hot dog", "dog"]),
        ([["hot dog", "dog"]], {"label_delimiter": "space"}, ["dog;hot", "dog"]),
        ([["hot dog dog", "dog"]], {"classes": ["dog", "hot dog"]}, ["dog;hot dog", "dog"]),
        ([["a+b", "a"]], {"label_delimiter": "+"}, ["a;b", "a"]),
        ([["[1, 0, 1]", "[0, 0, 0]"]], {"classes": ["z", "y", "x"]}, ["x;z", "(none)"]),
    ],
)
def test_one_delimiter_applies_to_the_whole_data_set(tmp_path, cell_lists, settings, expected):
    assert read_cells(tmp_path, *cell_lists, **settings) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["hot dog", "dog"], "'hot dog' could be one class or several.*--label-delimiter"),
        (["a", "b", "a b", "stop sign", "a stop sign", "b stop sign"], "could be one class or several"),
        (["a", "b", "a+b"], "--label-delimiter.*'\\+'"),
        (["a;b", "a, b"], "'a, b' seems to list several classes"),
        (["0 1 0", "1 1 0"], "multi-hot vectors.*3 classes"),
    ],
)
def test_ambiguous_cells_name_the_option(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        read_cells(tmp_path, cells)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            {"a.csv": format_one_hot(TRAIN).replace("2.jpg,0", "2.jpg,?")},
            "line 3: .* column hot dog has the value '\\?'",
        ),
        ({"a.csv": format_one_hot(TRAIN).replace("2.jpg,0", "2.jpg,-1")}, "line 3: .* has the value '-1'"),
        ({"a.csv": "path,a,b\n1.jpg,1,2\n2.jpg,0,2\n3.jpg,0,0\n"}, "line 2: .* column b has the value '2'"),
        ({"a.json": format_coco(TRAIN, CLASSES).replace('"image_id": 1', '"image_id": 9')}, "image_id=9"),
        ({"a.json": format_coco(dict.fromkeys(TRAIN, ()), CLASSES)}, "no image in .* has a label"),
        ({"1.xml": "<annotation>"}, "1.xml is not valid XML"),
        ({"1.txt": "0 .5 .5 .1 .1"}, "line 1: the class index 0 has no name"),
        ({"1.txt": "a photo of a cat", "classes.txt": "cat"}, "line 1: YOLO has a class index"),
        ({"labels/other.txt": "0 .5 .5 .1 .1"}, "no VOC or YOLO file in .* has the name of an image"),
    ],
)
def test_invalid_labels_name_the_cause(tmp_path, contents, message):
    write_files(tmp_path / "set", create_images(TRAIN, ".") | contents)
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, labeled="set")


@pytest.mark.parametrize("contents", [{"labels.csv": format_rows(TRAIN)}, create_voc_files(TRAIN, ".")])
def test_several_labels_in_a_multiclass_data_set_name_the_remedy(tmp_path, contents):
    write_files(tmp_path / "set", create_images(TRAIN, ".") | contents)
    with pytest.raises(UserError, match=r"(?s)1\.jpg.*--multi-label.*`task: multilabel`"):
        read_labels(tmp_path, False, labeled="set")

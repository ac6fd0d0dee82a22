import json

import openpyxl
import pytest

from stillhouse.config import ImagesConfig
from stillhouse.data.discovery import list_subsets
from stillhouse.errors import UserError

PET_LABELS = {"train/01.jpg": "cat", "train/02.jpg": "dog", "train/a b.png": "cat"}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_files(root, **settings):
    return list_subsets(ImagesConfig(source="images", size=8, **settings), root)


def get_labels_by_path(root, files):
    return {path.removeprefix(f"{root}/"): label for path, label in zip(files.iter_paths(), files.labels, strict=True)}


def read_labels(root, text, name="labels.csv", **settings):
    create_files(root, *PET_LABELS)
    (root / name).write_text(text)
    return get_labels_by_path(root, list_files(root, labeled=name, **settings)["labeled"])


@pytest.mark.parametrize(
    "directories",
    [
        {"labeled": "train", "val": "valid", "test": "test"},
        {"labeled": "Training", "test": "TEST"},
        {"labeled": "train", "val": "Validation"},
        {"labeled": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"labeled": "pets/train_set", "val": "pets/val"},
        {"labeled": "train"},
    ],
)
def test_a_split_root_gives_its_subsets(tmp_path, directories):
    expected = {}
    for subset, directory in directories.items():
        expected[subset] = {f"set/{directory}/{label}/1.jpg": label for label in ("cat", "dog")}
    create_files(tmp_path, *(name for names in expected.values() for name in names))
    assert {
        subset: get_labels_by_path(tmp_path, files) for subset, files in list_files(tmp_path, labeled="set").items()
    } == expected


def test_a_class_may_be_called_train(tmp_path):
    create_files(tmp_path, "set/train/steam/1.jpg", "set/car/1.jpg")
    assert list_files(tmp_path, labeled="set")["labeled"].labels == ["car", "train"]


def test_two_test_subsets_are_rejected(tmp_path):
    create_files(tmp_path, "set/train/cat/1.jpg", "set/test/cat/1.jpg", "other/cat/1.jpg")
    assert list(list_files(tmp_path, labeled="set", test="set/test")) == ["test", "labeled"]
    with pytest.raises(UserError, match=r"two test subsets.*--test"):
        list_files(tmp_path, labeled="set", test="other")


@pytest.mark.parametrize(
    "names",
    [
        ["train/1.jpg", "test/1.jpg"],
        ["train/cat/1.jpg", "val/cat/1.jpg", "valid/cat/1.jpg"],
        ["train/cat/1.jpg", "test/cat/1.jpg", "extra/1.jpg"],
    ],
)
def test_ambiguous_subsets_never_become_classes(tmp_path, names):
    create_files(tmp_path / "set", *names)
    with pytest.raises(UserError, match="--labeled"):
        list_files(tmp_path, labeled="set")


def test_skipped_files_are_list_files(tmp_path):
    skipped = ["set/README.txt", "set/test/1.jpg", "set/train/cat/2.cr2", "more/film.mp4"]
    create_files(tmp_path, "set/train/cat/1.ppm", "more/1.pgm", "more/.hidden", *skipped)
    actual = [
        path for files in list_files(tmp_path, labeled="set", unlabeled="more").values() for path in files.skip_reasons
    ]
    assert sorted(actual) == sorted(str(tmp_path / name) for name in skipped)


@pytest.mark.parametrize(
    "text",
    [
        "image,label\n01.jpg,cat\n02.jpg,dog\na b.png,cat\n",
        "id,variety\n01,cat\n02,dog\na b,cat\n",
        "id,image_name,target\n1,01,cat\n2,02,dog\n3,a b,cat\n",
        "path,label\n01.jpg,cat\n02.jpg,dog\na b.png,cat\n01.jpg,cat\n",
        'path,label,note\n01.jpg,cat,"one, two\nthree, four, five"\n02.jpg,dog,5" tall\na b.png,cat,\n',
        "annotator,choice,id,image\n1,cat,1,/data/upload/3/0a1b2c3d-01.jpg\n"
        "1,dog,2,/data/local-files/?d=home/me/train/02.jpg\n1,cat,3,/data/local-files/?d=train/a%20b.png\n",
    ],
)
def test_common_export_formats_are_read(tmp_path, text):
    assert read_labels(tmp_path, text) == PET_LABELS


def test_ambiguous_names_are_resolved_by_the_label_file_name_or_image_folder(tmp_path):
    create_files(tmp_path, "test/01.jpg", "test/02.jpg", "test/a b.png")
    text = "id,label\n01,cat\n02,dog\na b,cat\n"
    with pytest.raises(UserError, match=r"test or .*train.*`image_folder` \(--image-folder\)"):
        read_labels(tmp_path, text)
    assert (
        read_labels(tmp_path, text, "train_labels.csv")
        == read_labels(tmp_path, text, image_folder="train")
        == PET_LABELS
    )


def test_a_column_of_subsets_is_not_taken_for_labels(tmp_path):
    with pytest.raises(UserError, match="--label-column"):
        read_labels(tmp_path, "path,split\n01.jpg,train\n02.jpg,test\n")


def test_columns_can_be_named(tmp_path):
    text = "shot,kind,size\n01,cat,big\n02,dog,big\na b,cat,small\n"
    with pytest.raises(UserError, match=r"`path_column` \(--path-column\).*shot, kind, size"):
        read_labels(tmp_path, text)
    with pytest.raises(UserError, match=r"`label_column` \(--label-column\)"):
        read_labels(tmp_path, text, path_column="shot")
    assert read_labels(tmp_path, text, path_column="shot", label_column="Kind") == PET_LABELS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('01.jpg,cat,"odd\n02.jpg,dog,\n', "line 2: a quote"),
        ('01.jpg,cat,"odd\n02.jpg,dog,5"\na b.png,cat,\n', "line 2: a quote"),
        ('01,cat,"odd\n02,dog,5"\n', "line 2: a quote"),
        ('01.jpg,cat,\n02.jpg,dog,"odd\n' + "01.jpg,cat,\n" * 20_000, "line 3: a quote"),
        ("01.jpg,cat,\n02.jpg,dog,\ntrain/01.jpg,dog,\n", "lines 2 and 4: train/01.jpg has two labels, cat and dog"),
        ("01.jpg,cat,\n03.jpg,dog,\n", "line 3: there is no file 03.jpg"),
        ("04.jpg,cat,\n03.jpg,dog,\n", "--image-folder"),
    ],
    ids=range(7),
)
def test_row_errors_name_their_line(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, "path,label,note\n" + rows)


LABEL_STUDIO_TASKS = [
    {
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name[6:]}"},
        "annotations": [{"result": [{"value": {"choices": [label]}}]}],
    }
    for name, label in PET_LABELS.items()
]
LABEL_FILE_TEXTS = {
    "headerless.csv": "".join(f"{name},{label}\n" for name, label in PET_LABELS.items()),
    "reversed.tsv": "".join(f"{label}\t{name}\n" for name, label in PET_LABELS.items()),
    "list.txt": "".join(f"{name} {label}\n" for name, label in PET_LABELS.items()),
    "records.jsonl": "".join(
        json.dumps({"file_name": name, "label": label}) + "\n" for name, label in PET_LABELS.items()
    ),
    "records.json": json.dumps([{"image": name, "labels": [label]} for name, label in PET_LABELS.items()], indent=1),
    "mapping.json": json.dumps(PET_LABELS),
    "tasks.json": json.dumps(LABEL_STUDIO_TASKS),
    "one_hot.csv": "file, cat, dog, Unlabeled\n01.jpg, 1, 0, 0\n02.jpg, 0, 1, 0\na b.png, 1, 0, 0\nx.png, 0, 0, 1\n",
    "lists.csv": "image,labels\n01.jpg,['cat']\n02.jpg,['dog']\na b.png,['cat']\n",
    "skipped.csv": "image,label\n01.jpg,cat\n02.jpg,\n02.jpg,dog\na b.png,cat\nother.png,\n",
    **{
        f"prefix{index}.csv": "image,label\n"
        + "".join(f"{prefix}{name[6:]},{label}\n" for name, label in PET_LABELS.items())
        for index, prefix in enumerate(
            ["D:\\survey\\all\\", "/content/drive/", "s3://bucket/x/", "https://a.example/", "old/"]
        )
    },
}


@pytest.mark.parametrize("name", LABEL_FILE_TEXTS)
def test_every_form_of_label_file_gives_the_same_labels(tmp_path, name):
    assert read_labels(tmp_path, LABEL_FILE_TEXTS[name], name) == PET_LABELS


def test_a_workbook_is_read_with_its_numbers_as_typed(tmp_path):
    create_files(tmp_path, *PET_LABELS)
    workbook = openpyxl.Workbook()
    for row in [["My labels"], [], ["File", "Class"], *zip(PET_LABELS, [1, 2.0, 1], strict=True)]:
        workbook.active.append(row)
    workbook.create_sheet("notes").append(["checked", "twice"])
    workbook.save(tmp_path / "labels.xlsx")
    assert list_files(tmp_path, labeled="labels.xlsx")["labeled"].labels == ["1", "2", "1"]


def test_whole_numbers_that_pandas_wrote_as_floats_are_one_class(tmp_path):
    assert list(read_labels(tmp_path, "path,label\n01.jpg,1\n02.jpg,2.0\na b.png,1.0\n").values()) == ["1", "2", "1"]


def test_a_missing_file_does_not_match_the_same_name_in_another_class(tmp_path):
    create_files(tmp_path, "cat/1.jpg", "dog/2.jpg")
    (tmp_path / "labels.csv").write_text("path,label\n/old/cat/1.jpg,cat\n/old/fox/2.jpg,fox\n")
    with pytest.raises(UserError, match="line 3: there is no file /old/fox/2"):
        list_files(tmp_path, labeled="labels.csv")


def test_label_files_inside_split_directories_are_found(tmp_path):
    for split, name in (("train", "_classes.csv"), ("valid", "metadata.csv"), ("test", "_classes.csv")):
        create_files(tmp_path, f"export/{split}/1.jpg", f"export/{split}/2.jpg")
        (tmp_path / "export" / split / name).write_text("filename,cat,dog\n1.jpg,0,1\n2.jpg,1,0\n")
    actual = list_files(tmp_path, labeled="export")
    assert {subset: files.labels for subset, files in actual.items()} == {
        subset: ["dog", "cat"] for subset in ("test", "val", "labeled")
    }


@pytest.mark.parametrize(
    ("column", "values", "settings", "expected"),
    [
        ("split", ["Train", "valid", "test"], {}, ["labeled", "val", "test"]),
        ("usage", ["Training", "", "PublicTest"], {}, ["labeled", "labeled", "test"]),
        ("is_valid", ["False", "True", "False"], {}, ["labeled", "val", "labeled"]),
        ("part", ["train", "test", "train"], {"split_column": "part"}, ["labeled", "test", "labeled"]),
        ("split", ["train", "valid", "test"], {"split_column": "none"}, ["labeled"] * 3),
        ("split", ["train", "train", "test"], {"test": "labels.csv"}, ["labeled", "labeled", "test"]),
        ("stage", ["egg", "larva", "adult"], {}, ["labeled"] * 3),
    ],
)
def test_a_split_column_gives_the_subsets(tmp_path, column, values, settings, expected):
    create_files(tmp_path, *PET_LABELS)
    rows = [f"{name},{label},{value}\n" for (name, label), value in zip(PET_LABELS.items(), values, strict=True)]
    (tmp_path / "labels.csv").write_text(f"path,label,{column}\n" + "".join(rows))
    actual = list_files(tmp_path, labeled="labels.csv", **settings)
    assert sorted((name, subset) for subset in actual for name in actual[subset].names) == list(
        zip(PET_LABELS, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "text", "settings", "message"),
    [
        ("a.csv", "path,label,split\n01.jpg,cat,train\n02.jpg,dog,later\n", {}, "has later.*--split-column"),
        ("a.csv", "path,label\n01.jpg,\"['cat', 'dog']\"\n", {}, r"line 2: has several labels \(cat, dog\)"),
        ("a.csv", "path,cat,dog\n01.jpg,1,1\n02.jpg,0,1\n", {}, "line 2: has several labels"),
        ("a.csv", "path,cat,dog,fox\n01.jpg,1,0,0\n02.jpg,0,1,0\n", {"label_column": "cat"}, "is one-hot"),
        ("a.zip", "PK", {}, "is an archive. Unpack it"),
        ("a.json", '{"images": [], "annotations": []}', {}, "or be COCO JSON"),
        ("a.jsonl", '{"path": 1}\n{', {}, "not valid JSON"),
        ("a.xlsx", "text", {}, "cannot be read as a workbook"),
    ],
)
def test_an_invalid_label_file_names_the_cause(tmp_path, name, text, settings, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, text, name, **settings)


def test_a_label_file_without_any_label_is_an_error(working_directory):
    (working_directory / "a.png").touch()
    (working_directory / "labels.csv").write_text("path,label\na.png,\n")
    with pytest.raises(UserError, match=r"no image in .* has a label"):
        list_subsets(ImagesConfig(source="images", labeled="labels.csv", size=8), working_directory)

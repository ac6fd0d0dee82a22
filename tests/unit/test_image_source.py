import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from sample_images import create_color_image, write_images

from stillhouse.config import ImagesConfig
from stillhouse.csv_escaping import escape_text
from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.data.sources import images
from stillhouse.errors import UserError
from stillhouse.files import hash_file
from stillhouse.layout import get_project_layout
from stillhouse.pipeline import file_hashes
from stillhouse.pipeline.fingerprints import hash_images

SETTINGS = ImagesConfig(source="images", labeled="labeled", unlabeled="unlabeled", size=8)


@pytest.fixture
def image_root(working_directory):
    write_images(working_directory / "labeled", 8, 0)
    write_images(working_directory / "unlabeled/deep/er", 5, 1000, labeled=False)
    return working_directory


def prepare_arrays(directory, **changes):
    """Return each subset's pixels and labels, the prepared data set, and the exclusion reasons."""
    data = PreparedDataset(directory)
    inventory = images.prepare_dataset(SETTINGS.model_copy(update=changes), data, directory.parent)
    arrays = {
        subset: (data.get_images(subset).tobytes(), np.asarray(data.get_labels(subset)).tolist()) for subset in SUBSETS
    }
    return arrays, data, inventory.exclusion_reasons


def test_system_files_change_nothing(image_root):
    expected = prepare_arrays(image_root / "a")[0]
    before = hash_images(get_project_layout(), SETTINGS, "x")
    for name in (".DS_Store", "red/Thumbs.db", "red/._red0.png", "__MACOSX/red/x.png", ".ipynb_checkpoints/x.png"):
        (path := image_root / "labeled" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not an image")
    (image_root / "unlabeled/deep/loop").symlink_to(image_root / "unlabeled")
    assert (prepare_arrays(image_root / "b")[0], hash_images(get_project_layout(), SETTINGS, "x")) == (expected, before)


def test_adding_changing_or_removing_an_image_changes_the_fingerprint(image_root):
    fingerprints = {hash_images(get_project_layout(), SETTINGS, "x")}
    new = image_root / "unlabeled/new.png"
    for edit in (
        lambda: create_color_image("red", 1).save(new),
        lambda: create_color_image("red", 2).save(new),
        (image_root / "labeled/red/red0.png").unlink,
    ):
        edit()
        fingerprints.add(hash_images(get_project_layout(), SETTINGS, "x"))
    assert len(fingerprints) == 4


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("path,label\n", "{},{}\n", "utf-8"),
        ("My labels;;\r\n\r\nFile name;Class;Note\r\n", '"{}"; {} ;"a;b"\r\n;;\r\n', "utf-8-sig"),
        ("label\tpath\n", "{1}\t{0}\n", "utf-8"),
    ],
)
def test_a_csv_gives_what_directories_give(image_root, header, row, encoding):
    files = sorted((image_root / "labeled").glob("*/*"), reverse=True)
    rows = [row.format(f"labeled\\{file.parent.name}\\{file.name}", file.parent.name) for file in files]
    (image_root / "labels.csv").write_bytes((header + "".join(rows)).encode(encoding))
    assert prepare_arrays(image_root / "a", labeled="labels.csv")[0] == prepare_arrays(image_root / "b")[0]


def test_class_names_in_any_script(image_root):
    (image_root / "labeled/red").rename(image_root / "labeled" / unicodedata.normalize("NFD", "crème 猫"))
    assert prepare_arrays(image_root / "a")[1].classes == ["blue", "crème 猫", "green"]


def test_duplicates_never_leak(image_root):
    write_images(image_root / "test", 2, 5000)
    shutil.copy(image_root / "test/red/red0.png", image_root / "labeled/red/copy.png")
    Image.open(image_root / "labeled/blue/blue0.png").save(image_root / "unlabeled/resaved.bmp")
    _, data, exclusion_reasons = prepare_arrays(image_root / "a", test="test")
    assert exclusion_reasons == {
        "labeled/red/copy.png": "same pixels as test/red/red0.png",
        "unlabeled/resaved.bmp": "same pixels as labeled/blue/blue0.png",
    }
    rows = [row.tobytes() for subset in SUBSETS for row in data.get_images(subset)]
    assert len(rows) == len(set(rows)) == 24 + 15 + 6


def test_all_unreadable_images_are_listed(image_root):
    (image_root / "labeled/red/empty.jpg").touch()
    (image_root / "unlabeled/cut.png").write_bytes((image_root / "labeled/red/red0.png").read_bytes()[:200])
    before = hash_images(get_project_layout(), SETTINGS, "x")
    (image_root / "unlabeled/link.png").symlink_to("nowhere")
    assert hash_images(get_project_layout(), SETTINGS, "x") != before
    with pytest.raises(UserError, match=r"(?s)3 images cannot be read.*empty\.jpg.*cut\.png.*link\.png"):
        prepare_arrays(image_root / "a")


def test_empty_and_tiny_classes_are_listed(image_root):
    for name in ("cat", "dog"):
        (image_root / "labeled" / name).mkdir()
    with pytest.raises(UserError, match=r"(?s)cat: this class has no images.*dog"):
        prepare_arrays(image_root / "a")
    for seed, name in enumerate(("cat", "dog")):
        create_color_image("red", 7000 + seed).save(image_root / "labeled" / name / "only.png")
    with pytest.raises(UserError, match=r"(?s)3 or more.*cat: 1.*dog: 1"):
        prepare_arrays(image_root / "a")


def test_formula_prefixes_are_escaped():
    assert [escape_text(name) for name in ("=1+1", "@x", "-5", "cat")] == ["'=1+1", "'@x", "-5", "cat"]


def test_only_modified_files_are_hashed_again(working_directory, monkeypatch):
    paths = [working_directory / f"{index}.bin" for index in range(file_hashes.BLOCK + 5)]
    for path in paths:
        path.write_text(path.name)
    assert list(file_hashes.hash_files_cached(get_project_layout(), paths, "x")) == [hash_file(path) for path in paths]

    read_paths = []
    monkeypatch.setattr(file_hashes, "hash_file", lambda path: read_paths.append(path) or hash_file(path))
    paths[-2].write_text("something longer")
    assert list(file_hashes.hash_files_cached(get_project_layout(), paths[::-1], "x")) == [
        hash_file(path) for path in paths[::-1]
    ]
    assert read_paths == [paths[-2]]


def test_a_corrupt_hash_cache_is_rebuilt(working_directory):
    (path := working_directory / "file").write_text("content")
    list(file_hashes.hash_files_cached(get_project_layout(), [path], "x"))
    [cache_path] = working_directory.glob(".stillhouse/hashes/*")
    cache_path.write_bytes(cache_path.read_bytes()[:-4] + b"oops")
    assert list(file_hashes.hash_files_cached(get_project_layout(), [path], "x")) == [hash_file(path)]


def test_reserved_directories_are_not_classes(image_root):
    expected = prepare_arrays(image_root / "a")[0]
    for directory in ("_unlabeled", "#recycle/red", "red/@eaDir", "Unlabelled"):
        write_images(image_root / "labeled" / directory, 2, 9000, labeled=False)
    assert prepare_arrays(image_root / "b")[0] == expected


def test_wrapper_directories_are_unwrapped_or_reported(image_root):
    expected = prepare_arrays(image_root / "a")[0]
    shutil.copytree(image_root / "labeled", image_root / "download/data/set")
    assert prepare_arrays(image_root / "b", labeled="download")[0] == expected
    shutil.copytree(image_root / "download/data/set", image_root / "labeled/labeled")
    with pytest.raises(UserError, match="labeled: an extra level, which holds blue, green, red again"):
        prepare_arrays(image_root / "c")


def test_a_class_may_have_no_validation_images(image_root):
    write_images(image_root / "val", 2, 5000)
    for path in (image_root / "val/red").iterdir():
        path.unlink()
    assert prepare_arrays(image_root / "a", val="val")[0]["val"][1] == [0, 0, 1, 1]


@pytest.mark.parametrize(("name", "message"), [("Red", "spelled in several ways"), ("blue red", "several labels")])
def test_an_ambiguous_class_name_is_rejected_unless_it_is_listed(image_root, name, message):
    write_images(image_root / "labeled" / name, 2, 9000, labeled=False)
    with pytest.raises(UserError, match=f"(?s){message}.*{name}.*--classes"):
        prepare_arrays(image_root / "a")
    assert name in prepare_arrays(image_root / "a", classes=["blue", "green", "red", name])[1].classes

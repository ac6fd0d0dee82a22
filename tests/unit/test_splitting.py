import csv
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from sample_images import create_color_image, create_scene, save_image, write_images
from scipy.ndimage import gaussian_filter

from stillhouse.config import ImagesConfig, ShapesConfig
from stillhouse.data.overview import format_data_summary, list_data_warnings, save_overview
from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.data.sources import images, shapes
from stillhouse.data.splitting import split_by_hash, split_stratified
from stillhouse.errors import UserError
from stillhouse.inference.image_io import decode_image

CLASS_SIZES = st.lists(st.integers(3, 60), min_size=2, max_size=8)
NEAR_DUPLICATE_TRANSFORMS = {
    "again.jpg": lambda image: image,
    "half.png": lambda image: image.resize((48, 48)),
    "large.webp": lambda image: image.resize((200, 150)),
    "brighter.png": lambda image: ImageEnhance.Brightness(image).enhance(1.05),
    "cropped.png": lambda image: image.crop((5, 5, 91, 91)),
    "corner.jpg": lambda image: image.crop((10, 3, 96, 92)),
    "mirrored.jpg": ImageOps.mirror,
    "rotated.jpg": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "tilted.png": lambda image: image.rotate(8, Image.Resampling.BICUBIC),
    "grey.jpg": ImageOps.grayscale,
    "faded.png": lambda image: ImageEnhance.Color(image).enhance(0.5),
}


def prepare_images(root, **changes):
    settings = ImagesConfig(**{"source": "images", "labeled": "labeled", "size": 16} | changes)
    return images.prepare_dataset(settings, PreparedDataset(root / "prepared"), root)


def get_subsets_by_path(root, **changes):
    return {path: subset for path, subset, _ in prepare_images(root, **changes).files}


def write_scenes(root, seeds, directory="labeled"):
    """Write one image for each seed, with labels that are independent of the pixels."""
    paths = {seed: f"{directory}/{'ab'[seed % 2]}/{seed}.png" for seed in seeds}
    for seed, path in paths.items():
        save_image(create_scene(seed), root / path)
    return paths


@pytest.mark.slow
def test_adding_removing_moving_and_resizing_change_no_assignment(working_directory):
    paths = write_scenes(working_directory, range(200))
    before = get_subsets_by_path(working_directory)
    assert [list(before.values()).count(s) for s in ("val", "test")] == pytest.approx([30, 30], abs=12)
    assert get_subsets_by_path(working_directory, seed=1) != before

    write_scenes(working_directory, range(200, 210))
    (working_directory / paths[0]).unlink()
    del before[paths[0]]
    (working_directory / "labeled").rename(working_directory / "moved")
    after = get_subsets_by_path(working_directory, labeled="moved", size=20)
    assert {path: after[path.replace("labeled", "moved")] for path in before} == before


@pytest.mark.parametrize("suffix", NEAR_DUPLICATE_TRANSFORMS)
def test_a_near_duplicate_is_in_the_subset_of_its_original_and_a_smaller_one_does_not_move_it(
    working_directory, suffix
):
    paths = write_scenes(working_directory, range(24))
    before = get_subsets_by_path(working_directory)
    for seed, path in paths.items():
        save_image(NEAR_DUPLICATE_TRANSFORMS[suffix](create_scene(seed)), working_directory / f"{path}.{suffix}")
    after = get_subsets_by_path(working_directory)
    assert [after[f"{path}.{suffix}"] for path in before] == [after[path] for path in before]
    if NEAR_DUPLICATE_TRANSFORMS[suffix](create_scene(0)).width < 96:
        assert {path: after[path] for path in before} == before


def test_modification_times_and_file_names_change_no_assignment(working_directory):
    paths = write_scenes(working_directory, range(30))
    for seed, path in paths.items():
        save_image(ImageOps.mirror(create_scene(seed)), working_directory / f"{path}.jpg")
    before = get_subsets_by_path(working_directory)
    for age, path in enumerate(sorted(before, reverse=True)):
        os.utime(path, (age, age))
        Path(path).rename(Path(path).with_name(f"{age:03}{Path(path).name}"))
    assert {
        re.sub(r"/\d{3}", "/", path): subset for path, subset in get_subsets_by_path(working_directory).items()
    } == before


def draw_part(seed, defect):
    """One part under a fixed camera: every part has the same outline, and its own faint texture or one small defect."""
    rng = np.random.default_rng(seed)
    pixels = np.asarray(create_scene(0, 200).convert("L"), float)
    if defect == "spot":
        top, left = 20 + 26 * (seed // 6), 20 + 26 * (seed % 6)
        pixels[top : top + 5, left : left + 5] += 60 if pixels[top, left] < 128 else -60
    else:
        pixels += gaussian_filter(rng.normal(0, 25, pixels.shape), 2)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("defect", ["spot", "texture"])
@pytest.mark.slow
def test_similar_parts_stay_distinct_and_their_duplicates_are_excluded(working_directory, defect):
    for seed in range(24):
        save_image(
            draw_part(seed, defect),
            working_directory / f"{'test' if seed < 6 else 'labeled'}/{'ab'[seed % 2]}/{seed}.png",
        )
    save_image(draw_part(0, defect), working_directory / "labeled/a/copy.jpg", quality=90)
    assert list(prepare_images(working_directory, test="test", size=4).exclusion_reasons) == ["labeled/a/copy.jpg"]
    data = PreparedDataset(working_directory / "prepared")
    assert len(set(data.get_duplicate_groups("labeled"))) == len(data.get_images("labeled"))


def test_images_in_several_class_directories_are_rejected(working_directory):
    write_scenes(working_directory, range(20))
    for seed in range(0, 10, 2):
        shutil.copy(f"labeled/a/{seed}.png", "labeled/b")
    with pytest.raises(UserError, match="5 images are in several classes"):
        prepare_images(working_directory)


@pytest.mark.parametrize("create_image", [create_scene, lambda seed: create_color_image("red", seed, (32, 32))])
@pytest.mark.slow
def test_random_labels_cannot_be_learned_from_near_duplicates(working_directory, create_image):
    for seed in range(100):
        for extension in ("png", "jpg"):
            save_image(create_image(seed), working_directory / f"labeled/{'ab'[seed % 2]}/{seed}.{extension}")
    prepare_images(working_directory, test_share=0.4)
    data = PreparedDataset(working_directory / "prepared")
    train, test = (data.get_images(subset).reshape(-1, 768).astype(float) for subset in ("labeled", "test"))
    nearest = [np.abs(train - row).sum(1).argmin() for row in test]
    assert np.mean(data.get_labels("labeled")[nearest] == data.get_labels("test")) == pytest.approx(0.5, abs=0.14)


@pytest.mark.parametrize("background", [create_scene(0), Image.linear_gradient("L").resize((96, 96)).convert("RGB")])
@pytest.mark.slow
def test_different_objects_on_one_background_are_not_duplicates(working_directory, background):
    for seed in range(36):
        image = background.copy()
        x, y = seed // 6 * 14, seed % 6 * 14
        image.paste("white" if seed % 6 < 3 else "black", (x, y, x + 14, y + 14))
        save_image(image, working_directory / f"labeled/{'ab'[seed % 2]}/{seed}.png")
    for seed in range(100):
        save_image(create_color_image("red", seed), working_directory / f"labeled/{'ab'[seed % 2]}/noise{seed}.png")
    inventory = prepare_images(working_directory)
    assert (inventory.label_conflicts, inventory.exclusion_reasons) == ([], {})


def test_a_group_stays_in_one_subset(working_directory):
    paths = write_scenes(working_directory, range(90))
    rows = [f"{path},{'ab'[seed % 2]},patient {seed // 3}\n" for seed, path in paths.items()]
    (working_directory / "all.csv").write_text("path,label,Group\n" + "".join(rows))
    (working_directory / "partial.csv").write_text("path,label,Group\n" + "".join(rows[1::3]))
    subsets = get_subsets_by_path(working_directory, labeled="all.csv")
    assert all(subsets[path] == subsets[paths[seed // 3 * 3]] for seed, path in paths.items())
    assert set(subsets.values()) == {"labeled", "val", "test"}
    assert get_subsets_by_path(working_directory, labeled="partial.csv").items() <= subsets.items()


def test_duplicates_of_evaluation_images_are_excluded(working_directory):
    labeled, test_paths = (
        write_scenes(working_directory, range(40)),
        write_scenes(working_directory, range(40, 44), "test"),
    )
    for seed in range(44):
        save_image(create_scene(seed), working_directory / f"unlabeled/{seed}.jpg")
    save_image(create_scene(40), working_directory / "labeled/a/leak.jpg")
    subsets = get_subsets_by_path(working_directory, test="test", unlabeled="unlabeled")
    assert subsets["labeled/a/leak.jpg"] == "left_out"
    for seed, path in (labeled | test_paths).items():
        assert subsets[f"unlabeled/{seed}.jpg"] == ("unlabeled" if subsets[path] == "labeled" else "left_out")
    assert prepare_images(working_directory, test="test").split_off == ["val"]


def test_label_conflicts_are_reported(working_directory):
    write_scenes(working_directory, range(20))
    shutil.copy("labeled/a/0.png", "labeled/b/same.png")
    save_image(create_scene(2), working_directory / "labeled/b/again.jpg")
    inventory = prepare_images(working_directory)
    assert set(inventory.exclusion_reasons) == {"labeled/a/0.png", "labeled/b/same.png"}
    [warning] = list_data_warnings(inventory)
    assert "labeled/a/0.png (a) and labeled/b/same.png (b)" in warning
    assert "labeled/a/2.png (a) and labeled/b/again.jpg (b)" in warning


@pytest.mark.parametrize("labeled", ["=labeled", None])
def test_files_csv_matches_the_row_order_of_the_arrays(working_directory, labeled):
    write_images(working_directory / "=labeled", 6, 0)
    write_images(working_directory / "more", 40, 1000, labeled=False)
    (working_directory / "more/notes.txt").touch()
    inventory = prepare_images(
        working_directory, labeled=labeled, unlabeled="more", held_out_share=0.3, classes=["red", "green", "blue"]
    )
    data = PreparedDataset(working_directory / "prepared")
    save_overview(data, inventory, working_directory)
    rows = list(csv.DictReader((working_directory / "files.csv").read_text().splitlines()))
    assert len(rows) == (138 if labeled else 120)
    assert not any(row["path"].startswith("=") for row in rows)
    for subset in SUBSETS:
        subset_rows = [row for row in rows if row["subset"] == subset]
        assert [decode_image(row["path"], data.shape).tolist() for row in subset_rows] == data.get_images(
            subset
        ).tolist()
        names = [] if data.get_labels(subset) is None else [data.classes[label] for label in data.get_labels(subset)]
        assert [row["label"] for row in subset_rows if row["label"]] == names
    held_out, unlabeled = len(data.get_images("held_out")), len(data.get_images("unlabeled"))
    assert held_out / (held_out + unlabeled) == pytest.approx(0.3, abs=0.1)
    assert inventory.split_off == (["val", "test"] if labeled else [])
    assert "skipped 1 files (1 .txt)" in format_data_summary(data, inventory, working_directory)
    assert "more/notes.txt,skipped" in (working_directory / "left_out.csv").read_text()


def test_every_source_writes_the_same_files_and_touches_no_other(working_directory):
    def list_written_files():
        return {str(path.relative_to(data.directory)) for path in data.directory.rglob("*") if path.is_file()}

    data = PreparedDataset(working_directory / "prepared")
    save_image(create_scene(0), data.directory / "val/mine.png")
    expected = {f"{s}/images.npy" for s in SUBSETS} | {
        f"{s}/{name}.npy" for s in ("labeled", "val", "test") for name in ("labels", "families")
    }
    expected |= {"classes.json", "val/mine.png", "unlabeled/negative_rows.npy", "held_out/negative_rows.npy"}
    expected |= {
        name for s in ("unlabeled", "held_out") for name in (f"labeled/from_{s}_rows.npy", f"{s}/labeled_rows.npy")
    }
    shapes.prepare_dataset(ShapesConfig(source="shapes"), data, working_directory)
    assert list_written_files() == expected

    (cached := working_directory / "cached").hardlink_to(data.get_images_path("val"))
    content = cached.read_bytes()
    write_images(working_directory / "more", 5, 0, labeled=False)
    prepare_images(working_directory, labeled=None, unlabeled="more", classes=["a", "b"])
    assert (list_written_files(), cached.read_bytes()) == (expected, content)
    assert [data.get_labels(subset) for subset in SUBSETS] == [None] * 5
    assert data.get_images("labeled").shape == data.get_images("held_out").shape == (0, 3, 16, 16)


def test_dark_16_bit_files_require_bit_depth(working_directory):
    for seed in range(8):
        values = np.asarray(create_scene(seed, 16).convert("L")).astype(np.uint16) * 16
        save_image(Image.fromarray(values), working_directory / f"labeled/{'ab'[seed % 2]}/{seed}.png")
    with pytest.raises(UserError, match=r"`prepare.bit_depth` \(--bit-depth\) to 12"):
        prepare_images(working_directory)
    path, _, _ = next(iter(prepare_images(working_directory, bit_depth=12, color=False).files))
    expected = create_scene(int(path[-5]), 16).convert("L")
    np.testing.assert_array_equal(PreparedDataset(working_directory / "prepared").get_images("labeled")[0, 0], expected)


@given(CLASS_SIZES, st.integers(0, 1000))
def test_splits_are_disjoint_and_stratified(counts, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    sizes = [len(labels) // 5, len(labels) // 2, len(labels) // 4]
    parts = split_stratified(labels, sizes, seed)
    assert list(map(len, parts)) == sizes
    assert len(set(np.concatenate(parts))) == sum(sizes)
    for part in parts:
        expected_counts = np.multiply(counts, len(part) / len(labels))
        assert np.abs(np.bincount(labels[part], minlength=len(counts)) - expected_counts).max() < 2


def test_the_fashion_split_is_exactly_balanced():
    labels = np.arange(60000) % 10
    parts = split_stratified(labels, [5000, 35000, 20000], 0)
    assert [set(np.bincount(labels[part])) for part in parts] == [{500}, {3500}, {2000}]


@given(CLASS_SIZES, st.floats(0.01, 0.4), st.integers(0, 1000))
def test_every_class_is_in_every_part(counts, fraction, seed):
    labels = np.repeat(range(len(counts)), counts)
    hash_values = np.random.default_rng(seed).random(len(labels))
    parts = split_by_hash(np.arange(len(labels)), labels, hash_values, [fraction, fraction])
    assert [set(labels[parts == part]) for part in range(3)] == [set(labels)] * 3


def test_only_a_class_that_lacks_a_part_has_a_row_moved():
    hash_values = np.array([0.1, 0.3, 0.5, 0.9, 0.3, 0.4, 0.5, 0.6, 0.01, 0.02, 0.99])
    parts = split_by_hash(np.arange(11), np.repeat([0, 1, 2], [4, 4, 3]), hash_values, [0.2, 0.2])
    assert parts.tolist() == [1, 0, 0, 2, 1, 0, 0, 2, 1, 0, 2]

import json
import re
import shutil
import struct
import subprocess
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageCms, TiffImagePlugin
from sample_images import create_scene
from servers import encode_image

from stillhouse.errors import UserError
from stillhouse.inference.bit_depth import find_bit_depth
from stillhouse.inference.image_io import (
    UnreadableImageError,
    convert_pil_image,
    decode_image,
    decode_images,
    read_image_size,
)
from stillhouse.inference.resizing import ResizeTransform

REPOSITORY = Path(__file__).parents[2]
BLOCKS = np.random.default_rng(0).choice([0, 85, 170, 255], (2, 3, 3)).astype(np.uint8)
COLOR_IMAGE = Image.fromarray(BLOCKS.repeat(16, 0).repeat(16, 1))
GRAY_IMAGE = COLOR_IMAGE.convert("L")


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOR_IMAGE.transpose(Image.Transpose.ROTATE_90).save(
        path, exif=exif, **({"quality": 100, "subsampling": 0} if path.suffix == ".JPG" else {})
    )


def create_exif_writer(*entries):
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)
    return lambda path: COLOR_IMAGE.transpose(Image.Transpose.ROTATE_90).save(
        path, exif=exif, quality=100, subsampling=0
    )


def save_with_bad_checksum(path):
    create_exif_writer(ORIENTATION_ENTRY, (0x010F, 2, 4, b"abc"))(path)
    path.write_bytes(path.read_bytes().replace(b"abc", b"xyz"))


def scale_to_bit_depth(bits, image=GRAY_IMAGE):
    return np.round(np.asarray(image) / 255 * (2**bits - 1)).astype(np.uint16)


def save_negative_tiff(path):
    Image.fromarray(65535 - scale_to_bit_depth(16)).save(path)
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))


def save_16_bit_color_png(path, values):
    def encode_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )


ORIENTATION_ENTRY = (0x0112, 3, 1, b"\6")
FILE_CASES = {
    "rotated.JPG": (save_rotated, COLOR_IMAGE),
    "rotated.tiff": (save_rotated, COLOR_IMAGE),
    "rotated.png": (save_rotated, COLOR_IMAGE),
    "cmyk.jpg": (lambda path: COLOR_IMAGE.convert("CMYK").save(path, quality=100), COLOR_IMAGE),
    "alpha.png": (COLOR_IMAGE.convert("RGBA").save, COLOR_IMAGE),
    "clear.png": (Image.new("RGBA", (9, 9)).save, Image.new("RGB", (9, 9), "white")),
    "palette.png": (COLOR_IMAGE.quantize().save, COLOR_IMAGE),
    "lossless.webp": (lambda path: COLOR_IMAGE.save(path, lossless=True), COLOR_IMAGE),
    "plain.BMP": (COLOR_IMAGE.save, COLOR_IMAGE),
    **{f"plain.{extension}": (COLOR_IMAGE.save, COLOR_IMAGE) for extension in ("ppm", "jp2", "tga", "pcx", "qoi")},
    "grey.pgm": (GRAY_IMAGE.save, GRAY_IMAGE),
    "bits.pbm": (GRAY_IMAGE.convert("1").save, GRAY_IMAGE.convert("1")),
    "twelve.pgm": (
        lambda path: path.write_bytes(b"P5 48 32 4095\n" + scale_to_bit_depth(12).astype(">u2").tobytes()),
        GRAY_IMAGE,
    ),
    "negative.tif": (save_negative_tiff, GRAY_IMAGE),
    "text_resolution.jpg": (create_exif_writer(ORIENTATION_ENTRY, (0x011A, 2, 3, b"72")), COLOR_IMAGE),
    "short_resolution.jpg": (
        create_exif_writer(ORIENTATION_ENTRY, (0x011A, 2, 2, b"7"), (0x0128, 3, 1, b"\2")),
        COLOR_IMAGE,
    ),
    "lost_maker.jpg": (create_exif_writer((0x010F, 2, 6, b"\xff\xff"), ORIENTATION_ENTRY), COLOR_IMAGE),
    "text_orientation.jpg": (create_exif_writer((0x0112, 2, 2, b"6")), COLOR_IMAGE),
    "text_resolution.png": (create_exif_writer(ORIENTATION_ENTRY, (0x011A, 2, 3, b"72")), COLOR_IMAGE),
    "no_exif.webp": (lambda path: COLOR_IMAGE.save(path, lossless=True, exif=b"Exif\0\0nonsense"), COLOR_IMAGE),
    "bad_checksum.png": (save_with_bad_checksum, COLOR_IMAGE),
    "16_bit.png": (Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257).save, GRAY_IMAGE),
    "16_bit.tif": (Image.fromarray((np.asarray(GRAY_IMAGE).astype(np.uint16) * 257).astype(">u2")).save, GRAY_IMAGE),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FILE_CASES)
def test_files_decode_like_their_reference_images(working_directory, name):
    save, reference = FILE_CASES[name]
    save(working_directory / name)
    reference.save(working_directory / "reference.png")
    difference = decode_image(working_directory / name, (3, 12, 12)).astype(int) - decode_image(
        working_directory / "reference.png", (3, 12, 12)
    )
    assert np.abs(difference).max() <= 3
    assert read_image_size(working_directory / name) == (reference.height, reference.width)


def test_too_many_pixels_are_refused(working_directory):
    Image.new("1", (16000, 16000)).save(working_directory / "huge.png")
    [(_, reason)] = decode_images([working_directory / "huge.png"], (1, 8, 8))
    assert "exceeds limit of 250000000 pixels" in reason


def test_only_the_header_has_a_limit_on_reads():
    noise = Image.effect_noise((400, 400), 100).convert("RGB")  # Pillow reads a QOI file's pixels one by one
    assert (decode_image(encode_image(noise, "QOI"), (3, 400, 400)).transpose(1, 2, 0) == noise).all()
    with pytest.raises(UnreadableImageError, match="header is corrupt"):
        decode_image(encode_image(noise, "JPEG")[:20] + bytes(10**6), (3, 8, 8))


def test_a_200_megapixel_image_is_read(working_directory):
    Image.new("L", (16320, 12240), 90).save("phone.jpg")
    assert set(decode_image("phone.jpg", (1, 8, 8)).flat) == {90}


def test_importing_changes_nothing_and_needs_no_torch():
    code = """
import sys, warnings, numpy, PIL.Image
before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import stillhouse.inference.image_io
assert before == (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "ppm", "qoi"])
def test_the_error_names_a_truncated_file(working_directory, extension):
    COLOR_IMAGE.save(path := working_directory / f"cut.{extension}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=f"cut.{extension}: "):
        decode_image(path, (3, 8, 8))


@pytest.mark.parametrize("name", ["rotated.JPG", "rotated.tiff", "clear.png", "negative.tif"])
def test_an_open_image_decodes_like_its_file(working_directory, name):
    FILE_CASES[name][0](working_directory / name)
    with Image.open(name) as image:
        for _ in range(2):
            np.testing.assert_array_equal(convert_pil_image(image, (3, 8, 12)), decode_image(name, (3, 8, 12)))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_sixteen_bit_files_are_scaled_by_the_data_sets_bit_depth(working_directory, bits):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    colors = np.dstack([levels, levels.T, 255 - levels])
    Image.fromarray(levels << (bits - 8)).save("bright.tif")
    Image.fromarray(levels // 4 << (bits - 8)).save("dark.png")
    save_16_bit_color_png(working_directory / "colour.png", colors << (bits - 8))
    assert find_bit_depth(["dark.png", "bright.tif"]) == find_bit_depth(["colour.png"]) == bits
    np.testing.assert_array_equal(decode_image("bright.tif", (1, 16, 16), bits)[0], levels)
    np.testing.assert_array_equal(decode_image("dark.png", (1, 16, 16), bits)[0], levels // 4)
    np.testing.assert_array_equal(decode_image("colour.png", (3, 16, 16), bits), colors.transpose(2, 0, 1))


def test_mixed_depths_name_the_option(working_directory):
    for bits in (12, 16):
        Image.fromarray(scale_to_bit_depth(bits)).save(f"{bits}.png")
    with pytest.raises(UserError, match=r"12\.png.*16\.png.*--bit-depth"):
        find_bit_depth(["12.png", "16.png"])
    with pytest.raises(UserError, match=r"16\.png.*more than 12 bits.*--bit-depth"):
        decode_image("16.png", (1, 8, 8), 12)


def read_manual_example():
    manual = (REPOSITORY / "docs/shipping.md").read_text()
    [code] = [block for block in re.findall(r"(?s)```python\n(.*?)```", manual) if "InferenceSession" in block]
    return code


MANUAL_FILES = {
    name: FILE_CASES[name][0] for name in ("rotated.JPG", "clear.png", "16_bit.png", "16_bit.tif", "negative.tif")
}
MANUAL_FILES["large.jpg"] = lambda path: Image.effect_noise((900, 700), 60).save(path)


@pytest.mark.parametrize("name", MANUAL_FILES)
def test_the_manuals_example_matches_decode_image(working_directory, name):
    MANUAL_FILES[name](working_directory / name)
    shutil.copy(REPOSITORY / "tests/stored/format1/student.onnx", working_directory)
    namespace = {}
    exec(read_manual_example().replace("photo.jpg", name), namespace)
    np.testing.assert_array_equal(namespace["pixels"], decode_image(name, namespace["pixels"].shape))


@pytest.mark.parametrize("transform", [ResizeTransform(19, "bicubic"), ResizeTransform([19, 23], "bilinear", "down")])
def test_the_manuals_example_matches_the_center_crop(working_directory, transform):
    create_scene(0).resize((90, 60)).save(working_directory / "image.png")
    graph = onnx.load(REPOSITORY / "tests/stored/format1/student.onnx")
    graph.metadata_props.add(key="framing", value=json.dumps(asdict(transform)))
    onnx.save(graph, working_directory / "student.onnx")
    namespace = {}
    exec(read_manual_example().replace("photo.jpg", "image.png"), namespace)
    np.testing.assert_allclose(
        namespace["pixels"], decode_image("image.png", (1, 16, 16), 16, transform).astype(int), atol=1
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("tag", "kind", "value"), [(700, 3, (1, 2, 3)), (34665, 4, 999_999), (40965, 4, 8)])
def test_invalid_tiff_tags_are_ignored(working_directory, tag, kind, value):
    placeholder_tag = 65000  # Pillow would not write the invalid tag under its own number
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[placeholder_tag], tags[placeholder_tag], tags[0x0112] = kind, value, 6
    COLOR_IMAGE.transpose(Image.Transpose.ROTATE_90).save(path := working_directory / "invalid.tif", tiffinfo=tags)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<HH", placeholder_tag, kind), struct.pack("<HH", tag, kind))
    )
    np.testing.assert_array_equal(decode_image(path, (3, 8, 8)), convert_pil_image(COLOR_IMAGE, (3, 8, 8)))


@pytest.mark.parametrize("magic", ["P5", "P6"])
def test_sixteen_bit_netpbm_files_are_read_at_their_depth(working_directory, magic):
    image = GRAY_IMAGE if magic == "P5" else COLOR_IMAGE
    Path("16_bit.pnm").write_bytes(
        f"{magic} 48 32 65535\n".encode() + scale_to_bit_depth(12, image).astype(">u2").tobytes()
    )
    assert find_bit_depth(["16_bit.pnm"]) == 12
    np.testing.assert_allclose(
        decode_image("16_bit.pnm", (3, 32, 48), 12), convert_pil_image(image, (3, 32, 48)).astype(int), atol=1
    )


def create_swapped_profile():
    """sRGB with its red and green primaries exchanged, which a viewer shows with those channels exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tmp!").replace(b"gXYZ", b"rXYZ").replace(b"tmp!", b"gXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "test".encode("utf-16-be"))


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")])
def test_color_profiles_are_applied(working_directory, name, mode):
    (COLOR_IMAGE.quantize() if mode == "P" else COLOR_IMAGE.convert(mode)).save(
        name, icc_profile=create_swapped_profile()
    )
    np.testing.assert_allclose(
        decode_image(name, (3, 8, 8)), convert_pil_image(COLOR_IMAGE, (3, 8, 8))[[1, 0, 2]].astype(int), atol=2
    )


def test_a_damaged_color_profile_is_ignored(working_directory):
    COLOR_IMAGE.save("a.png", icc_profile=b"nonsense")
    np.testing.assert_array_equal(decode_image("a.png", (3, 8, 8)), convert_pil_image(COLOR_IMAGE, (3, 8, 8)))


def test_heic_is_decoded():
    pixels = decode_image(REPOSITORY / "tests/stored/blocks.heic", (3, 32, 48))
    assert np.abs(pixels.astype(int) - convert_pil_image(COLOR_IMAGE, (3, 32, 48))).mean() < 4

import io
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sample_images import create_scene

import stillhouse
from stillhouse.errors import UserError
from stillhouse.inference.video import UnreadableVideoError, has_video_signature, read_frames

MODEL = Path(__file__).parents[1] / "stored/photo_models/format4/student/student.onnx"
GRAY_STEP = 20


def write_video(path, images, timestamps=None, codec="libx264", rotation=0, options=None):
    """`timestamps` are in tenths of a second."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for timestamp, image in zip(timestamps or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = timestamp, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def create_numbered_frames(frame_count):
    return [Image.new("RGB", (64, 48), (GRAY_STEP * index,) * 3) for index in range(frame_count)]


def read_frame_indices(path, every):
    return [(time, round(np.mean(image) / GRAY_STEP)) for time, image in read_frames(path, every)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "mpeg4"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
        ("a.ts", "libx264"),
        ("a.m2ts", "libx264"),
        ("a.wmv", "wmv2"),
        ("a.flv", "libx264"),
    ],
)
def test_frames_are_sampled_at_multiples_of_the_interval(tmp_path, name, codec):
    path = write_video(tmp_path / name, create_numbered_frames(12), codec=codec)
    assert has_video_signature(Path(path).read_bytes()[:256])
    assert read_frame_indices(path, 0.3) == [(0, 0), (0.3, 3), (0.6, 6), (0.9, 9)]
    assert read_frame_indices(path, 60) == [(0, 0)]
    assert [index for _, index in read_frame_indices(path, 1e-9)] == list(range(12))


def test_a_variable_frame_rate_gives_the_frame_on_display_once(tmp_path):
    path = write_video(tmp_path / "a.mp4", create_numbered_frames(6), timestamps=[0, 1, 9, 35, 38, 50])
    assert read_frame_indices(path, 1) == [(0, 0), (1, 2), (4, 4), (5, 5)]


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_metadata_is_applied(tmp_path, rotation):
    upright = Image.new("RGB", (48, 64), "blue")
    upright.paste("red", (0, 0, 24, 32))
    path = write_video(tmp_path / "a.mp4", [upright.rotate(-rotation, expand=True)], rotation=rotation)
    [(_, frame)] = read_frames(path, 1)
    assert np.abs(np.asarray(frame, float) - np.asarray(upright)).mean() < 8


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)])
def test_a_truncated_video_gives_its_frames_and_then_an_error(tmp_path, name, options):
    images = [create_scene(index).resize((64, 48)) for index in range(60)]
    path = Path(write_video(tmp_path / name, images, codec="mpeg4", options=options))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = read_frames(str(path), 1)
    assert [next(frames)[0], next(frames)[0]] == [0, 1]
    with pytest.raises(UnreadableVideoError, match=r"damaged after [12]\.\d+ seconds"):
        list(frames)


def test_a_playlist_with_a_video_extension_opens_no_other_file(working_directory):
    write_video("other.mp4", create_numbered_frames(3))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnreadableVideoError, match="not a readable video"):
        list(read_frames("list.mp4", 1))


def test_still_images_in_video_containers_are_not_videos():
    Image.new("RGB", (16, 16)).save(avif := io.BytesIO(), "AVIF")
    assert not has_video_signature(avif.getvalue())
    assert not has_video_signature((Path(__file__).parents[1] / "stored/blocks.heic").read_bytes())


@pytest.fixture
def color_video(working_directory):
    """One second of each of the model's classes, beside a photo."""
    images = [Image.open(MODEL.parents[2] / f"images/{name}.png").convert("RGB") for name in ("red", "green", "blue")]
    Path("new").mkdir()
    images[0].save("new/photo.png")
    write_video("new/clip.MP4", [image.resize((64, 48)) for image in images for _ in range(10)])
    return stillhouse.load(MODEL).predict(images)


def test_predict_classifies_frames_like_images(color_video):
    model = stillhouse.load(MODEL)
    content = Path("new/clip.MP4").read_bytes()
    for predictions in (
        model.predict("new/clip.MP4"),
        model.predict(content, every=1),
        model.predict(io.BytesIO(content), every=1),
    ):
        assert list(predictions) == ["path", "label", "confidence", "time"]
        assert predictions["time"].tolist() == [0, 1, 2]
        assert predictions["label"].tolist() == color_video["label"].tolist()
        np.testing.assert_allclose(predictions["confidence"], color_video["confidence"], atol=0.03)
    assert model.predict("new")["path"].tolist() == ["new/photo.png"]
    assert model.predict("new", every=2)["time"].fillna(-1).tolist() == [0, 2, -1]
    with pytest.raises(UserError, match="a video, which needs `every`"):
        model.predict(content)


@pytest.mark.parametrize("every", [0, -1, float("nan"), float("inf"), "1"])
def test_an_invalid_interval_raises(every):
    with pytest.raises(UserError, match="positive number of seconds"):
        stillhouse.load(MODEL).predict("clip.mp4", every=every)


def test_the_command_reads_standard_input_and_continues_after_a_damaged_video(color_video):
    Path("empty.mp4").touch()
    command = [sys.executable, "-c", "from stillhouse.cli import main; main()", "predict", MODEL]
    arguments = ["empty.mp4", "-", "new/photo.png", "--every", "1.5"]
    result = subprocess.run(command + arguments, input=Path("new/clip.MP4").read_bytes(), capture_output=True)
    printed = pd.read_csv(io.BytesIO(result.stdout))
    assert printed["path"].tolist() == ["<stdin>", "<stdin>", "new/photo.png"]
    assert printed["time"].fillna(-1).tolist() == [0, 1.5, -1]
    assert result.returncode == 1
    assert b"empty.mp4: not a readable video" in result.stderr

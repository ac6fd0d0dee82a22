"""The bundles in Chromium, Node.js and LiteRT, beside `stillhouse predict`, on the same test photos.

Every tenth photo is enlarged to a phone's 12 megapixels, with noise in place of the detail that it lacks. Three in four
of those are stored rotated, with an EXIF orientation.
"""

import argparse
import shutil
import tempfile
import time
import timeit
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

import stillhouse
from benchmarks.predict import NOISE_STD, QUALITY, SIZE
from benchmarks.tables import format_percent, print_table
from stillhouse.bundling.litert.files.predict import Classifier, preprocess_image
from stillhouse.bundling.litert.writer import FLOAT_NAME, INTEGER_NAME
from stillhouse.data.arrays import take_sample
from stillhouse.inference.image_files import walk_images
from tests.web_bundles import call_in_node, call_in_page, install_packages, serve_directory

PHONE_INTERVAL = 10
ROTATIONS = [(1, 0), (6, 90), (3, 180), (8, 270)]  # an EXIF orientation, and the anticlockwise angle that it undoes
TIMED_RUN_COUNT = 10


def write_photos(sources: Sequence[Path], directory: Path) -> list[Path]:
    directory.mkdir()
    paths = []
    noise = np.random.default_rng(0).normal(0, NOISE_STD, SIZE[0] * SIZE[1] * 3).astype(np.int16)
    for index, source in enumerate(sources):
        if index % PHONE_INTERVAL:
            paths.append(Path(shutil.copy(source, directory / f"{index}{source.suffix}")))
            continue
        image = Image.open(source).convert("RGB")
        pixels = np.asarray(image.resize(SIZE if image.width >= image.height else SIZE[::-1]))
        image = Image.fromarray((pixels + noise.reshape(pixels.shape)).clip(0, 255).astype(np.uint8))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation], angle = ROTATIONS[index // PHONE_INTERVAL % len(ROTATIONS)]
        paths.append(directory / f"{index}.jpg")
        image.rotate(angle, expand=True).save(paths[-1], quality=QUALITY, exif=exif)
    return paths


def predict_with_web_bundle(model: Path, photos: list[Path], directory: Path) -> dict[str, list[dict]]:
    stillhouse.bundle(model, "web", directory)
    install_packages(directory)
    (directory / "photos").symlink_to(photos[0].parent)
    paths = [f"photos/{photo.name}" for photo in photos]
    with serve_directory(directory) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        return {"Chromium": call_in_page(page, "predict", paths), "Node.js": call_in_node(directory, "predict", paths)}


def time_model(classifier: Classifier, photo: Path) -> str:
    """The least CPU time of one run, in milliseconds, without the decoding."""
    pixels = preprocess_image(photo, classifier.metadata)
    timer = timeit.Timer(lambda: classifier.model.compute_outputs(pixels), timer=time.process_time)
    return f"{1000 * min(timer.repeat(TIMED_RUN_COUNT, number=1)):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an exported ONNX file")
    parser.add_argument("data", type=Path, help="a directory that holds test/<class>/, and unlabeled/ for calibration")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--targets", nargs="+", choices=["web", "litert"], default=["web", "litert"])
    arguments = parser.parse_args()
    names = take_sample(np.array(list(walk_images(arguments.data / "test"))), arguments.count)
    labels = np.array([Path(name).parts[0] for name in names])

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        photos = write_photos([arguments.data / "test" / name for name in names], directory / "photos")
        expected = [
            {"label": prediction.label, "confidence": prediction.confidence, "reason": prediction.unsure_reason}
            for _, prediction in stillhouse.load(arguments.model).stream_predictions(photos)
        ]
        results, milliseconds = {"predict": expected}, {}
        if "web" in arguments.targets:
            results |= predict_with_web_bundle(arguments.model, photos, directory / "web")
        if "litert" in arguments.targets:
            stillhouse.bundle(arguments.model, "litert", directory / "litert", arguments.data / "unlabeled")
            for runtime, file_name in (("LiteRT, float", FLOAT_NAME), ("LiteRT, integer", INTEGER_NAME)):
                classifier = Classifier(directory / "litert" / file_name, thread_count=1)
                results[runtime] = list(map(classifier.predict, photos))
                milliseconds[runtime] = time_model(classifier, photos[0])

    rows: list[dict[str, object]] = []
    for runtime, predictions in results.items():
        actual, reference = pd.DataFrame(predictions), pd.DataFrame(expected)
        is_same = actual["label"] == reference["label"]
        is_same_phone = is_same[::PHONE_INTERVAL]
        rows.append(
            {
                "Runtime": runtime,
                "Same label": f"{is_same.sum()} of {len(is_same)}",
                "Phone-sized": f"{is_same_phone.sum()} of {len(is_same_phone)}",
                "Accuracy, %": format_percent(actual["label"] == labels),
                "Unfamiliar": (actual["reason"] == "unfamiliar").sum(),
                "Mean change of confidence, points": format_percent(
                    abs(actual["confidence"] - reference["confidence"])
                ),
                "CPU ms": milliseconds.get(runtime, ""),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()

"""The bundles' preprocessing in JavaScript, Java and standalone Python gives the pixels that `predict` computes."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from stillhouse import bundling
from stillhouse.bundling.common_files import describe_model
from stillhouse.bundling.litert.files.predict import preprocess_image
from stillhouse.config.sources import Interpolation
from stillhouse.inference.image_io import convert_pil_image
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.resizing import resize_images

PACKAGE_DIRECTORY = Path(bundling.__file__).parent
GEOMETRIES = [  # image size, input_shape, decode_shape, crop_from, crop_rounding
    ((97, 61), [3, 20, 24], [3, 20, 24], None, "even"),
    ((61, 97), [3, 14, 14], [3, 16, 16], 19, "even"),
    ((61, 97), [1, 16, 16], [1, 16, 16], 19, "down"),
    ((50, 40), [1, 9, 12], [1, 18, 24], [23, 31], "even"),
    ((22, 60), [3, 8, 19], [3, 20, 20], None, "even"),  # Pillow resamples these vertically first
    ((7, 5), [3, 16, 16], [3, 16, 16], 18, "even"),
]
JAVASCRIPT_DRIVER = """
const { preprocessPixels } = await import(process.argv[1]);
const cases = JSON.parse((await import("node:fs")).readFileSync(0));
console.log(JSON.stringify(cases.map(([pixels, metadata]) => [...preprocessPixels(pixels, metadata)])));
"""
JAVA_DRIVER = """
class Driver {
    static int[] readInts(java.util.Scanner scanner) {
        return java.util.Arrays.stream(scanner.nextLine().split(" ")).filter(word -> !word.isEmpty())
            .mapToInt(Integer::parseUnsignedInt).toArray();
    }

    public static void main(String[] arguments) {
        for (var scanner = new java.util.Scanner(System.in); scanner.hasNextLine(); ) {
            var preprocessor = new Preprocessor(
                readInts(scanner), readInts(scanner), readInts(scanner), scanner.nextLine(), scanner.nextLine());
            int[] size = readInts(scanner);
            System.out.println(java.util.Arrays.toString(preprocessor.preprocess(readInts(scanner), size[0], size[1])));
        }
    }
}
"""


def preprocess_in_python(cases, tmp_path):
    return [preprocess_image(image, metadata).transpose(2, 0, 1) for image, metadata in cases]


def preprocess_in_javascript(cases, tmp_path):
    payload = [
        [{"data": list(image.tobytes()), "width": image.width, "height": image.height}, metadata]
        for image, metadata in cases
    ]
    module_url = (PACKAGE_DIRECTORY / "web/files/preprocessing.js").as_uri()
    command = ["node", "--input-type=module", "--eval", JAVASCRIPT_DRIVER, module_url]
    return json.loads(subprocess.check_output(command, input=json.dumps(payload), text=True))


def preprocess_in_java(cases, tmp_path):
    if not shutil.which("javac"):
        pytest.skip("this test needs a JDK")
    lines = []
    for image, metadata in cases:
        framing = metadata["framing"]
        argb = np.frombuffer(image.tobytes("raw", "BGRA"), "<u4")
        fields = [metadata["input_shape"], metadata["decode_shape"], framing["crop_from"] or []]
        fields += [framing["interpolation"], framing["crop_rounding"], image.size, argb]
        lines += [" ".join(map(str, np.ravel(field))) for field in fields]
    source_path = tmp_path / "Driver.java"
    source_path.write_text(JAVA_DRIVER + (PACKAGE_DIRECTORY / "litert/files/Preprocessor.java").read_text())
    output = subprocess.check_output(
        ["java", "-XX:TieredStopAtLevel=1", source_path], input="\n".join(lines), text=True
    )
    return [
        np.reshape(json.loads(line), (-1, metadata["input_shape"][0])).T
        for line, (_, metadata) in zip(output.splitlines(), cases, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("preprocess", [preprocess_in_python, preprocess_in_javascript, preprocess_in_java])
def test_every_framing_gives_identical_pixels(preprocess, tmp_path):
    generator = np.random.default_rng(0)
    cases, expected_inputs = [], []
    for interpolation in get_args(Interpolation):
        for size, input_shape, decode_shape, crop_from, crop_rounding in GEOMETRIES:
            framing = {"crop_from": crop_from, "interpolation": interpolation, "crop_rounding": crop_rounding}
            metadata = ModelMetadata.create(["a", "b"], input_shape).add_decoding(decode_shape, None, framing)
            image = Image.fromarray(generator.integers(0, 256, (*size[::-1], 4), np.uint8))
            decoded = convert_pil_image(image, decode_shape, resize_transform=metadata.resize_transform)
            cases.append((image, describe_model(metadata)))
            expected_inputs.append(resize_images(decoded[None], input_shape))

    for (_, metadata), actual, expected in zip(cases, preprocess(cases, tmp_path), expected_inputs, strict=True):
        np.testing.assert_array_equal((np.ravel(actual) * 255).round(), expected.ravel(), err_msg=str(metadata))

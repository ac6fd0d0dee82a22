"""`stillhouse predict` on a directory of 12-megapixel JPEGs, beside a plain loop of Pillow and ONNX Runtime.

Both are timed as whole commands, start-up included, on the same file. The JPEGs are the given images, enlarged to a
phone's size, with noise added so that they are as large on disk as a phone's. They serve only as a load.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from shlex import quote

import numpy as np
from PIL import Image

from benchmarks.tables import print_table
from stillhouse.inference.image_files import walk_images
from tests.sandbox import Sandbox

SIZE, NOISE_STD, QUALITY = (4032, 3024), 4, 92
DISTINCT_IMAGE_COUNT, REPEATS = 20, 3
PLAIN_LOOP = """
import json, pathlib, sys
import numpy as np, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
classes, (channels, height, width) = json.loads(metadata["classes"]), json.loads(metadata["input_shape"])
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    image = Image.open(path).convert("RGB" if channels == 3 else "L")
    pixels = np.atleast_3d(image.resize((width, height), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    [logits] = session.run(None, {"images": pixels[None].astype(np.float32) / 255})
    print(path, classes[logits.argmax()], sep=",")
"""


def write_jpegs(source_directory: Path, directory: Path, count: int) -> None:
    names = list(walk_images(source_directory))
    noise = np.random.default_rng(0).normal(0, NOISE_STD, (SIZE[1], SIZE[0], 1)).astype(np.int16)
    files = [directory / f"{index:05}.jpg" for index in range(count)]
    for file, name in zip(files[:DISTINCT_IMAGE_COUNT], cycle(names[:: 1 + len(names) // DISTINCT_IMAGE_COUNT])):
        large = np.asarray(Image.open(source_directory / name).convert("RGB").resize(SIZE, Image.Resampling.BICUBIC))
        Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(file, quality=QUALITY)
    for file, original in zip(files[DISTINCT_IMAGE_COUNT:], cycle(files[:DISTINCT_IMAGE_COUNT])):
        file.hardlink_to(original)


def time_command(shell: Sandbox, command: str) -> tuple[float, float, list[str]]:
    """Seconds, CPU seconds, and the labels."""

    def read_clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])

    start_time, lines = read_clocks(), shell.run(command).splitlines()
    seconds, cpu_seconds = read_clocks() - start_time
    return seconds, cpu_seconds, [line.split(",")[1] for line in lines if line.startswith("photos/")]


def compare_commands(model: Path, source_directory: Path, count: int, temporary_directory: Path) -> None:
    (directory := temporary_directory / "photos").mkdir()
    write_jpegs(source_directory, directory, count)
    (temporary_directory / "plain.py").write_text(PLAIN_LOOP)
    shell, arguments = Sandbox(temporary_directory), f"{quote(str(model.resolve()))} photos"
    del shell.environment["OMP_NUM_THREADS"]
    commands = {"plain loop": f"{quote(sys.executable)} plain.py", "stillhouse predict": "stillhouse predict"}
    runs = [
        {name: time_command(shell, f"{start} {arguments}") for name, start in commands.items()} for _ in range(REPEATS)
    ]
    best = {name: min(run[name] for run in runs) for name in commands}
    plain_seconds, _, plain_labels = best["plain loop"]

    megabytes = np.mean([file.stat().st_size for file in directory.iterdir()]) / 1e6
    print(f"{count} JPEGs of {megabytes:.1f} MB on {os.process_cpu_count()} cores; the best of {REPEATS} runs\n")
    print_table(
        [
            {
                "way": name,
                "seconds": f"{seconds:.1f}",
                "CPU seconds": f"{cpu_seconds:.1f}",
                "times as fast": f"{plain_seconds / seconds:.1f}",
                "same label": f"{np.mean(np.array(labels) == plain_labels):.0%}",
            }
            for name, (seconds, cpu_seconds, labels) in best.items()
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an exported student.onnx")
    parser.add_argument("photos", type=Path, help="a directory of images of any size")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        compare_commands(options.model, options.photos, options.count, Path(temporary))

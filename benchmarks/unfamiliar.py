"""Measure how well each set's student tells its own photos from the other sets', and what the guard costs.

    python -m benchmarks.unfamiliar DATA flowers=student.onnx waste=student.int8.onnx ...

DATA has a directory for each of the four photo sets. A file without the guard gets one first, on a copy. Its network
must not have been trained on the rows of unlabeled-labels.csv whose index modulo 10 is below 3: of those, 0 sets
the threshold, and 1 and 2 are the photos of --development.
"""

import argparse
import csv
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from stillhouse.data.arrays import take_sample
from stillhouse.export.unfamiliarity import GUARD_PREFIX, MAX_TRAINING_IMAGES, add_unfamiliarity_guard
from stillhouse.inference.image_io import decode_images
from stillhouse.inference.model import UNFAMILIAR_ABOVE
from stillhouse.inference.onnx_model import UNGUARDED_LOGITS_TENSOR, OnnxModel
from stillhouse.inference.onnx_runtime import create_session

SET_NAMES = ("flowers", "waste", "pets", "grocery")
HELD_OUT_COUNT = 160  # about what `init` leaves for validation and held-out images together
TIMING_REPEATS = 300


@cache
def list_photos(directory: Path, remainders: tuple[int, ...] | None) -> np.ndarray:
    """Rows of path and label: the test photos, or the unlabelled ones whose index modulo 10 is in `remainders`."""
    if remainders is None:
        return np.array([(str(path), path.parent.name) for path in sorted(directory.glob("test/*/*"))])
    with (directory / "unlabeled-labels.csv").open() as file:
        rows = [(str(directory / row["path"]), row["label"]) for row in csv.DictReader(file)]
    return np.array([row for index, row in enumerate(rows) if index % 10 in remainders])


def decode_photos(model: OnnxModel, photos: np.ndarray) -> np.ndarray:
    results = decode_images(photos[:, 0].tolist(), model.decode_shape, model.metadata.bit_depth, model.framing)
    return np.stack([pixels for _, pixels in results])


def compute_outputs(model: OnnxModel, photos: np.ndarray) -> list[np.ndarray]:
    """The logits with and without the guard, and the unfamiliarity."""
    images = decode_photos(model, photos)
    batches = (model.prepare_inputs(part) for part in np.array_split(images, len(images) // 8 + 1))
    names = ["logits", UNGUARDED_LOGITS_TENSOR, "unfamiliarity"]
    outputs = [model.session.run(names, {"images": batch}) for batch in batches]
    return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]


def measure_latencies(path: Path, inputs: np.ndarray) -> np.ndarray:
    """Median milliseconds on one thread, without and with the guard, in alternating runs."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if not node.name.startswith(GUARD_PREFIX)]
    del model.graph.node[len(nodes) :]
    model.graph.output[0].name = UNGUARDED_LOGITS_TENSOR
    sessions = [create_session(content, 1) for content in (model.SerializeToString(), path.read_bytes())]
    seconds = np.zeros((TIMING_REPEATS, 2))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.thread_time()
        sessions[index].run(None, {"images": inputs})
        seconds[repeat, index] = time.thread_time() - start
    return 1000 * np.median(seconds, axis=0)


def measure_model(path: Path, name: str, options: argparse.Namespace) -> str:
    """One row of the table."""
    model = OnnxModel(path)
    if not model.metadata.reference_unfamiliarity:
        training = take_sample(list_photos(options.data / name, tuple(range(3, 10))), MAX_TRAINING_IMAGES)
        held_out = take_sample(list_photos(options.data / name, (0,)), HELD_OUT_COUNT)
        add_unfamiliarity_guard(path, decode_photos(model, training), decode_photos(model, held_out))
        model = OnnxModel(path)
    task = model.metadata.task
    remainders = (1, 2) if options.development else None

    photos = list_photos(options.data / name, remainders)
    labels = np.array([model.classes.index(label) for label in photos[:, 1]])
    logits, unguarded_logits, scores = compute_outputs(model, photos)
    before, after = (task.compute_metrics(values, labels) for values in (unguarded_logits, logits))

    others = [
        take_sample(list_photos(options.data / other, remainders), options.others)
        for other in SET_NAMES
        if other != name
    ]
    *other_logits, other_scores = compute_outputs(model, np.concatenate(others))
    confident_after, confident_before = (np.mean(task.compute_confidences(values) > 0.8) for values in other_logits)
    plain_ms, guarded_ms = measure_latencies(path, model.prepare_inputs(decode_photos(model, photos[:1])))
    cells = [
        f"{name} {path.name}",
        f"{np.mean(scores <= UNFAMILIAR_ABOVE):.1%}",
        f"{np.mean(other_scores > UNFAMILIAR_ABOVE):.1%}",
        f"{np.mean(other_scores > np.quantile(scores, 0.95)):.1%}",
        f"{confident_before:.1%} → {confident_after:.1%}",
        f"{before['accuracy']:.1%} → {after['accuracy']:.1%}",
        *(f"{before[key]:.3f} → {after[key]:.3f}" for key in ("calibration_error", "log_loss")),
        f"{plain_ms:.2f} ms {guarded_ms / plain_ms - 1:+.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", metavar="SET=FILE")
    parser.add_argument("--development", action="store_true", help="Use unlabelled photos instead of the test photos.")
    parser.add_argument("--others", type=int, default=300, help="The number of photos from each other set.")
    options = parser.parse_args()
    print(
        "| Student | Own photos kept | Others' called unfamiliar | That, if exactly 95% were kept "
        "| Others' above 0.8 confidence | Accuracy | Calibration error | Log loss | Latency |"
    )
    print("|---" * 9 + "|")
    for name, _, path in (argument.partition("=") for argument in options.models):
        with tempfile.TemporaryDirectory() as directory:
            print(measure_model(Path(shutil.copy(path, directory)), name, options), flush=True)


if __name__ == "__main__":
    main()

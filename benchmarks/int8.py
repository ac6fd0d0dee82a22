"""Compare an int8 ONNX file's latency with its float file's, and list the kernels that ONNX Runtime runs for it.

    python benchmarks/int8.py student.onnx student.int8.onnx [MORE.int8.onnx ...]

It needs only NumPy and ONNX Runtime. A fully integer file's checksum of logits should be the same on CPUs with and
without VNNI.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

ROUND_COUNT, RUNS_PER_ROUND = 20, 10


def create_session(path: Path, profile_directory: str | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile_directory:
        options.enable_profiling, options.profile_file_prefix = True, f"{profile_directory}/profile"
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def measure_latencies_ms(paths: list[Path], inputs: dict[str, np.ndarray]) -> np.ndarray:
    """The time of each run, shape (file_count, run_count). The files alternate, so that they share any contention."""
    sessions = [create_session(path) for path in paths]
    latencies: list[list[float]] = [[] for _ in paths]
    for _ in range(ROUND_COUNT):
        for session, times in zip(sessions, latencies, strict=True):
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                session.run(None, inputs)
                times.append(1000 * (time.perf_counter() - start))
    return np.array(latencies)


def count_kernels(path: Path, inputs: dict[str, np.ndarray]) -> Counter[str]:
    with tempfile.TemporaryDirectory() as directory:
        session = create_session(path, directory)
        session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    return Counter(event["args"]["op_name"] for event in events if event["cat"] == "Node")


def main() -> None:
    paths = [Path(argument) for argument in sys.argv[1:]]
    if len(paths) < 2:
        sys.exit(__doc__)
    shape = create_session(paths[0]).get_inputs()[0].shape[1:]
    images = np.random.default_rng(0).integers(0, 256, (8, *shape)).astype(np.float32) / 255
    latencies = measure_latencies_ms(paths, {"images": images[:1]})
    print(f"ONNX Runtime {onnxruntime.__version__}, one image of shape {shape}, one thread")
    for path, times in zip(paths, latencies, strict=True):
        [logits] = create_session(path).run(None, {"images": images})
        print(
            f"{path}: {path.stat().st_size / 1e6:.2f} MB, best {times.min():.3f} ms, median {np.median(times):.3f} ms, "
            f"{latencies[0].min() / times.min():.2f} times as fast as the first file, "
            f"checksum {hashlib.sha256(logits.tobytes()).hexdigest()[:8]}, first logit {logits[0, 0]:.6f}"
        )
        kernel_counts = count_kernels(path, {"images": images[:1]})
        print("   ", ", ".join(f"{count} {kernel}" for kernel, count in kernel_counts.most_common()))


if __name__ == "__main__":
    main()

"""Measure the size, latency and throughput of model files, on one CPU thread."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stillhouse.inference.model import InferenceModel
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.safetensors_header import BACKBONES_FILE

BENCHMARK_SECONDS = 1.2
ROUND_SECONDS = 0.03
BATCH_SECONDS = 0.2
MIN_ROUNDS = 6
TORCH_SECONDS = 0.5

BenchmarkResult = dict[str, float]  # bytes, latency_ms and images_per_second


def benchmark_models(
    models: Mapping[Path, InferenceModel], images: np.ndarray, seconds: float | None = None
) -> dict[Path, BenchmarkResult]:
    """Time `models`, each opened on one thread from the file that is its key, on prepared `images`.

    Contention can only slow a model down, so each figure is the best of many rounds, interleaved among the models.
    There are at least MIN_ROUNDS, over at least `seconds`, which defaults to BENCHMARK_SECONDS.
    """
    timers = {path: ModelTimer(model, path, images) for path, model in models.items()}
    round_count = 0
    deadline = time.perf_counter() + (BENCHMARK_SECONDS if seconds is None else seconds)
    while time.perf_counter() < deadline or round_count < MIN_ROUNDS:
        for timer in timers.values():
            timer.run_round()
        round_count += 1
    return {path: timer.result for path, timer in timers.items()}


def benchmark_onnx_files(
    paths: Sequence[Path], images: np.ndarray, seconds: float | None = None
) -> list[BenchmarkResult]:
    """`benchmark_models` for the ONNX files at `paths`."""
    results = benchmark_models({path: OnnxModel(path, thread_count=1) for path in paths}, images, seconds)
    return [results[path] for path in paths]


def benchmark_torch_model(path: Path, images: np.ndarray) -> BenchmarkResult:
    """Time the model.safetensors at `path` in PyTorch on prepared `images`, for a model that is not exported.

    No selection depends on the result, so a model that takes over TORCH_SECONDS runs only once after its warm-up.
    """
    import torch

    from stillhouse.models.torch_inference import TorchModel

    model = TorchModel(path)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        deadline = time.perf_counter() + TORCH_SECONDS
        timer = ModelTimer(model, path, images)
        while time.perf_counter() < deadline:
            timer.run_round()
    finally:
        torch.set_num_threads(thread_count)
    backbones = path.with_name(BACKBONES_FILE)
    return timer.result | {"bytes": sum(file.stat().st_size for file in (path, backbones) if file.exists())}


class ModelTimer:
    """Keeps a model's best latency and throughput over the rounds so far in `result`."""

    def __init__(self, model: InferenceModel, path: Path, images: np.ndarray) -> None:
        self.model = model
        self.single_input = model.prepare_inputs(images[:1])
        model.run_batch(self.single_input)  # warm-up: the first run allocates memory
        seconds = measure_run_seconds(model, self.single_input)
        batch_size = int(np.clip(BATCH_SECONDS / seconds, 1, model.batch_size))
        self.batch_input = model.prepare_inputs(images[np.arange(batch_size) % len(images)])
        self.result = {"bytes": path.stat().st_size, "latency_ms": 1000 * seconds, "images_per_second": 1 / seconds}

    def run_round(self) -> None:
        seconds = batch_seconds = measure_run_seconds(self.model, self.single_input)
        if len(self.batch_input) > 1:
            batch_seconds = measure_run_seconds(self.model, self.batch_input)
        self.result["latency_ms"] = min(self.result["latency_ms"], 1000 * seconds)
        self.result["images_per_second"] = max(self.result["images_per_second"], len(self.batch_input) / batch_seconds)


def measure_run_seconds(model: InferenceModel, inputs: np.ndarray) -> float:
    """Estimate the duration of one run without preemption, from ROUND_SECONDS of runs."""
    wall_times: list[float] = []
    cpu_start = time.thread_time()
    cpu_time = 0.0
    while cpu_time < ROUND_SECONDS:
        start = time.perf_counter()
        model.run_batch(inputs)
        wall_times.append(time.perf_counter() - start)
        cpu_time = time.thread_time() - cpu_start
    # Some short runs escape preemption. No long one does, but the thread's CPU clock stops while it is preempted.
    return min(min(wall_times), cpu_time / len(wall_times))

from types import SimpleNamespace

import numpy as np
import pytest

from stillhouse.export import benchmark

IMAGES = np.zeros((2, 3, 8, 8), np.uint8)


@pytest.mark.parametrize(("image_seconds", "max_seconds"), [(0.001, 2.5), (0.2, 5)])
@pytest.mark.parametrize("burst_start", [0, 0.5, 1])
def test_timings_ignore_a_burst_of_contention(tmp_path, monkeypatch, image_seconds, max_seconds, burst_start):
    """On a fake clock, everything takes three times as long for one second."""
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = clock.thread_time = lambda: clock.now

    def run_batch(pixels):
        slowdown = 3 if burst_start <= clock.now < burst_start + 1 else 1
        clock.now += slowdown * image_seconds * (len(pixels) + 1) / 2

    monkeypatch.setattr(benchmark, "time", clock)
    monkeypatch.setattr(
        benchmark,
        "OnnxModel",
        lambda path, thread_count: SimpleNamespace(prepare_inputs=np.asarray, run_batch=run_batch, batch_size=9),
    )
    (tmp_path / "model").write_bytes(b"12345")
    batch_size = 9 if image_seconds < 0.1 else 1
    throughput = batch_size / (image_seconds * (batch_size + 1) / 2)
    expected = {"bytes": 5, "latency_ms": 1000 * image_seconds, "images_per_second": throughput}
    assert benchmark.benchmark_onnx_files([tmp_path / "model"], IMAGES)[0] == pytest.approx(expected)
    assert clock.now < max_seconds


def test_timings_exclude_preemption(monkeypatch):
    clock = SimpleNamespace(cpu=0.0)
    clock.thread_time, clock.perf_counter = lambda: clock.cpu, lambda: 2 * clock.cpu

    def run_batch(pixels):
        clock.cpu += 0.2

    monkeypatch.setattr(benchmark, "time", clock)
    assert benchmark.measure_run_seconds(
        SimpleNamespace(prepare_inputs=np.asarray, run_batch=run_batch), IMAGES
    ) == pytest.approx(0.2)

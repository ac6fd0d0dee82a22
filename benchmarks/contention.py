"""Time the default student's step alone, and beside busy processes on the same cores."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.pipeline.process_settings import limit_thread_spinning, reuse_freed_memory

WARMUP_STEPS = 5


@contextmanager
def run_busy_processes(process_count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(process_count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_step_seconds(process_counts: list[int], seconds: float) -> Iterator[float]:
    """The mean time of a step beside each number of busy processes. Pixels and teacher outputs are noise."""
    import numpy as np
    import torch

    from stillhouse.config import AugmentationConfig, ComputeConfig, LossConfig, ModelConfig, StudentConfig
    from stillhouse.distillation import StudentObjective
    from stillhouse.models.classifier import Classifier
    from stillhouse.scaffold.architectures import MOBILENET_V3
    from stillhouse.training.data_loader import BatchLoader
    from stillhouse.training.device import DeviceContext
    from stillhouse.training.trainer import TrainingStep

    loss, augment = LossConfig(responses=1, features=16), AugmentationConfig(crop=1, turn=0.6, flip=0.5, tone=0.6)
    settings = StudentConfig(
        subsets=["unlabeled"],
        loss=loss,
        steps=1,
        batch_size=64,
        freeze=list(MOBILENET_V3.frozen_layers),
        augment=augment,
    )
    student = Classifier(
        ModelConfig(architecture="timm:mobilenetv3_small_100", size=[160, 160]), [3, 166, 222], "abcdef"
    )
    rng = np.random.default_rng(0)
    arrays = {
        "images": rng.integers(0, 256, (256, *student.shape), np.uint8),
        "logits": rng.standard_normal((256, 6), np.float32),
        "features": rng.standard_normal((256, 768), np.float32),
    }
    batches = BatchLoader(DeviceContext(ComputeConfig(device="cpu")), [arrays], 0, augment, [144, 144])
    step = TrainingStep(
        StudentObjective(student, settings, 0, torch.from_numpy(arrays["features"])).train(), batches, settings
    )
    stream = batches.iter_batches(settings.batch_size, seed=0)
    for _ in range(WARMUP_STEPS):
        step(next(stream))
    for process_count in process_counts:
        with run_busy_processes(process_count):
            step_count, start_time = 0, time.perf_counter()
            while time.perf_counter() - start_time < seconds:
                step(next(stream))
                step_count += 1
            step_seconds = (time.perf_counter() - start_time) / step_count
        yield step_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 4], help="numbers of busy processes")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    limit_thread_spinning()
    reuse_freed_memory()
    for count, result in zip(options.busy, measure_step_seconds(options.busy, options.seconds), strict=True):
        print(f"beside {count} busy processes: {1000 * result:.0f} ms for a step")

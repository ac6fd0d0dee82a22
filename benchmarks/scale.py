"""Each stage's time and private memory at some number of unlabelled images, and at ten times as many images and steps.

The files are Fashion-MNIST images, each marked in its corner to be unlike the others. They serve only as a load.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.fashion import DATA, get_labels
from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.pipeline.graph import build_stage_graph
from tests.sandbox import Sandbox

SMALL_MODELS = {
    "prepare.size": 64,
    "prepare.color": True,
    "teacher.model": {
        "architecture": "frozen",
        "backbones": [{"architecture": "timm:test_vit", "size": 32, "arguments": {"depth": 1}}],
    },
    "student": {"architecture": "mlp", "hidden": [64], "size": 28},
    "supervised_student.freeze": [],
    "distill_hybrid.freeze": [],
    "distill_hybrid.train_scale": 1,
}


def write_images(directory: Path, count: int) -> None:
    for row, (pixels, label) in enumerate(zip(DATA.get_images("labeled")[:2000], get_labels("labeled"), strict=False)):
        (directory / f"labeled/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0]).save(directory / f"labeled/{label}/{row}.png")
    (directory / "unlabeled").mkdir()
    images = DATA.get_images("unlabeled")
    for row in range(count):
        pixels = images[row % len(images), 0].copy()
        pixels[:2, :2] = 20 * (row // len(images))
        Image.fromarray(pixels).save(directory / f"unlabeled/{row}.png", compress_level=0)


def measure_stage(project: Sandbox, stage: str, prefix: str) -> tuple[float, float]:
    """Seconds of the whole `dvc repro -s`, and the peak megabytes of the stage's process in anonymous memory."""
    start_time, peak, job = time.perf_counter(), 0, project.start(f"{prefix}dvc repro -s {stage} >log 2>&1")
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(job.pid).children(recursive=True):
                if "stillhouse.pipeline" in process.cmdline():
                    peak = max(peak, (memory := process.memory_info()).rss - memory.shared)
        time.sleep(0.05)
    if job.returncode:
        raise SystemExit((project.root / "log").read_text())
    return time.perf_counter() - start_time, peak / 1e6


def measure_pipeline(count: int, prefix: str) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_images(directory := Path(temporary_directory), count)
        Sandbox(directory).run("stillhouse init project --labeled labeled --unlabeled unlabeled")
        project = Sandbox(directory / "project")
        del project.environment["OMP_NUM_THREADS"]
        steps = {f"{name}.steps": count // 128 for name in Project(project.root).params.get_dataset("images").students}
        project.set(SMALL_MODELS | steps, "datasets.images.")
        project.run("stillhouse repair")
        stages = [
            "check",
            *(
                f"{name}@images"
                for name in build_stage_graph("images", Project(project.root).params.get_dataset("images"))
            ),
        ]
        return {stage.partition("@")[0]: measure_stage(project, stage, prefix) for stage in stages}


def format_growth(before: float, after: float) -> str:
    return f"{before:.0f} → {after:.0f} (×{after / before:.1f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cgroup", help="a cgroup.procs file with a memory cap, for the stages to run in")
    parser.add_argument("--count", type=int, default=20_000)
    options = parser.parse_args()
    prefix = f"echo $$ > '{options.cgroup}'; " if options.cgroup else ""
    small, large = measure_pipeline(options.count, prefix), measure_pipeline(10 * options.count, prefix)
    print_table(
        [
            {
                "stage": stage,
                "seconds": format_growth(small[stage][0], seconds),
                "private MB": format_growth(small[stage][1], memory),
            }
            for stage, (seconds, memory) in large.items()
        ]
    )

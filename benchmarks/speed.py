"""Time Stillhouse, torchdistill and a hand-written loop, interleaved, each run in a fresh process."""

import argparse
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import numpy as np

from benchmarks import contenders, teachers
from benchmarks.contenders import BATCH_SIZE, Job
from benchmarks.fashion import DATA
from benchmarks.stopwatch import Stopwatch
from benchmarks.tables import print_table
from stillhouse.pipeline.process_settings import reuse_freed_memory

SIZES = {"small": (20_000, 256), "large": (55_000, 1024)}  # images, and the student's hidden units
CONTENDERS: dict[str, Callable[[Job], Stopwatch]] = {
    "torchdistill": contenders.run_torchdistill,
    "torchdistill, channels-last": partial(contenders.run_torchdistill, channels_last=True),
    "hand-written": contenders.run_hand_written,
    "Stillhouse, fp32": partial(contenders.run_stillhouse, precision="fp32"),
    "Stillhouse": partial(contenders.run_stillhouse, precision="auto"),
    "Stillhouse, own recipe": partial(contenders.run_stillhouse, precision="auto", own_recipe=True),
}


def measure_contender(name: str, size: str) -> tuple[Stopwatch, int, float]:
    reuse_freed_memory()  # for every contender
    count, hidden = SIZES[size]
    job = Job(np.concatenate([DATA.get_images("unlabeled"), DATA.get_images("labeled")])[:count], hidden)
    CONTENDERS[name](Job(job.images[:BATCH_SIZE], hidden))  # warm up
    stopwatch = CONTENDERS[name](job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return stopwatch, job.steps * BATCH_SIZE, peak


def compare_contenders(size: str, rounds: int) -> None:
    runs: dict[str, list[tuple[Stopwatch, int, float]]] = {name: [] for name in CONTENDERS}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.contenders", "torch._dynamo"])
    for name in list(CONTENDERS) * rounds:
        with ProcessPoolExecutor(1, context) as pool:
            runs[name].append(pool.submit(measure_contender, name, size).result())

    target = min(stopwatch.curve[-1][1] for results in runs.values() for stopwatch, _, _ in results)
    seconds = {name: median(stopwatch.curve[-1][0] for stopwatch, _, _ in results) for name, results in runs.items()}
    rows: list[dict[str, object]] = []
    for name, results in runs.items():
        stopwatches, images_seen = [stopwatch for stopwatch, _, _ in results], results[0][1]
        training = median(stopwatch.curve[-1][0] - stopwatch.scoring_seconds for stopwatch in stopwatches)
        target_seconds = median(stopwatch.get_seconds_to_accuracy(target) for stopwatch in stopwatches)
        rows.append(
            {
                "loop": name,
                "images/s": f"{images_seen / seconds[name]:,.0f}",
                "scoring excluded": f"{images_seen / training:,.0f}" if stopwatches[0].scoring_seconds else "–",
                "× torchdistill": f"{seconds['torchdistill'] / seconds[name]:.1f}",
                "× hand-written": f"{seconds['hand-written'] / seconds[name]:.2f}",
                "validation": f"{median(stopwatch.curve[-1][1] for stopwatch in stopwatches):.1%}",
                f"seconds to {target:.1%}": f"{target_seconds:.1f}",
                "peak MB": f"{max(peak for _, _, peak in results):.0f}",
            }
        )
    print("{}: {:,} images, student 784-{}-10\n".format(size, *SIZES[size]))
    print_table(rows)


def compare_teachers(rounds: int) -> None:
    reuse_freed_memory()
    pairs = [(teachers.run_plain_loop(seed), teachers.run_stillhouse(seed)) for seed in range(rounds)]
    print("Seconds until the teacher reaches 91% on validation\n")
    print_table([{"plain loop": f"{a:.1f}", "Stillhouse": f"{b:.1f}", "ratio": f"{a / b:.1f}"} for a, b in pairs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SIZES, "teacher"], help="small, large or teacher")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        if part == "teacher":
            compare_teachers(options.rounds)
        else:
            compare_contenders(part, options.rounds)

"""Time Stillhouse, torchdistill and a hand-written loop to the same accuracy, on built image projects."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks import photo_contenders as contenders
from benchmarks.photo_contenders import DATASET, STUDENT, Job
from benchmarks.stopwatch import Stopwatch
from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.pipeline.process_settings import reuse_freed_memory
from stillhouse.teacher.score_store import ScoreStore

TIMED_STEPS, ROUNDS = 10, 5
SCHEDULE_FACTORS = (0.5, 1, 2, 4)


def create_job(project: Project, **changes: object) -> Job:
    return Job(project, project.params.get_dataset(DATASET).students[STUDENT].model_copy(update=changes))


def find_shortest_schedule(run: Callable[[Job], Stopwatch], project: Project, target: float) -> tuple[int, Stopwatch]:
    """The first of SCHEDULE_FACTORS times the recipe's steps whose final accuracy reaches `target`, or the last."""
    for factor in SCHEDULE_FACTORS:
        steps = round(factor * create_job(project).settings.steps)
        stopwatch = run(create_job(project, steps=steps))
        if stopwatch.curve[-1][1] >= target:
            break
    return steps, stopwatch


def compare_loops(project: Project, target: float, torchdistill_steps: int) -> None:
    """Each loop scores the images once, and that time is added to the training time of its shortest schedule."""
    job = create_job(project)
    rows: list[dict[str, object]] = []
    total_seconds = []
    for name, score, train in (
        ("Stillhouse", contenders.score_with_stillhouse, contenders.run_stillhouse),
        ("hand-written", contenders.score_by_hand, contenders.run_hand_written),
    ):
        teacher = job.load_teacher()
        start_time = time.perf_counter()
        teacher_outputs = score(job, teacher)
        scoring_seconds = time.perf_counter() - start_time
        steps, stopwatch = find_shortest_schedule(partial(train, teacher_outputs=teacher_outputs), project, target)
        training_seconds, accuracy = stopwatch.curve[-1]
        total_seconds.append(scoring_seconds + training_seconds)
        rows.append(
            {"loop": name, "steps": steps, "accuracy": f"{accuracy:.1%}", "scoring, s": f"{scoring_seconds:.0f}"}
        )

    # Its measured step time, with the hand-written loop's schedule.
    online = contenders.run_torchdistill(create_job(project, steps=steps), torchdistill_steps)
    total_seconds.append(online.curve[-1][0] / min(torchdistill_steps, steps) * steps)
    accuracy_text = f"{online.curve[-1][1]:.1%}" if torchdistill_steps >= steps else "projected"
    rows.append({"loop": "torchdistill", "steps": steps, "accuracy": accuracy_text, "scoring, s": "–"})
    print(f"{project.layout.root.name}: {len(job.arrays['images']):,} photos, target {target:.1%}\n")
    for row, seconds in zip(rows, total_seconds, strict=True):
        row["in all, s"] = format_relative_time(seconds, total_seconds[0])
    print_table(rows)


def format_relative_time(seconds: float, reference_seconds: float) -> str:
    return f"{seconds:.0f} (×{seconds / reference_seconds:.2f})"


def compute_step_ms(stopwatch: Stopwatch) -> float:
    """Of a run whose curve has a point for every step. The first step, which sets things up, is left out."""
    return 1000 * median(after - before for (before, _), (after, _) in pairwise(stopwatch.curve))


def compare_steps(project: Project) -> None:
    store = ScoreStore(project.layout.get_output_directory(DATASET) / "score")
    teacher_outputs = {
        column: torch.cat([torch.tensor(store.read_array(subset, column)) for subset in ("labeled", "unlabeled")])
        for column in ("logits", "features")
    }
    rows: list[dict[str, object]] = []
    for layers, frozen in {"the recipe's": create_job(project).settings.freeze, "all": []}.items():
        job = create_job(project, steps=TIMED_STEPS, freeze=frozen)
        job.evaluation_subset = None
        rounds = [
            (
                contenders.run_hand_written(job, teacher_outputs),
                contenders.run_hand_written(job, teacher_outputs, bf16=True),
                contenders.run_stillhouse(job, teacher_outputs),
            )
            for _ in range(ROUNDS)
        ]
        fp32, bf16, stillhouse_result = (
            median(map(compute_step_ms, stopwatches)) for stopwatches in zip(*rounds, strict=True)
        )
        times = {
            "plain fp32, ms": f"{fp32:.0f}",
            "plain bf16, ms": f"{bf16:.0f}",
            "Stillhouse, ms": f"{stillhouse_result:.0f}",
        }
        rows.append({"layers trained": layers, **times, "ratio": f"{min(fp32, bf16) / stillhouse_result:.2f}"})
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", type=Path)
    parser.add_argument(
        "--target", type=float, help="the test accuracy to reach, such as 0.868; without it, single steps are timed"
    )
    parser.add_argument(
        "--torchdistill-steps", type=int, default=8, help="with fewer than the schedule's, it is projected"
    )
    options = parser.parse_args()
    reuse_freed_memory()  # for every contender
    for root in options.projects:
        if options.target:
            compare_loops(Project(root), options.target, options.torchdistill_steps)
        else:
            compare_steps(Project(root))

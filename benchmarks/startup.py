"""The fixed cost of `stillhouse run` on a photo set, with and without the fork server.

The directory holds labeled/, unlabeled/ and test/. The students take two steps, and the teacher is a tiny backbone, so
what remains is imports, checks, hashing, DVC, MLflow, `prepare`, the students' evaluation, export and the report.
"""

import argparse
import re
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from shlex import quote

from benchmarks.tables import print_table
from stillhouse import Project
from tests.sandbox import Sandbox

TINY_TEACHER = {
    "model": {"architecture": "frozen", "backbones": [{"architecture": "timm:test_resnet", "size": 32}]},
    "train": "probe",
    "verify": False,
}


def measure_stages(project: Sandbox, **environment: str) -> dict[str, float]:
    """Return the seconds from each stage's first line to the next stage's, which includes DVC's and MLflow's work."""
    start_times = {"start of DVC": time.perf_counter()}
    lines = []
    with project.start("stillhouse run", **environment) as process:
        for line in process.stdout or ():
            lines.append(line)
            if match := re.match(r"stage \d+ of \d+: (\w+)", line):
                start_times[match[1]] = time.perf_counter()
    if process.returncode:
        raise SystemExit("".join(lines))
    times = [*start_times.values(), time.perf_counter()]
    return {name: end - start for name, (start, end) in zip(start_times, pairwise(times), strict=True)}


def measure_run(data: Path, uses_fork_server: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        parent, project = Sandbox(Path(directory, "parent")), Sandbox(Path(directory, "parent/project"))
        del parent.environment["OMP_NUM_THREADS"], project.environment["OMP_NUM_THREADS"]
        parent.root.mkdir()
        subsets = " ".join(f"--{name} {quote(str(data / name))}" for name in ("labeled", "unlabeled", "test"))
        start_time = time.perf_counter()
        parent.run(f"stillhouse init project {subsets} --flip")
        seconds = {"init": time.perf_counter() - start_time}

        students = Project(project.root).params.get_dataset("images").students
        project.set(
            {"teacher": TINY_TEACHER, "small_objects": None} | {f"{name}.steps": 2 for name in students},
            "datasets.images.",
        )
        environment = {"STILLHOUSE_FORK_SERVER": str(int(uses_fork_server))}
        seconds |= measure_stages(project, **environment)
        seconds["total"] = sum(seconds.values())
        return seconds | {"a second run, with nothing to do": sum(measure_stages(project, **environment).values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    data_directory = parser.parse_args().directory.resolve()
    forked, unforked = (measure_run(data_directory, uses_fork_server) for uses_fork_server in (True, False))
    print_table(
        [{"seconds": name, "fork server": f"{forked[name]:.1f}", "without": f"{unforked[name]:.1f}"} for name in forked]
    )

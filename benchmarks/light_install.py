"""Install runtime/ with pip, from a wheel and from the checkout's last commit, and measure its size and start-up."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import print_table
from tests.sandbox import CHECKOUT, Sandbox

REPEATS = 7
PYTHON_PREDICTION = "import sys, stillhouse; stillhouse.load(sys.argv[1]).predict(sys.argv[2])"


def measure_disk_usage(directory: Path) -> int:
    return sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))


def run_command(sandbox: Sandbox, *command: str | Path) -> tuple[float, bytes]:
    """The seconds that `command` takes, and its output."""
    start_time = time.perf_counter()
    output = subprocess.check_output(command, cwd=sandbox.root, env=sandbox.environment)
    return time.perf_counter() - start_time, output


def measure_install(sandbox: Sandbox, name: str, requirement: str, model: Path, photos: Path) -> dict[str, object]:
    environment = sandbox.root / name
    run_command(sandbox, sys.executable, "-m", "venv", environment)
    empty_bytes = measure_disk_usage(environment)
    run_command(sandbox, environment / "bin/pip", "install", "-qq", "-c", CHECKOUT / "constraints.txt", requirement)
    row: dict[str, object] = {
        "source": name,
        "MB on disk": f"{(measure_disk_usage(environment) - empty_bytes) / 1e6:.0f}",
        "MB of the empty environment": f"{empty_bytes / 1e6:.0f}",
    }
    photo = next(photos.rglob("*.jpg"))
    commands: dict[str, list[str | Path]] = {
        "`predict`": [environment / "bin/stillhouse", "predict", model, photo],
        "Python": [environment / "bin/python", "-c", PYTHON_PREDICTION, model, photo],
    }
    for title, command in commands.items():
        seconds = [run_command(sandbox, *command)[0] for _ in range(REPEATS)]
        row[f"{title}, seconds: first run, median"] = f"{seconds[0]:.2f}, {statistics.median(seconds):.2f}"
    outputs = {
        run_command(sandbox, directory / "stillhouse", "predict", model, photos)[1]
        for directory in (environment / "bin", Path(sys.executable).parent)
    }
    return row | {"output equals the full install's": len(outputs) == 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an exported student.onnx")
    parser.add_argument("photos", type=Path, help="a directory of JPEGs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        sandbox = Sandbox(Path(temporary_directory))
        for variable in ("OMP_NUM_THREADS", "PYTHONPATH"):
            sandbox.environment.pop(variable, None)
        run_command(sandbox, "sh", CHECKOUT / "scripts/uv.sh", "build", "-q", "-o", ".", CHECKOUT / "runtime")
        requirements = {
            "wheel": str(next(sandbox.root.glob("*.whl"))),
            "git": f"git+{CHECKOUT.as_uri()}#subdirectory=runtime",
        }
        paths = options.model.resolve(), options.photos.resolve()
        print_table([measure_install(sandbox, *item, *paths) for item in requirements.items()])

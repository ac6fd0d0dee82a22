"""Stillhouse with no edits, beside two ways to fine-tune the same network on the labels alone.

Each directory holds labeled/<class>/, unlabeled/ and test/<class>/. Every file is tested through `stillhouse predict`.
"""

import argparse
import csv
import io
import tempfile
import time
from pathlib import Path
from shlex import quote

import numpy as np

from benchmarks import finetunes
from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.export.benchmark import benchmark_onnx_files
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.scaffold.effort import EFFORTS
from tests.sandbox import Sandbox

BASELINES = {"timm": finetunes.finetune_with_timm, "fastai": finetunes.finetune_with_fastai}
Row = dict[str, object]


def create_sandbox(directory: Path) -> Sandbox:
    sandbox = Sandbox(directory)
    del sandbox.environment["OMP_NUM_THREADS"]
    return sandbox


def evaluate_file(data: Path, name: str, file: Path, seconds: float) -> Row:
    predictions = csv.DictReader(
        io.StringIO(create_sandbox(file.parent).run(f"stillhouse predict {file.name} {quote(str(data))}/test"))
    )
    is_correct = [Path(row["path"]).relative_to(data / "test").parts[0] == row["label"] for row in predictions]
    [speed] = benchmark_onnx_files([file], np.zeros((1, *OnnxModel(file).shape), np.uint8))
    return {
        "data": data.name,
        "model": name,
        "test accuracy": f"{np.mean(is_correct):.1%}",
        "ms": f"{speed['latency_ms']:.2f}",
        "bytes": f"{speed['bytes']:,}",
        "minutes": f"{seconds / 60:.1f}",
    }


def compare_models(data: Path, temporary_directory: Path, efforts: list[str], baselines: list[str]) -> list[Row]:
    subsets = " ".join(f"--{name} {quote(str(data / name))}" for name in ("labeled", "unlabeled", "test"))
    rows = []
    for effort in efforts:
        name = f"{data.name}-{effort}"
        start_time = time.perf_counter()
        log = create_sandbox(temporary_directory).run(
            f"stillhouse init {quote(name)} {subsets} --flip --effort {effort}"
        )
        log += create_sandbox(temporary_directory / name).run("stillhouse run", seconds=24 * 3600)
        seconds = time.perf_counter() - start_time
        (temporary_directory / f"{name}.log").write_text(log)
        project = Project(temporary_directory / name)
        export = project.layout.get_output_directory("images") / "export"
        rows.append(evaluate_file(data, f"{effort} ({project.results().source})", export / "student.onnx", seconds))
        rows.append(evaluate_file(data, f"{effort}, int8", export / "student.int8.onnx", seconds))
    network = project.params.get_dataset("images").get_model_config(project.results().source)
    for name in baselines:
        start_time = time.perf_counter()
        model = BASELINES[name](data / "labeled", network)
        seconds = time.perf_counter() - start_time
        write_onnx(model, file := temporary_directory / f"{data.name}-{name}.onnx")
        rows.append(evaluate_file(data, name, file, seconds))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--efforts", nargs="+", choices=EFFORTS, default=["quick", "standard"])
    parser.add_argument("--rivals", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--keep", type=Path, help="a directory to leave the projects in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        output_directory = (options.keep or Path(temporary)).resolve()
        output_directory.mkdir(parents=True, exist_ok=True)
        for directory in options.directories:
            print_table(compare_models(directory.resolve(), output_directory, options.efforts, options.rivals))

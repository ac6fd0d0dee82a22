"""record.json: a stage's settings, inputs, outputs and metrics. Records are authoritative, and MLflow mirrors them."""

import os
import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stillhouse.errors import UserError
from stillhouse.files import FORMAT_VERSION, check_format_version, hash_value, list_files_under, read_json
from stillhouse.git import run_git
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.file_hashes import hash_file_cached

Record = dict[str, Any]
LIBRARIES = (
    *("stillhouse", "torch", "torchvision", "timm", "transformers", "numpy", "pillow"),
    *("onnx", "onnxscript", "onnxruntime", "dvc", "mlflow"),
)


def get_library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


def load_record(directory: Path) -> Record | None:
    """Return the record in a stage's output `directory`, or None if it is missing or is not valid JSON."""
    path = directory / "record.json"
    record = read_json(path)
    if record:
        check_format_version(record["format"], path)
    return record


def load_records(directories: Iterable[Path]) -> dict[Path, Record]:
    """Return the records by directory. Directories without one are omitted."""
    records = {directory: load_record(directory) for directory in directories}
    return {directory: record for directory, record in records.items() if record}


def hash_paths(layout: ProjectLayout, paths: list[Path]) -> dict[str, str]:
    """Return the hash of each file at or under `paths`, other than record.json, by its POSIX path."""
    files = [file for path in paths for file in list_files_under(path) if file.name != "record.json"]
    files = list(dict.fromkeys(files))  # two threads must not write one cache file
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        return dict(zip(map(Path.as_posix, files), executor.map(partial(hash_file_cached, layout), files), strict=True))


def verify_inputs(layout: ProjectLayout, paths: list[Path], dataset: str) -> dict[str, str]:
    """Hash the input files under `paths`, and check each against the record of the stage that wrote it."""
    hashes = hash_paths(layout, paths)
    for record in load_records(layout.list_stage_directories(dataset)).values():
        for file, expected in record["outputs"].items():
            if any(Path(file).is_relative_to(path) for path in paths) and hashes.get(file) != expected:
                raise UserError(
                    f"{file} is damaged: its hash differs from the one that {record['stage']} recorded. "
                    f"Rebuild it with `dvc repro -f -s {record['stage']}@{dataset}`."
                )
    return hashes


def create_record(result: Record, start_time: float, end_time: float) -> Record:
    """Add an id and provenance to `result`. Recomputing a result gives the same id. Times are Unix seconds."""
    result = result | {"experiment": os.environ.get("DVC_EXP_NAME", "")}
    file_hashes = result["inputs"] | result["outputs"]
    data_hashes = {file: file_hash for file, file_hash in file_hashes.items() if file.startswith("data/prepared/")}
    head_commit = run_git(Path(), "rev-parse", "-q", "--verify", "HEAD") or ""
    return {
        "format": FORMAT_VERSION,
        "id": hash_value({key: value for key, value in result.items() if key != "metrics"}),
        **result,
        "data_hash": hash_value(data_hashes),
        "git_commit": os.environ.get("DVC_EXP_BASELINE_REV") or head_commit,
        "versions": get_library_versions(),
        "started": start_time,
        "ended": end_time,
    }

"""List the files that params.yaml names and DVC does not track, with their side files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stillhouse.config import DatasetConfig, ImagesConfig, ModelConfig, ProjectConfig, TeacherConfig
from stillhouse.files import read_json, write_json
from stillhouse.inference.image_files import walk_files
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.file_hashes import hash_file_cached

DATA_PATH_KEYS = ("labeled", "unlabeled", "val", "test", "image_folder")
# Contains a separator or a file extension.
PATH_PATTERN = re.compile(r"(~/|[^~\0])[^\0]*[/.]\w[^\0]*")


def list_data_paths(layout: ProjectLayout, params: ProjectConfig) -> dict[str, str]:
    """List the unresolved paths of images, label files and weights, by their dotted keys in params.yaml."""
    paths: dict[str, str | None] = {}
    for name, dataset in params.datasets.items():
        paths[f"datasets.{name}.teacher.weights"] = dataset.teacher.weights
        if isinstance(dataset.prepare, ImagesConfig):
            paths |= {f"datasets.{name}.prepare.{key}": getattr(dataset.prepare, key) for key in DATA_PATH_KEYS}
        for key, model in list_models(dataset).items():
            paths |= {f"datasets.{name}.{key}.{part}": path for part, path in iter_model_paths(layout, model)}
    return {key: path for key, path in paths.items() if path}


def list_models(dataset: DatasetConfig) -> dict[str, ModelConfig]:
    """List the teacher's and the students' models, by their dotted keys in `dataset`."""
    student_models = {f"{name}.model": dataset.get_model_config(name) for name in dataset.students}
    teacher_models = {"teacher.model": dataset.teacher.model}
    if fine_tuned := get_fine_tuned_candidate(dataset):
        teacher_models["teacher.selection.fine_tuned.model"] = fine_tuned.model
    if dataset.small_objects:
        teacher_models["small_objects.model"] = dataset.small_objects.model
    return teacher_models | student_models


def get_fine_tuned_candidate(dataset: DatasetConfig) -> TeacherConfig | None:
    return dataset.teacher.selection.fine_tuned if dataset.teacher.selection else None


def iter_model_paths(layout: ProjectLayout, model: ModelConfig) -> Iterator[tuple[str, str]]:
    """Yield each key of `model` that names a file or a directory, with that path."""
    if path := model.get_local_path(layout):
        yield "architecture", path
    for key, value in model.list_text_arguments():
        if key.endswith("checkpoint_path") or is_existing_path(layout, value):
            yield f"arguments.{key}", value
    for index, backbone in enumerate(model.backbones):
        for key, path in iter_model_paths(layout, backbone):
            yield f"backbones.{index}.{key}", path


def is_existing_path(layout: ProjectLayout, text: str) -> bool:
    """A bare word, such as `avg`, is not taken for a path even if a directory has that name."""
    if not PATH_PATTERN.fullmatch(text):
        return False
    return os.path.exists(layout.resolve_path(text))  # noqa: PTH110 (it takes names of any length)


def list_model_files(layout: ProjectLayout, model: ModelConfig) -> list[Path]:
    """List every file that building `model` reads, apart from code."""
    spec = model.provider_spec
    files: list[Path] = []
    for _, unresolved_path in iter_model_paths(layout, model):
        path = layout.resolve_existing_path(unresolved_path)
        files += list_visible_files(path) if path.is_dir() else [path]
        files += [path.parent / name for name in spec.side_files]
        if spec.has_onnx_external_data:
            files += [path.parent / name for name in list_onnx_external_data(layout, path)]
    return [file for file in files if file.is_file()]


def list_visible_files(directory: Path) -> list[Path]:
    """List the files at any depth, apart from hidden ones and those in hidden directories such as .git."""
    return [directory / name for name in walk_files(directory)]


def list_onnx_external_data(layout: ProjectLayout, path: Path) -> list[str]:
    """List the weight files that the ONNX file `path` names. Parsing takes seconds, so the list is cached by hash."""
    file_hash = hash_file_cached(layout, path)
    cache_path = layout.cache_directory / "hashes" / f"{file_hash}.json"
    cached_names = read_json(cache_path)
    if isinstance(cached_names, list):
        return cached_names
    import onnx

    try:
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
    except Exception:  # building the teacher reports it
        return []
    entries = [entry for tensor in iter_onnx_tensors(graph) for entry in tensor.external_data]
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    write_json(cache_path, names)
    return names


def iter_onnx_tensors(graph: Any) -> Iterator[Any]:
    """Yield the tensors of an ONNX graph, and of the subgraphs of its If and Loop nodes."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            for subgraph in (attribute.g, *attribute.graphs):
                yield from iter_onnx_tensors(subgraph)

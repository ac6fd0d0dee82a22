"""Generate dvc.yaml from the stage graph, preserving the stages and keys that a user has added."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from stillhouse.config import DatasetConfig, ProjectConfig
from stillhouse.config.params_file import dump_yaml, read_document
from stillhouse.files import write_atomic
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.graph import LAYOUT, StageNode, build_stage_graph

HEADER = "# Written by Stillhouse from params.yaml, and again when the stages change. Stages of your own are kept.\n"
# `exec` leaves no shell between DVC and a stage, so that the stage notices when DVC is killed.
COMMAND = "exec sh run-stage.sh"
# Metrics and learning curves are small, so git tracks them. Each has its section of dvc.yaml and its options.
GIT_TRACKED_OUTPUTS: dict[str, tuple[str, dict[str, str]]] = {
    "metrics.json": ("metrics", {}),
    "history.csv": ("plots", {"x": "step"}),
}

type Entry = dict[str, Any]  # one stage of dvc.yaml


def refresh_dvc_yaml(layout: ProjectLayout, params: ProjectConfig) -> bool:
    """Rewrite dvc.yaml if its generated stages do not match `params`, and return whether it was rewritten."""
    path = layout.dvc_yaml_path
    content = YAML(typ="safe").load(path) if path.exists() else {}
    actual_entries = {name: entry for name, entry in content.get("stages", {}).items() if is_generated_entry(entry)}
    expected_entries = build_entries(params)
    if actual_entries == expected_entries:
        return False
    document = dict(read_document(path)) if content else {}  # slower, but it preserves a user's comments
    user_entries = {name: entry for name, entry in document.get("stages", {}).items() if not is_generated_entry(entry)}
    write_atomic(path, HEADER + dump_yaml(document | {"stages": expected_entries | user_entries}))
    return True


def is_generated_entry(entry: Entry) -> bool:
    return str(entry.get("do", entry).get("cmd")).startswith(COMMAND)


def build_entries(params: ProjectConfig) -> dict[str, Entry]:
    """Return the generated stages by name. Data sets share a `foreach` entry, so DVC calls each `<name>@<dataset>`."""
    entries_by_stage: dict[str, dict[str, Entry]] = {}
    for dataset, settings in params.datasets.items():
        for name, node in build_stage_graph(dataset, settings).items():
            entries_by_stage.setdefault(name, {})[dataset] = build_entry(params, dataset, name, node)
    reports = [(LAYOUT.get_output_directory(dataset) / "report/record.json").as_posix() for dataset in params.datasets]
    return {
        "check": {
            "cmd": f"{COMMAND} check",
            "always_changed": True,
            "outs": [{LAYOUT.fingerprint_directory.as_posix(): {"persist": True}}],  # so that DVC never empties it
        },
        **{name: build_foreach_entry(entries) for name, entries in entries_by_stage.items()},
        "publish": {"cmd": f"{COMMAND} publish", "always_changed": True, "deps": reports},
    }


def build_entry(params: ProjectConfig, dataset: str, name: str, node: StageNode) -> Entry:
    """Return the entry for the stage `name` of `dataset`, with DVC's `${key}` in place of the data set's name."""
    settings = params.datasets[dataset]
    # DVC rejects a key that params.yaml omits. The fingerprint covers all keys, listed or not.
    param_keys = []
    if node.uses_compute and "compute" in params.model_fields_set:
        param_keys.append("compute")
    if node.script not in ("export", "report"):
        param_keys += [f"datasets.${{key}}.{key}" for key in node.settings if key in settings.model_fields_set]
    inputs = [
        LAYOUT.get_fingerprint_path(dataset, name),
        *node.inputs,
        *list_optional_start_files(dataset, settings, name),
    ]
    entry: Entry = {
        "cmd": f"{COMMAND} {name} ${{key}}",
        "params": param_keys,
        "deps": list(dict.fromkeys(map(format_path_template, inputs))),
        "outs": [],
    }
    for path in node.outputs:
        if node.model and path.name in GIT_TRACKED_OUTPUTS:
            section, options = GIT_TRACKED_OUTPUTS[path.name]
            entry[section] = [{format_path_template(path): {"cache": False, **options}}]
        else:
            entry["outs"].append(format_path_template(path))
    return entry


def format_path_template(path: Path) -> str:
    """Replace the data set's name in `path` with `${key}`."""
    parts = list(path.parts)
    dataset_index = 2 if parts[0] == "data" else 1  # data/prepared/<dataset>, or <directory>/<dataset>
    parts[dataset_index] = "${key}"
    return "/".join(parts)


def list_optional_start_files(dataset: str, settings: DatasetConfig, name: str) -> list[Path]:
    """List the baseline's weights for a later student that sets `start` explicitly, even to `fresh`.

    `dvc exp run -S` can then switch that student to the baseline without a change to dvc.yaml.
    """
    students = list(settings.students)
    if name not in students or "start" not in settings.students[name].model_fields_set:
        return []
    baseline = settings.find_student("baseline")
    if baseline not in students[: students.index(name)]:
        return []
    directory = LAYOUT.get_output_directory(dataset) / str(baseline)
    return [directory / "model.safetensors", directory / "starts.safetensors"]


def build_foreach_entry(entries_by_dataset: dict[str, Entry]) -> Entry:
    """Merge one stage's entries into a `foreach`. Dependencies that not all data sets share become DVC's `item`."""
    first, *others = entries_by_dataset.values()
    shared = dict(first)
    for section in ("params", "deps"):
        shared[section] = [line for line in first[section] if all(line in other[section] for other in others)]

    extra_dependencies = {}
    for dataset, entry in entries_by_dataset.items():
        paths = [path for path in entry["deps"] if path not in shared["deps"]]
        extra_dependencies[dataset] = [path.replace("${key}", dataset) for path in paths]
    item_count = max(map(len, extra_dependencies.values()))
    shared["deps"] += [f"${{item[{index}]}}" for index in range(item_count)]

    items = {}
    for dataset, paths in extra_dependencies.items():
        padding = first["deps"][0].replace("${key}", dataset)  # DVC needs `item_count` items for every data set
        items[dataset] = CommentedSeq(paths + [padding] * (item_count - len(paths)))
        items[dataset].fa.set_flow_style()
    return {"foreach": items, "do": {section: lines for section, lines in shared.items() if lines}}

"""A stage that reads a setting which it does not declare keeps a stale result after that setting is edited."""

import inspect

import pytest

from stillhouse import Project
from stillhouse.config.base import BaseConfig
from stillhouse.export import benchmark
from stillhouse.pipeline.graph import build_stage_graph
from stillhouse.pipeline.stage_runner import load_script, resolve_stage

# These decide which stages exist, so their effect is in the graph and in parts of a fingerprint of their own.
GRAPH_PROPERTIES = ("DatasetConfig.subsets", "DatasetConfig.students", "DatasetConfig.searches_small_objects")


def trace_settings(monkeypatch, params, dataset):
    """Returns a set that collects each `block.key`, or plain key of the data set, that is read from now on."""
    settings = params.get_dataset(dataset)
    keys_read = set()
    blocks = dict(settings) | {"compute": params.compute}
    prefixes = {id(block): f"{name}." for name, block in blocks.items() if isinstance(block, BaseConfig)}
    prefixes[id(settings)] = ""

    def record_keys(prefix, keys):
        keys_read.update(prefix + key for key in keys)
        return keys

    def get_attribute(config, name):
        value = object.__getattribute__(config, name)
        if id(config) not in prefixes or id(value) in prefixes:
            return value
        frame = inspect.currentframe().f_back
        prefix = prefixes[id(config)]
        if name == "model_dump":
            return lambda **options: record_keys(prefix, value(**options))
        if name == "model_copy" and frame.f_code.co_name == "adapt_students":  # it replaces only the students
            return value
        if not any(caller.f_code.co_qualname.startswith(GRAPH_PROPERTIES) for caller in (frame, frame.f_back)):
            fields = type(config).model_fields
            record_keys(prefix, fields if name == "model_copy" else {name} & fields.keys())
        return value

    monkeypatch.setattr(BaseConfig, "__getattribute__", get_attribute, raising=False)
    return keys_read


@pytest.mark.parametrize(("fixture", "dataset"), [("project", "shapes"), ("probe_project", "images")])
def test_a_stage_reads_only_the_settings_that_it_declares(request, monkeypatch, fixture, dataset):
    project = Project(request.getfixturevalue(fixture).root)
    params = project.params
    undeclared = {}
    monkeypatch.setattr(benchmark, "BENCHMARK_SECONDS", 0)
    for name, node in build_stage_graph(dataset, params.get_dataset(dataset)).items():
        stage = resolve_stage(project.layout, params, name, dataset).stage
        run_stage = load_script(node.script)
        (stage.output_directory / "record.json").unlink()  # its hashes cover timings, which a rerun changes
        with monkeypatch.context() as patch:
            keys_read = trace_settings(patch, params, dataset)
            run_stage(stage)
        assert keys_read
        undeclared[name] = {key for key in keys_read if not {key, key.partition(".")[0]} & set(node.settings)}
    assert {name: keys for name, keys in undeclared.items() if keys} == {}

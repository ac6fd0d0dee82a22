"""Each stage reads, imports and writes only the files that the stage graph declares."""

import json
from pathlib import Path

import pytest
from forking import run_forked
from sandbox import TINY

from stillhouse.config import load_params
from stillhouse.pipeline.code_hash import PACKAGE_DIRECTORY, hash_stage_code
from stillhouse.pipeline.graph import build_stage_graph

NODES = build_stage_graph("shapes", load_params(TINY).get_dataset("shapes"))


@pytest.mark.parametrize("stage", NODES)
def test_a_stage_uses_only_declared_files_and_is_deterministic(project, built_project, stage):
    node = NODES[stage]

    def list_files():
        return {*project.root.glob("outputs/**/*.*"), *project.root.glob("data/prepared/**/*.*")}

    # Delete the undeclared files, so that reading one fails.
    for file in list_files():
        if not any(file.is_relative_to(project.root / path) for path in node.inputs):
            file.unlink()
    inputs = list_files()
    script = Path(__file__).with_name("traced_stage.py")
    output = run_forked(project, f"python '{script}' {stage}", imports_project=True)
    imported = json.loads(output.splitlines()[-1])

    hashed = {
        str(file.relative_to(PACKAGE_DIRECTORY.parents[1])) for file in hash_stage_code(node.script, node.modules, True)
    }
    assert imported and set(imported) <= hashed
    assert list_files() - inputs == {project.root / path for path in node.outputs if path.name != "record.json"}
    directory = "data/prepared" if stage == "prepare" else f"outputs/shapes/{stage}"
    assert project.results(directory) == built_project.results(directory) != {}


def test_distilled_students_read_only_unlabeled_images_and_supervised_models_only_labeled():
    def get_subset_usage(stage):
        names = {path.name for path in NODES[stage].inputs}
        return {"labeled": any(name.startswith("labeled") for name in names), "unlabeled": "unlabeled" in names}

    for stage in ("teacher", "baseline_student", "supervised_student"):
        assert get_subset_usage(stage) == {"labeled": True, "unlabeled": False}
    for stage in ("distill_kl", "distill_hybrid"):
        assert get_subset_usage(stage) == {"labeled": False, "unlabeled": True}

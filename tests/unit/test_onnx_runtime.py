import os
import subprocess
import sys
from pathlib import Path

import pytest

from stillhouse import inference
from stillhouse.inference.onnx_model import OnnxModel

LOAD_AND_RUN = """
import importlib, logging, os, pathlib, sys
import numpy as np

def get_global_state():
    return dict(os.environ), logging.root.level, list(logging.root.handlers)

before = get_global_state()
importlib.import_module("stillhouse." + sys.argv[1])
from stillhouse.inference.onnx_model import OnnxModel

model = OnnxModel(pathlib.Path(sys.argv[2]))
model.compute_logits(np.zeros((2, *model.shape), np.uint8))
assert get_global_state() == before
assert not {"torch", "mlflow"} & set(sys.modules)
"""


@pytest.mark.parametrize("first_import", ["inference.onnx_model", "export.quantization"])
def test_running_a_model_writes_no_files_and_changes_no_global_state(tmp_path, first_import):
    student = Path(__file__).parents[1] / "stored/format1/student.onnx"
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, first_import, student], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []


def test_onnx_runtime_is_imported_by_one_module():
    sources = Path(inference.__file__).parents[1].rglob("*.py")
    statements = ("import onnxruntime", "from onnxruntime")
    importers = set()
    for path in sources:
        if any(line.strip().startswith(statements) for line in path.read_text().splitlines()):
            importers.add(path.name)
    assert importers == {"onnx_runtime.py"}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_onnx_runtime_respects_cpu_affinity():
    original_cpus = os.sched_getaffinity(0)
    restricted_cpus = {min(original_cpus)}
    threads_before = set(Path("/proc/self/task").iterdir())
    os.sched_setaffinity(0, restricted_cpus)
    try:
        model = OnnxModel(Path(__file__).parents[1] / "stored/format1/student.onnx")
        new_threads = set(Path("/proc/self/task").iterdir()) - threads_before
        assert all(os.sched_getaffinity(int(thread.name)) == restricted_cpus for thread in new_threads)
        assert model.session.get_session_options().intra_op_num_threads == 1
    finally:
        os.sched_setaffinity(0, original_cpus)

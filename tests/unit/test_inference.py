import ast
import subprocess
import sys
from pathlib import Path

import pytest

from stillhouse import inference

STORED_MODEL = Path(__file__).parents[1] / "stored/format3/student.onnx"
IMPORT_ALL_AND_PREDICT = """
import importlib, pkgutil, sys

class AllowlistFinder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "stillhouse", "numpy", "PIL", "onnxruntime"}:
            raise ModuleNotFoundError(name, name=name)

if sys.argv[2] == "minimal":
    sys.meta_path.insert(0, AllowlistFinder())

from stillhouse import inference

for module in pkgutil.iter_modules(inference.__path__):
    importlib.import_module(f"stillhouse.inference.{module.name}")
for name in inference.__all__:
    getattr(inference, name)
loaded = {"torch", "pandas", "pydantic", "mlflow", "tqdm", "pi_heif"} & set(sys.modules)
assert not loaded, loaded

import io, PIL.Image, stillhouse

PIL.Image.new("RGB", (20, 20)).save(file := io.BytesIO(), "PNG")
[(_, prediction)] = stillhouse.load(sys.argv[1]).stream_predictions(file.getvalue())
assert prediction.probabilities.shape == (3,)
"""


@pytest.mark.parametrize("environment", ["full", "minimal"])
def test_inference_needs_only_numpy_pillow_and_onnx_runtime(environment):
    subprocess.run([sys.executable, "-c", IMPORT_ALL_AND_PREDICT, STORED_MODEL, environment], check=True)


def test_inference_imports_no_higher_layer_even_inside_functions():
    imported = set()
    for path in Path(inference.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    packages = {name.split(".")[1] for name in imported if name.startswith("stillhouse.")}
    assert "tasks" in packages
    assert not packages & {"models", "config", "data"}

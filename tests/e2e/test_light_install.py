"""The light install, built from runtime/ and installed with its own dependencies into an empty environment."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import requests
from sample_images import create_color_image, write_images
from sandbox import CHECKOUT, Sandbox
from servers import run_server

import stillhouse
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.resizing import resize_to_array

pytestmark = pytest.mark.network

UV = f"sh {shlex.quote(str(CHECKOUT / 'scripts/uv.sh'))}"
STUDENT = CHECKOUT / "tests/stored/photo_models/format4/student"
MAX_BYTES_WITHOUT_BYTECODE = 200e6  # pip adds 38 MB of bytecode, and the file system's blocks add 10


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """A directory with `photos`, a `student` and the environment `light`, whose wheel was built from the sdist.

    Only red images are familiar to student/student.onnx.
    """
    sandbox = Sandbox(tmp_path_factory.mktemp("light"))
    sandbox.environment.pop("PYTHONPATH", None)
    sandbox.environment |= {"CHECKOUT": str(CHECKOUT), "FULL_PYTHON": sys.executable}
    sandbox.run(f"""
        {UV} build -q --python "$FULL_PYTHON" --no-build-isolation --out-dir dist "$CHECKOUT/runtime"
        {UV} venv -q --python "$FULL_PYTHON" light
        cp "$CHECKOUT/constraints.txt" .
        {UV} pip install -q --python light -c constraints.txt dist/stillhouse_runtime-*.whl
    """)
    write_images(sandbox.root / "photos", 2, 0, extension="jpg")
    shutil.copytree(STUDENT, sandbox.root / "student")
    images = np.stack([resize_to_array(create_color_image("red", seed), (3, 16, 16)) for seed in range(240)])
    add_unfamiliarity_guard(sandbox.root / "student/student.onnx", images[:120], images[120:])
    return sandbox


def test_it_is_small_and_has_neither_torch_nor_the_full_package(sandbox):
    site_packages = next(sandbox.root.glob("light/lib/*/site-packages"))
    names = {path.name.partition("-")[0] for path in site_packages.glob("*.dist-info")}
    assert "stillhouse_runtime" in names
    assert not names & {"stillhouse", "torch", "pandas"}
    files = [path for path in site_packages.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in files) < MAX_BYTES_WITHOUT_BYTECODE


@pytest.mark.parametrize(
    "arguments",
    [
        'predict student/student.onnx photos "$CHECKOUT/tests/stored/blocks.heic" --top 2 --unsure',
        "evaluate student/student.onnx student/student.int8.onnx --labeled photos",
        "drift student/student.onnx photos",
        "explain student/student.onnx photos/red --output maps && cksum maps/* && rm -r maps",
    ],
)
def test_a_command_prints_what_the_full_install_does(sandbox, arguments):
    assert sandbox.run(f"light/bin/stillhouse {arguments}") == sandbox.run(
        f"stillhouse {arguments}", PYTHONPATH=str(CHECKOUT / "src")
    )


def test_python_calls_and_the_server_work_without_pandas(sandbox):
    expected = stillhouse.load(sandbox.root / "student/student.onnx").predict(sandbox.root / "photos")
    code = """
import stillhouse
table = stillhouse.load("student/student.onnx").predict("photos")
print(len(table), *table.label, *table["confidence"])
assert all(getattr(stillhouse, name) for name in dir(stillhouse))
"""
    assert sandbox.run(f"light/bin/python -c '{code}'").split() == list(
        map(str, [len(expected), *expected.label, *expected.confidence])
    )
    command = ["light/bin/stillhouse", "serve", "student/student.onnx", "--port", 0]
    file = Path(expected.path[0]).read_bytes()
    with run_server(*command, cwd=sandbox.root, env=sandbox.environment) as server:
        prediction = requests.post(f"{server.url}/predict", files={"file": file}).json()
        assert (prediction["label"], prediction["reason"]) == ("blue", "unfamiliar")
        assert "Drop" in requests.get(server.url).text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stillhouse init project", "error: `stillhouse init` needs the full install"),
        ("stillhouse predict student/model.safetensors photos", "model.safetensors needs the full install"),
        ("stillhouse predict student/student.onnx clip.mp4", "pip install av"),
        ("python -c 'from stillhouse import Project'", "stillhouse.Project needs the full install"),
    ],
)
def test_a_missing_feature_gets_a_clear_message(sandbox, command, message):
    assert message in sandbox.run(f"touch clip.mp4; light/bin/{command}", succeeds=False)


def test_the_light_install_does_not_restrict_a_full_one_in_the_same_environment(sandbox):
    code = "from stillhouse import installation; print(installation.__file__, installation.is_light_install())"
    output = sandbox.run(f"""
        install="pip install -q --no-deps --no-build-isolation --no-cache --target both"
        {UV} $install --python "$FULL_PYTHON" "$CHECKOUT"
        {UV} $install --python "$FULL_PYTHON" dist/stillhouse_runtime-*.whl
        test -f both/stillhouse/_template/params.yaml
        PYTHONPATH=both light/bin/python -c '{code}'
    """)
    assert output.split() == [str(sandbox.root / "both/stillhouse/installation.py"), "False"]

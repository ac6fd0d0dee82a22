import os
import shutil

import pytest
import torch
from hypothesis import settings

from stillhouse.pipeline.process_settings import raise_gc_threshold

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
os.environ["OMP_NUM_THREADS"] = "1"  # test workers run in parallel
torch.set_num_threads(1)
raise_gc_threshold()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def torch_seed():
    """Makes a test's random weights independent of the tests that its worker ran earlier."""
    torch.manual_seed(0)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    return tmp_path


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("browser tests need Chromium on the PATH")
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--disable-quic"]
        chromium = playwright.chromium.launch(
            executable_path=executable, args=options, chromium_sandbox=os.geteuid() != 0
        )
        yield chromium
        chromium.close()

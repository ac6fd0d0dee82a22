"""The `stillhouse ui` command, in a browser."""

import json
import os
import re
import signal
import urllib.error
import urllib.request

import pytest
from checks import assert_matches_workspace, find_free_port, is_listening, parse_executed_stages, read_output_json
from forking import run_forked
from playwright.sync_api import expect
from sandbox import Sandbox

PAGE_TIMEOUT_MS = 60_000  # for slow machines


@pytest.fixture
def clone(project, tmp_path):
    """Pulled, so that only `stillhouse ui` can have published its teacher."""
    project.run(
        f"dvc remote add -d shared '{tmp_path}/remote'; dvc push; git commit -qam remote; git clone -q . ../clone"
    )
    clone = Sandbox(tmp_path / "clone")
    clone.run("dvc pull; rm outputs/shapes/teacher/metrics.json; sh run-stage.sh publish; git checkout outputs")
    return clone


@pytest.fixture
def ui(clone):
    """The process, its port, and the chart and table links that it printed."""
    port = find_free_port()
    process = clone.start(f"exec stillhouse ui --port {port}")
    link_line = next(line for line in process.stdout if line.startswith("shapes: "))
    yield process, port, re.findall(r"http://\S+", link_line)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def test_the_ui_publishes_a_clone_keeps_the_users_columns_and_exits_on_sigterm(clone, ui, browser):
    process, port, (chart_link, link) = ui
    address = f"http://127.0.0.1:{port}"
    runs = assert_matches_workspace(clone)
    assert link.startswith(f"{address}/")
    experiment_url = f"{address}/api/2.0/mlflow/experiments/get?experiment_id={runs['teacher'].info.experiment_id}"
    assert json.load(urllib.request.urlopen(experiment_url))["experiment"]["name"] == "shapes"
    with pytest.raises(urllib.error.HTTPError, match="403"):  # the Host header of a DNS rebinding
        urllib.request.urlopen(urllib.request.Request(experiment_url, headers={"Host": "elsewhere.example"}))

    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.set_default_timeout(PAGE_TIMEOUT_MS)

    def find_header(name):
        return page.locator(".ag-header-cell").filter(has=page.get_by_text(name, exact=True))

    def assert_columns_visible():
        for name in ("current", "test_accuracy"):
            expect(find_header(name)).to_be_in_viewport(ratio=0.99, timeout=PAGE_TIMEOUT_MS)

    page.goto(link)
    assert_columns_visible()
    page.get_by_role("button", name="Columns", exact=True).click()
    for name in ("val_accuracy", "log_loss"):  # a preset column is removed, and another added
        page.get_by_placeholder("Search columns").fill(name)
        page.get_by_role("dialog").get_by_text(name, exact=True).first.click()
    expect(find_header("val_accuracy")).to_have_count(0)
    page.set_viewport_size({"width": 1920, "height": 800})  # only the visible columns are in the DOM
    page.goto(chart_link)
    expect(page.get_by_placeholder("Search metric charts")).to_be_visible(timeout=PAGE_TIMEOUT_MS)
    page.goto(link)
    assert_columns_visible()
    expect(find_header("log_loss")).to_have_count(1)
    expect(find_header("val_accuracy")).to_have_count(0)
    page.get_by_role("link", name="export", exact=True).click()
    shipped_name = f"shipped-{read_output_json(clone, 'shapes/export/metrics.json')['source']}"
    model_page = page.get_by_role("link", name=shipped_name).first.evaluate("link => link.href")
    page.go_back()
    assert_columns_visible()
    page.goto(model_page)
    expect(page.get_by_role("link", name="shapes-student")).to_be_visible(timeout=PAGE_TIMEOUT_MS)
    page.close()

    process.terminate()
    assert process.communicate(timeout=30)[0] == ""  # nothing was printed after the link
    assert not is_listening(port)
    assert parse_executed_stages(run_forked(clone, "dvc repro")) == set()

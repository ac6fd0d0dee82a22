"""A worker of the fork server behaves like the process that requested it."""

import os
import shlex
import signal
import socket
import sys

import psutil
import pytest
from checks import wait_until
from sandbox import Sandbox

from stillhouse.pipeline.fork_server import is_same_user

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")

# Stand in for DVC, `check` and a stage: `python run.py CODE...` starts a server, and runs each CODE in a stage.
RUN_SCRIPT = """
import os, signal, subprocess, sys
for index, code in enumerate(["start", *sys.argv[1:]]):
    stage = subprocess.Popen([sys.executable, "stage.py", code], env=os.environ | {"DVC_STAGE": str(index)})
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("status", stage.wait(), flush=True)
    signal.signal(signal.SIGINT, handler)
"""
STAGE_SCRIPT = """
import functools, os, sys
from stillhouse.errors import exit_on_user_error
from stillhouse.pipeline import fork_client, process_settings

process_settings.exit_with_parent()
process_settings.export_run_pid()
code = sys.argv[1]
if "OTHER_ENVIRONMENT" in code:
    os.environ["OMP_NUM_THREADS"] = "3"
fork_client.export_server_address()
if code == "start":
    fork_client.start_fork_server(os.environ.get("REQUIRED", "library").split(), [])
else:
    with exit_on_user_error():
        fork_client.call_in_worker(functools.partial(exec, f"import os, signal, sys, time; {code}", {}))
"""
IS_PRELOADED = "print('preloaded', 'library' in sys.modules)"
WAIT = "print('waiting', flush=True); [time.sleep(0.01) for _ in range(6000)]"


@pytest.fixture
def sandbox(tmp_path):
    (tmp_path / "run.py").write_text(RUN_SCRIPT)
    (tmp_path / "stage.py").write_text(STAGE_SCRIPT)
    (tmp_path / "library.py").write_text("open('imports', 'a').write('x')")
    sandbox = Sandbox(tmp_path)
    sandbox.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    yield sandbox
    wait_until(lambda: not list_processes(sandbox), timeout=30)


def list_processes(sandbox):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(sandbox.root)]


def format_command(*codes):
    return shlex.join(["python", "run.py", *codes])


def run_stages(sandbox, *codes, **environment):
    """Return the lines of output after those of the stage that starts the server."""
    return sandbox.run(format_command(*codes), **environment).splitlines()[1:]


def test_libraries_are_imported_once_and_only_on_request(sandbox):
    assert run_stages(sandbox) == []
    assert not (sandbox.root / "imports").exists()
    assert run_stages(sandbox, IS_PRELOADED, IS_PRELOADED) == ["preloaded True", "status 0"] * 2
    assert (sandbox.root / "imports").read_text() == "x"


def test_the_server_imports_none_of_the_package(sandbox):
    (sandbox.root / "library.py").write_text("import sys; MODULES = list(sys.modules)")
    code = "print([name for name in sys.modules['library'].MODULES if name.startswith('stillhouse')])"
    assert run_stages(sandbox, code) == ["[]", "status 0"]


def test_a_worker_has_its_callers_environment_and_streams(sandbox):
    code = "print(os.environ['DVC_STAGE'], os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK'), input(), file=sys.stderr)"
    assert sandbox.run(f"echo typed | {format_command(code)} 2>&1 >/dev/null") == "1 None typed\n"


def test_exit_statuses_signals_and_errors_reach_the_caller(sandbox):
    user_error = "from stillhouse.errors import UserError; raise UserError('bad setting')"
    lines = run_stages(sandbox, "sys.exit(3)", "signal.raise_signal(9)", user_error, "1 / 0")
    assert lines[:4] == ["status 3", "status -9", "error: bad setting", "status 1"]
    assert lines[-2:] == ["ZeroDivisionError: division by zero", "status 1"]


@pytest.mark.parametrize(
    ("comment", "environment"),
    [("OTHER_ENVIRONMENT", {}), ("", {"STILLHOUSE_FORK_SERVER": "0"}), ("", {"REQUIRED": "library missing_library"})],
)
def test_a_stage_runs_in_its_own_process_without_a_matching_server(sandbox, comment, environment):
    assert run_stages(sandbox, f"{IS_PRELOADED} # {comment}", **environment) == ["preloaded False", "status 0"]


def test_ctrl_c_interrupts_the_worker_once_and_the_server_survives(sandbox):
    job = sandbox.start(f"exec {format_command(WAIT, IS_PRELOADED)}")
    assert "waiting\n" in job.stdout
    os.killpg(job.pid, signal.SIGINT)
    expected = ["Interrupted. Run the same command again to resume.", "status 130", "preloaded True", "status 0"]
    assert job.stdout.read().splitlines() == expected
    job.wait()


def test_a_killed_run_leaves_no_process(sandbox):
    job = sandbox.start(f"exec {format_command(WAIT)}")
    assert "waiting\n" in job.stdout
    assert len(list_processes(sandbox)) == 5  # the run, the stage, the server, the worker and its parent
    job.kill()
    wait_until(lambda: not list_processes(sandbox), timeout=30)
    job.communicate()


def test_a_peer_with_another_user_id_is_rejected(monkeypatch):
    first, second = socket.socketpair()
    with first, second:
        assert is_same_user(first)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not is_same_user(first)

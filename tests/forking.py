"""Run real DVC, the stages and real MLflow in one process, forked from a server that has imported them already.

A new process takes seconds to import torch or MLflow. Tests of signals and locks need new processes.
"""

import importlib
import logging
import multiprocessing
import os
import runpy
import shlex
import sys
import tempfile
from unittest.mock import patch

CONTEXT = multiprocessing.get_context("forkserver")  # autograd refuses to run in a fork of a process that has used it
CONTEXT.set_forkserver_preload(["preloaded"])


def run_forked(project, *commands, succeeds=True, imports_project=False):
    """Run commands such as `dvc repro` or `sh run-stage.sh publish` in `project`, and return their output.

    With `imports_project`, the package is imported anew from the project's own src/, which the test may have edited.
    """
    with tempfile.NamedTemporaryFile("w+") as output_file:
        process = CONTEXT.Process(
            target=run_in_child, args=(project.root, project.environment, commands, output_file.name, imports_project)
        )
        process.start()
        process.join()
        text = output_file.read()
    assert (process.exitcode == 0) == succeeds, f"{commands} exited with code {process.exitcode}:\n{text}"
    return text


def run_in_child(root, environment, commands, output_path, imports_project):
    for descriptor in (1, 2):
        os.dup2(os.open(output_path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(root)
    os.environ.clear()
    os.environ.update(environment)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # as the launcher does
    if imports_project:
        for name in [name for name in sys.modules if name.partition(".")[0] == "stillhouse"]:
            del sys.modules[name]
        logging.getLogger("stillhouse").handlers.clear()
        sys.path.insert(0, str(root / "src"))
    if not commands[0].startswith("python "):  # the patches import modules, which a script may be tracing
        patch_pipeline(root)
    for command in commands:
        if exit_code := run_command(command):
            os._exit(exit_code)
    os._exit(0)


def patch_pipeline(root):
    """Replace the processes that DVC and the stages start with calls, and shorten the timeouts and benchmarks."""
    from stillhouse.tracking.sync import OFFLINE_FLAG_NAME

    importlib.reload(sys.modules["stillhouse.tracking"])  # which sets MLflow's variables
    patch("stillhouse.tracking.database.BUSY_TIMEOUT_SECONDS", 2).start()
    patch("dvc.stage.run._run", run_dvc_command).start()
    patch("stillhouse.pipeline.publisher_client.PublisherClient.start_publisher").start()
    patch("stillhouse.pipeline.publisher_client.PublisherClient.publish_directory", publish_directory).start()
    patch.multiple("stillhouse.export.benchmark", BENCHMARK_SECONDS=0, MIN_ROUNDS=1).start()
    if (root / ".stillhouse" / OFFLINE_FLAG_NAME).exists():  # the `offline_tracking` fixture
        patch("stillhouse.tracking.sync.reset_offline_flag").start()


def run_command(command):
    """Run DVC, a stage, the CLI or a script in this process, and anything else in a shell. Returns the exit code."""
    from dvc.cli import main as run_dvc

    from stillhouse.errors import exit_on_user_error
    from stillhouse.pipeline.launcher import import_and_run_stage

    try:
        with exit_on_user_error():
            match shlex.split(command.removeprefix("exec ")):
                case ["dvc", *arguments]:
                    return run_dvc(arguments)
                case ["sh", "run-stage.sh", *arguments]:
                    import_and_run_stage(*arguments)
                case ["stillhouse", *arguments]:
                    from stillhouse.cli import app

                    app(arguments, standalone_mode=False)
                case ["python", script, *arguments]:
                    sys.argv = [script, *arguments]
                    runpy.run_path(script, run_name="__main__")
                case _:
                    return os.waitstatus_to_exitcode(os.system(command))
    except SystemExit as error:
        print(error.code)
        return 1
    return 0


def run_dvc_command(executable, command, env, **options):
    """Replaces the function with which DVC starts a stage's subprocess."""
    from dvc.stage.exceptions import StageCmdFailedError

    os.environ.update(env)
    if exit_code := run_command(command):
        raise StageCmdFailedError(command, exit_code)


def publish_directory(client, directory):
    """Replaces the request to the publisher process with a direct call."""
    from stillhouse.tracking.sync import publish_result

    publish_result(client.layout, directory)

"""A temporary copy of the checkout with tiny settings, for the tests and the benchmarks."""

import copy
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stillhouse import Project
from stillhouse.config.params_file import edit_params
from stillhouse.files import hash_file
from stillhouse.scaffold.project_files import TEMPLATE_FILES

CHECKOUT = Path(__file__).resolve().parents[1]
TINY = Path(__file__).with_name("tiny.yaml")
DETERMINISTIC_OUTPUTS = (
    "model.safetensors",
    "logits.safetensors",
    "metrics.json",
    "history.csv",
    "*.onnx",
    "*.npy",
    "comparison.csv",
)


class Sandbox:
    """A directory, and the environment that commands run with in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "DVC_"))}
        self.environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SHELL": "/bin/sh",  # DVC's default without a login shell
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "ORT_DISABLE_TELEMETRY": "1",
            "DVC_SITE_CACHE_DIR": str(root.parent / "dvc-site-cache"),
            **{f"GIT_{role}_NAME": "Sandbox" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "sandbox@example.com" for role in ("AUTHOR", "COMMITTER")},
        }

    def create(self, *datasets: str) -> Sandbox:
        """Copy the checkout's code into a new git repository, in which each of `datasets` has tiny.yaml's settings."""
        for directory in ("src", "stages"):
            shutil.copytree(CHECKOUT / directory, self.root / directory)
        (self.root / ".dvc").mkdir()
        for name in TEMPLATE_FILES:
            shutil.copy(CHECKOUT / name, self.root / name)
        params = YAML(typ="safe").load(TINY)
        params["datasets"] = {name: copy.deepcopy(params["datasets"]["shapes"]) for name in datasets}
        YAML().dump(params, self.root / "params.yaml")
        Project(self.root).repair()
        self.run("git init -q && git add -A && git commit -qm start")
        return self

    def copy_to(self, root: Path) -> Sandbox:
        shutil.copytree(self.root, root, symlinks=True)
        return Sandbox(root)

    def start(self, command: str, **environment: str) -> subprocess.Popen[str]:
        """Start a shell command in its own process group, with stderr merged into stdout."""
        return subprocess.Popen(
            ["bash", "-ec", command], cwd=self.root, env=self.environment | environment, text=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores Ctrl-C
        )  # fmt: skip

    def run(self, command: str, succeeds: bool = True, seconds: float = 900, **environment: str) -> str:
        """Run a shell command with a timeout of `seconds`, check its exit code, and return its output."""
        process = self.start(command, **environment)
        output = process.communicate(timeout=seconds)[0]
        if (process.returncode == 0) != succeeds:
            raise AssertionError(f"`{command}` exited with code {process.returncode}:\n{output}")
        return output

    def set(self, changes: dict[str, Any], prefix: str = "datasets.shapes.") -> None:
        """Edit params.yaml. The keys of `changes` are dotted paths that follow `prefix`."""
        edit_params({prefix + key: value for key, value in changes.items()}, self.root / "params.yaml")

    def append(self, path: str, text: str) -> None:
        with (self.root / path).open("a") as file:
            file.write(text)

    def results(self, directory: str = "outputs") -> dict[str, str]:
        """The hash of each deterministic output file under `directory`, by relative path."""
        files = (file for pattern in DETERMINISTIC_OUTPUTS for file in (self.root / directory).rglob(pattern))
        return {str(file.relative_to(self.root)): hash_file(file) for file in files}

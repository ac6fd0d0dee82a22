"""Hash a user's MODULE:CLASS: the modules that it imports from any directory, and the files that it opens.

No static analysis sees an edited `sys.path` or a call of importlib, so the model is built once in a subprocess.
"""

import ast
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.files import hash_value, read_json, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import PACKAGE_DIRECTORY, hash_imported_modules, parse_module
from stillhouse.pipeline.file_hashes import hash_files_cached
from stillhouse.pipeline.process_settings import raise_gc_threshold

WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth", ".ckpt", ".bin", ".h5")
SYSTEM_DIRECTORIES = (
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    "/usr/lib",
    "/usr/share",
    sys.prefix,
    sys.base_prefix,
    PACKAGE_DIRECTORY,
)


def hash_user_code(layout: ProjectLayout, model: ModelConfig) -> str:
    """Hash the contents, not the paths, of the files of `model`. Empty for a model that is not the user's class."""
    if not model.provider_spec.runs_user_code:
        return ""
    module = model.architecture.partition(":")[0].split(".")
    try:
        # Static analysis finds imports inside functions too. An experiment's copy of the project lacks untracked files.
        hashes_by_file = hash_imported_modules([module], layout.root) or hash_imported_modules([module], layout.home)
        static_hashes = set(hashes_by_file.values())
        traced_hashes = hash_traced_files(layout, model, hash_value(sorted(static_hashes)))
    except SyntaxError as error:
        raise UserError(f"cannot import your model {model.architecture}: {error}") from None
    return hash_value(sorted(static_hashes.union(traced_hashes)))


def hash_traced_files(layout: ProjectLayout, model: ModelConfig, static_hash: str) -> list[str]:
    """Hash the files that building `model` reads. The trace is cached until one of them changes."""
    root = str(layout.root.resolve())
    cache_key = hash_value([model.architecture, model.arguments, static_hash, root, os.getenv("PYTHONPATH")])
    cache_path = layout.state_directory / "traces" / f"{cache_key}.json"
    cached_trace = read_json(cache_path, {})
    if cached_trace and hash_files(layout, cached_trace["files"]) == cached_trace["hashes"]:
        return cached_trace["hashes"]

    request = [model.architecture, model.arguments, [root, str(layout.home)]]
    command = [sys.executable, "-P", "-m", __name__]
    result = subprocess.run(command, input=json.dumps(request), cwd=layout.root, capture_output=True, text=True)
    if result.returncode:  # `check` builds the model too, and reports the cause
        return []
    files = json.loads(result.stdout.splitlines()[-1])
    hashes = hash_files(layout, files)
    write_json(cache_path, {"files": files, "hashes": hashes})
    return hashes


def hash_files(layout: ProjectLayout, files: list[str]) -> list[str]:
    """Hash Python files by their syntax trees, and other files by their bytes."""
    source_files = [file for file in files if file.endswith(".py") and Path(file).is_file()]
    data_files = [file for file in files if file not in source_files]
    code_hashes = [parse_module(Path(file).read_bytes(), Path(file).parts, True)[0] for file in source_files]
    return code_hashes + list(hash_files_cached(layout, data_files, f"traced {data_files}"))


def trace_model_files(architecture: str, arguments: dict[str, Any], directories: list[str]) -> list[str]:
    """Build the model and list the files read. Installed libraries are excluded, apart from the class's package."""
    opened_paths: set[str] = set()

    def record_read(event: str, details: tuple) -> None:
        if event == "open":
            path, _, flags = details
            if isinstance(path, str | Path) and not flags & (os.O_WRONLY | os.O_RDWR):
                opened_paths.add(str(path))

    import_module("torch")  # first, so that its own files are not traced
    preloaded_modules = set(sys.modules)
    module_name, class_name = architecture.split(":")
    sys.path += directories
    sys.addaudithook(record_read)
    getattr(import_module(module_name), class_name)(**arguments)

    other_files = {Path(path).resolve() for path in list(opened_paths) if not path.endswith((".pyc", ".py"))}
    package_files: set[Path] = set()
    for name in sys.modules.keys() - preloaded_modules:
        module_path = vars(sys.modules[name]).get("__file__")
        if not isinstance(module_path, str):
            continue
        if name.partition(".")[0] == module_name.partition(".")[0]:
            package_files.add(Path(module_path).resolve())
        else:
            other_files.add(Path(module_path).resolve())
    files = package_files | remove_system_files(other_files)
    files |= remove_system_files(find_referenced_files(files, module_name))
    return sorted(str(file) for file in files if file.is_file())


def find_referenced_files(traced_files: set[Path], module_name: str) -> set[Path]:
    """Find what the trace misses: imports inside functions, and files that native code opens by a literal path."""
    module = module_name.split(".")
    files: set[Path] = set()
    for directory in remove_system_files({Path(entry).resolve() for entry in sys.path}):
        files |= hash_imported_modules([module], directory).keys()
    for source in [file for file in traced_files | files if file.suffix == ".py"]:
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(WEIGHT_SUFFIXES):
                files |= {Path(node.value).expanduser().resolve(), source.parent / node.value}
    return files


def remove_system_files(files: set[Path]) -> set[Path]:
    directories = [Path(directory).resolve() for directory in (*SYSTEM_DIRECTORIES, Path.home() / ".cache")]
    return {
        file for file in files if "site-packages" not in file.parts and not any(map(file.is_relative_to, directories))
    }


if __name__ == "__main__":
    raise_gc_threshold()
    print(f"\n{json.dumps(trace_model_files(*json.load(sys.stdin)))}", flush=True)
    os._exit(0)  # tearing torch down takes a second

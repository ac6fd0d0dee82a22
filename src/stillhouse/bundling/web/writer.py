"""Complete a web bundle with the model and onnxruntime-web, and check it in Node.js."""

import logging
import shutil
import subprocess
from pathlib import Path

from stillhouse.bundling.common_files import write_common_files
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.onnx_model import OnnxModel, expose_unfamiliarity

logger = logging.getLogger(__name__)

# Copied so that the demo page needs no CDN. Some web servers do not know the media type of .mjs.
VENDOR_NAMES = {
    "ort.wasm.bundle.min.mjs": "ort.wasm.bundle.min.js",
    "ort-wasm-simd-threaded.wasm": "ort-wasm-simd-threaded.wasm",
}
NPM_OPTIONS = ("--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock")


def write_web_files(model_path: Path, directory: Path) -> None:
    """`directory` already holds the JavaScript files."""
    write_common_files(OnnxModel(model_path), directory)
    (directory / "model.onnx").write_bytes(expose_unfamiliarity(model_path.read_bytes()))
    logger.info("Installing onnxruntime-web with npm.")
    run_program(["npm", "install", *NPM_OPTIONS], directory, "npm could not install onnxruntime-web and sharp:")
    result = run_program(["node", "check.js"], directory, f"the web bundle does not match {model_path}:")
    logger.info("Checked in Node.js: %s", result)

    (directory / "vendor").mkdir()
    for source_name, name in VENDOR_NAMES.items():
        shutil.move(directory / "node_modules/onnxruntime-web/dist" / source_name, directory / "vendor" / name)
    shutil.rmtree(directory / "node_modules")  # ten times the size of the rest, and partly specific to this platform


def run_program(command: list[str], directory: Path, error_heading: str) -> str:
    """Return the output of `command`, or raise UserError with its error output."""
    executable = shutil.which(command[0])
    if not executable:
        raise UserError(
            f"`{command[0]}` is not on PATH. The web bundle is built and checked with Node.js 26 and npm: "
            "install them from https://nodejs.org."
        )
    result = subprocess.run([executable, *command[1:]], cwd=directory, capture_output=True, encoding="utf-8")
    if result.returncode:
        lines = [line[:200] for line in result.stderr.splitlines() if line.strip()]  # Node.js prints minified source
        raise UserError(format_error_list(error_heading, lines, max_items=10))
    return result.stdout.strip()

"""Run a web bundle in Node.js and in a browser."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from playwright.sync_api import Page

from stillhouse.bundling.web.writer import NPM_OPTIONS

# Gives the result of one of the classifier's methods, or the error's message, for each path.
CALL_CLASSIFIER = """
async ([method, paths, options]) => {
  const classifier = await (await import("./classifier.js")).loadClassifier(options);
  const results = [];
  for (const path of paths) {
    const result = await classifier[method](path).catch((error) => error.message);
    results.push(result instanceof Float32Array ? [...result] : result);
  }
  return results;
}
"""


def install_packages(directory: Path) -> None:
    subprocess.run(["npm", "install", *NPM_OPTIONS], cwd=directory, check=True, capture_output=True)


def call_in_node(directory: Path, method: str, paths: list[str], **options: str) -> list[Any]:
    """`paths` and `options` are relative to `directory`."""
    script = f"console.log(JSON.stringify(await ({CALL_CLASSIFIER})({json.dumps([method, paths, options])})))"
    return json.loads(subprocess.check_output(["node", "--input-type=module"], input=script, text=True, cwd=directory))


def call_in_page(page: Page, method: str, paths: list[str], **options: str) -> list[Any]:
    """`page` shows the bundle's index.html."""
    return page.evaluate(CALL_CLASSIFIER, [method, paths, options])


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        pass


@contextmanager
def serve_directory(directory: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()

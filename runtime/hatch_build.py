"""Build the light install from the full package's source and metadata, which are one directory up."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

SDIST_DIRECTORY = "checkout"  # an sdist cannot refer to its parent directory, so it holds a copy of what it needs


def find_checkout(root: str) -> Path:
    copy = Path(root, SDIST_DIRECTORY)
    return copy if copy.exists() else Path(root).parent


class MetadataHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads((find_checkout(self.root) / "pyproject.toml").read_text())["project"]
        requirements = {Requirement(line).name: line for line in project["dependencies"]}
        metadata |= {field: project[field] for field in ("version", "license", "requires-python")}
        metadata["dependencies"] = [requirements[name] for name in self.config["libraries"]]
        metadata["optional-dependencies"] = {
            extra: [requirements[name] for name in names] for extra, names in self.config["extras"].items()
        }


class SourceHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            destinations = {name: f"{SDIST_DIRECTORY}/{name}" for name in ("src", "pyproject.toml", "LICENSE")}
        else:
            destinations = {"src/stillhouse": "stillhouse", "LICENSE": "stillhouse/LICENSE"}
        checkout = find_checkout(self.root)
        build_data["force_include"] |= {str(checkout / name): path for name, path in destinations.items()}

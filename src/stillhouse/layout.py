"""The paths of a project's files and directories."""

import os
from dataclasses import dataclass
from pathlib import Path

from stillhouse.errors import UserError
from stillhouse.files import read_json


@dataclass(frozen=True)
class ProjectLayout:
    """The paths of one project.

    Attributes:
        root: The workspace in which stages run. Under `dvc exp run --temp` it is a temporary copy of the project.
        home: The original project directory, which holds the user's data, the caches and the MLflow store.
    """

    root: Path = Path()
    home: Path = Path()

    @property
    def is_temporary_copy(self) -> bool:
        return self.root.resolve() != self.home.resolve()

    @property
    def params_path(self) -> Path:
        return self.root / "params.yaml"

    @property
    def dvc_yaml_path(self) -> Path:
        return self.root / "dvc.yaml"

    @property
    def fingerprint_directory(self) -> Path:
        return self.root / ".fingerprints"

    @property
    def state_directory(self) -> Path:
        """Checkpoints and locks, which belong to one workspace."""
        return self.root / ".stillhouse"

    @property
    def cache_directory(self) -> Path:
        """File hashes, teacher features and queued results, which temporary copies share with the project."""
        return self.home / ".stillhouse"

    @property
    def feature_cache_directory(self) -> Path:
        return self.cache_directory / "features"

    @property
    def database_path(self) -> Path:
        return self.home / "mlflow.db"

    @property
    def artifact_directory(self) -> Path:
        return self.home / "mlartifacts"

    def get_fingerprint_path(self, dataset: str, stage: str) -> Path:
        return self.fingerprint_directory / dataset / f"{stage}.json"

    def get_preflight_path(self, dataset: str) -> Path:
        return self.cache_directory / "preflight" / f"{dataset}.json"

    def get_prepared_directory(self, dataset: str) -> Path:
        return self.root / "data/prepared" / dataset

    def get_output_directory(self, dataset: str) -> Path:
        return self.root / "outputs" / dataset

    def list_stage_directories(self, dataset: str) -> list[Path]:
        return sorted(self.root.glob(f"outputs/{dataset}/*/"))

    @property
    def locations_path(self) -> Path:
        """This checkout's overrides of the data paths in params.yaml, as `stillhouse relocate` stores them."""
        return self.cache_directory / "locations.json"

    @property
    def hub_lock_path(self) -> Path:
        return self.root / "hub.lock"

    def resolve_path(self, path: str) -> Path:
        """Resolve a data `path` from params.yaml against `home`, since a temporary copy does not contain the data.

        An override in `locations_path` takes precedence, unless it is a fallback and the configured path exists.
        """
        configured_path = Path(path).expanduser()
        for entry in read_json(self.locations_path, []):
            is_active = not (entry["is_fallback"] and (self.home / configured_path).exists())
            if configured_path.is_relative_to(entry["written"]) and is_active:
                return Path(entry["actual"]) / configured_path.relative_to(entry["written"])
        return self.home / configured_path

    def resolve_existing_path(self, path: str) -> Path:
        """Like `resolve_path`, but raise UserError if the result does not exist."""
        resolved_path = self.resolve_path(path)
        if not resolved_path.exists():
            message = f"{os.path.normpath(resolved_path)} does not exist."
            if self.params_path.exists():
                message += " If your copy is elsewhere, run `stillhouse relocate DIRECTORY`."
            raise UserError(message)
        return resolved_path

    def format_path(self, path: Path) -> str:
        """Invert `resolve_path`, so that outputs name a file in the same way on every machine."""
        if path.is_relative_to(self.home):
            return "" if path == self.home else str(path.relative_to(self.home))
        for entry in read_json(self.locations_path, []):
            if path.is_relative_to(entry["actual"]):
                return str(entry["written"] / path.relative_to(entry["actual"]))
        return str(path)


def get_project_layout() -> ProjectLayout:
    """Return the layout of the project in the working directory. DVC sets DVC_ROOT to the original project."""
    return ProjectLayout(Path(), Path(os.environ.get("DVC_ROOT", ".")).resolve())

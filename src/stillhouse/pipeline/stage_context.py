"""The argument of `run` in the scripts of stages/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.config import ComputeConfig, DatasetConfig, ImagesConfig
from stillhouse.layout import ProjectLayout

Metrics = dict[str, float]


@dataclass(frozen=True)
class StageContext:
    """The settings and paths of one stage of one data set.

    Attributes:
        key: A hash of the fingerprint and the input files, which changes with anything that the result depends on.
        user_code_hash: The hash of the user's model class, or "" if the stage builds none.
    """

    layout: ProjectLayout
    name: str
    dataset: str
    settings: DatasetConfig
    compute: ComputeConfig
    key: str
    user_code_hash: str

    @property
    def title(self) -> str:
        return f"{self.name}@{self.dataset}"

    @property
    def model_metadata(self) -> dict[str, Any]:
        """Metadata for a model's header. With `code` in it, editing a user's class reruns the downstream stages."""
        prepare = self.settings.prepare
        if not isinstance(prepare, ImagesConfig):
            return {"code": self.user_code_hash, "bit_depth": None}
        return {"code": self.user_code_hash, "bit_depth": prepare.bit_depth, "framing": prepare.framing}

    @property
    def prepared_directory(self) -> Path:
        return self.layout.get_prepared_directory(self.dataset)

    @property
    def dataset_directory(self) -> Path:
        return self.layout.get_output_directory(self.dataset)

    @property
    def output_directory(self) -> Path:
        return self.dataset_directory / self.name

    @property
    def checkpoint_directory(self) -> Path:
        return self.layout.state_directory / "checkpoints" / self.title / self.key

"""The arrays in outputs/<dataset>/score/: views of the images and the teacher's outputs, aligned by row."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stillhouse.data.arrays import map_array
from stillhouse.files import read_json, write_json


@dataclass(frozen=True)
class ScoreDecisions:
    """What the students' recipes depend on. With no measurement in it, a new teacher seldom retrains a control."""

    crops_preserve_labels: bool
    has_patch_teacher: bool


@dataclass(frozen=True)
class ScoreStore:
    """One .npy file for each subset and column (`images`, `labels`, `logits` or `features`).

    An array with no rows was not stored: the views are the prepared images themselves, or would be too large.
    """

    directory: Path

    def get_path(self, subset: str, column: str) -> Path:
        return self.directory / (f"{column}.npy" if subset == "unlabeled" else f"{subset}_{column}.npy")

    def read_array(self, subset: str, column: str) -> np.ndarray:
        """A memory map with one row for each view."""
        return map_array(self.get_path(subset, column))

    def write_decisions(self, decisions: ScoreDecisions) -> None:
        write_json(self.directory / "decisions.json", vars(decisions))

    def read_decisions(self) -> ScoreDecisions:
        return ScoreDecisions(**read_json(self.directory / "decisions.json"))

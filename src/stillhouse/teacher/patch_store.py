"""The files in outputs/<dataset>/small_objects/: the patch network, if one was trained, and the trials' results."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

from stillhouse.files import read_json, write_atomic, write_json
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model, save_model


@dataclass(frozen=True)
class PatchNetworkInfo:
    has_quarter_turns: bool  # whether the labels survive rotations by 90 degrees
    images_seen: int


@dataclass(frozen=True)
class PatchStore:
    directory: Path

    @property
    def network_path(self) -> Path:
        return self.directory / "network.safetensors"

    @property
    def trials_path(self) -> Path:
        return self.directory / "trials.csv"

    def write_network(self, model: Classifier, info: PatchNetworkInfo) -> None:
        save_model(model, self.network_path)
        write_json(self.directory / "network.json", vars(info))

    def write_no_network(self) -> None:
        """DVC needs every output file to exist."""
        write_atomic(self.network_path, safetensors.torch.save({}))
        write_json(self.directory / "network.json", {})

    def read_info(self) -> PatchNetworkInfo | None:
        """None if no network was trained."""
        fields = read_json(self.directory / "network.json")
        return PatchNetworkInfo(**fields) if fields else None

    def load_network(self) -> Classifier:
        return load_model(self.network_path)

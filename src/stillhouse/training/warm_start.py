"""starts.safetensors: a student's weights for each seed, from which other students warm-start.

Tensors are named `<seed>/<state-dict key>`. The first seed is omitted, since its weights are in model.safetensors.
"""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from stillhouse.files import write_atomic
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import copy_state_dict
from stillhouse.training.trainer import TrainingResult

FILE_NAME = "starts.safetensors"


def save_seed_weights(directory: Path, runs: Mapping[int, TrainingResult]) -> None:
    """Write the weights of `runs`, which are keyed by seed, to `directory`."""
    first_seed, *other_seeds = runs
    tensors: dict[str, Tensor] = {}
    for seed in other_seeds:
        for name, tensor in copy_state_dict(runs[seed].model.net).items():
            tensors[f"{seed}/{name}"] = tensor
    metadata = {"images_seen": str(runs[first_seed].images_seen)}
    write_atomic(directory / FILE_NAME, save(tensors, metadata))


def load_seed_weights(directory: Path, model: Classifier, seed: int) -> int:
    """Load the weights for `seed` into `model`. Returns their `images_seen`, which counts towards the model's own."""
    prefix = f"{seed}/"
    with safe_open(directory / FILE_NAME, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (`file` is not a mapping)
        weights = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        model.net.load_state_dict(weights or load_file(directory / "model.safetensors"))
        return int(file.metadata()["images_seen"])

"""Find a network's state dict in a checkpoint of any layout, without running the code that its pickle names."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from stillhouse.errors import UserError, format_error_list
from stillhouse.models.providers.base import StateDict

AVERAGED_WEIGHTS_PATTERN = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])", re.IGNORECASE)
MAX_NESTING_DEPTH = 3
MAX_LISTED_NAMES = 4  # for each kind of mismatch in an error message


@dataclass(frozen=True)
class WeightCandidate:
    key: str  # the keys of the enclosing dictionaries and the prefix of the names, as in `state_dict/model.*`
    weights: StateDict


def select_weights(
    path: Path,
    expected: StateDict,
    ignored_prefixes: tuple[str, ...],
    weights_key: str | None,
    model_description: str,
    rename_weights: Callable[[StateDict], StateDict | None],
) -> tuple[StateDict, str]:
    """Select the state dict in the checkpoint at `path` that has the names and shapes of `expected`.

    Args:
        ignored_prefixes: Names with these prefixes are neither required nor returned.
        weights_key: Chooses among several matches. The default is the averaged weights, as in libraries that save them.
        model_description: Names the network in error messages.
        rename_weights: Converts a state dict's names, or returns None. It is tried if nothing matches as stored.

    Returns:
        The state dict, and a message that says where in the checkpoint it is.
    """
    candidates = list(iter_candidates(read_checkpoint(path), expected))
    if not candidates:
        raise UserError(f"{path} is damaged or holds more than weights. Save `model.state_dict()` and use that file.")
    required = remove_prefixed_weights(expected, ignored_prefixes)

    def describe_candidate_mismatches(candidate: WeightCandidate) -> list[str]:
        return describe_mismatches(remove_prefixed_weights(candidate.weights, ignored_prefixes), required)

    if all(map(describe_candidate_mismatches, candidates)):
        candidates += rename_candidates(candidates, rename_weights)
    matches = [candidate for candidate in candidates if not describe_candidate_mismatches(candidate)]
    if not matches:
        closest = max(candidates, key=lambda candidate: len(candidate.weights.keys() & expected.keys()))
        heading = f"{path} ({closest.key}) does not match {model_description}:"
        raise UserError(format_error_list(heading, describe_candidate_mismatches(closest)))

    keys = [candidate.key for candidate in matches]
    selected_key = weights_key or next(filter(AVERAGED_WEIGHTS_PATTERN.search, keys), keys[0])
    if selected_key not in keys:
        raise UserError(
            f"weights_key={selected_key!r} has no matching weights in {path}. Use one of: {', '.join(keys)}."
        )
    message = f"The teacher's weights are {selected_key} in {path.name}."
    if other_keys := [key for key in keys if key != selected_key]:
        message += f" Set `teacher.weights_key` to take {' or '.join(other_keys)} instead."
    return remove_prefixed_weights(matches[keys.index(selected_key)].weights, ignored_prefixes), message


def iter_candidates(checkpoint: Any, expected: StateDict) -> Iterator[WeightCandidate]:
    """Wrappers prefix the names, and one dictionary can hold two networks, under prefixes like `model.` and `ema.`."""
    first_name = next(iter(expected), "")
    for location, tensors in iter_tensor_dictionaries(checkpoint):
        prefixes = [name.removesuffix(first_name) for name in tensors if f".{name}".endswith(f".{first_name}")]
        for prefix in prefixes or [""]:
            weights = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            yield WeightCandidate(f"{location}{prefix}*", weights)


def iter_tensor_dictionaries(content: Any, location: str = "") -> Iterator[tuple[str, StateDict]]:
    """Yield each nested dictionary's tensors, with the keys that lead to it joined by `/`."""
    if not isinstance(content, Mapping) or location.count("/") > MAX_NESTING_DEPTH:
        return
    # torch.compile inserts `_orig_mod.` into the names.
    entries = {name.replace("_orig_mod.", ""): value for name, value in content.items() if isinstance(name, str)}
    if tensors := {name: value for name, value in entries.items() if isinstance(value, Tensor)}:
        yield location, tensors
    for name, value in entries.items():
        yield from iter_tensor_dictionaries(value, f"{location}{name}/")


def rename_candidates(
    candidates: list[WeightCandidate], rename_weights: Callable[[StateDict], StateDict | None]
) -> list[WeightCandidate]:
    renamed_candidates = []
    for candidate in candidates:
        weights = rename_weights(candidate.weights)
        if weights is not None:
            renamed_candidates.append(WeightCandidate(candidate.key, weights))
    return renamed_candidates


def remove_prefixed_weights(weights: StateDict, prefixes: tuple[str, ...]) -> StateDict:
    return {name: value for name, value in weights.items() if not name.startswith(prefixes)}


def describe_mismatches(actual: StateDict, expected: StateDict) -> list[str]:
    """Return one line for each kind of mismatch. Batch norm's counters may be missing."""
    missing_names = [name for name in expected if name not in actual and not name.endswith("num_batches_tracked")]
    unexpected_names = [name for name in actual if name not in expected]
    shape_errors = [
        f"{name} has shape {list(actual[name].shape)}, not {list(value.shape)}"
        for name, value in expected.items()
        if name in actual and actual[name].shape != value.shape
    ]
    mismatches = {
        "only in the architecture": missing_names,
        "only in the file": unexpected_names,
        "of another shape": shape_errors,
    }
    return [f"{kind}: {format_names(names)}" for kind, names in mismatches.items() if names]


def format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
    return "; ".join(names[:MAX_LISTED_NAMES]) + suffix


def read_checkpoint(path: Path) -> Any:
    """Read a safetensors file or the output of `torch.save`, with stubs for unsafe classes. None if unreadable."""
    if not path.is_file():
        raise UserError(f"there is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stubs: list[Any] = [
            (DictionaryStub if re.search("[Dd]ict$", name) else ObjectStub, name) for name in unsafe_names
        ]
        with torch.serialization.safe_globals(stubs), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError:
        return None


class ObjectStub:
    """Replaces an object that was saved with the weights, such as a training script's arguments."""

    def __new__(cls, *_: Any) -> ObjectStub:
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None:
        pass


class DictionaryStub:
    """Replaces a library's own dictionary class."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()

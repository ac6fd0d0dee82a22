"""Periodic checkpoints, from which an interrupted stage resumes. The launcher deletes them when inputs change."""

import os
import time
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from stillhouse.files import hash_value, read_checked_bytes, write_checked_bytes
from stillhouse.training.device import DeviceContext

DEFAULT_INTERVAL_SECONDS = 20


class CheckpointManager:
    """Saves and restores named dictionaries of tensors below `directory`. Only the main process accesses the files."""

    def __init__(self, directory: Path, runtime: DeviceContext) -> None:
        # Each of these changes the rounding of results, so a checkpoint is valid only under the same values.
        thread_count = torch.get_num_threads()
        environment = [torch.__version__, runtime.device.type, runtime.bf16, runtime.world_size, thread_count]
        self.directory = directory / hash_value(environment)
        self.runtime = runtime
        self.interval_seconds = float(os.environ.get("STILLHOUSE_CHECKPOINT_SECONDS", DEFAULT_INTERVAL_SECONDS))
        self.last_save_time = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.last_save_time >= self.interval_seconds

    def save_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Write `state` as the checkpoint `name`, and restart the interval."""
        if self.runtime.is_main:
            tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
            write_checked_bytes(self.directory / name, save(tensors))
        self.last_save_time = time.monotonic()

    def restore_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Overwrite `state` in place on every process, if the checkpoint `name` exists and is not corrupt."""
        content = read_checked_bytes(self.directory / name) if self.runtime.is_main else None
        if content:
            for key, tensor in load(content).items():
                state[key].copy_(tensor)
        self.runtime.broadcast_tensors(state.values())

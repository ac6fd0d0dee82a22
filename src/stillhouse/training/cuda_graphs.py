"""Replay a training step as one CUDA graph. In eager mode, kernel launch overhead dominates a small model's step."""

import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stillhouse.errors import get_first_line
from stillhouse.training.data_loader import Batch
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 3
MIN_CAPTURE_STEPS = 50  # a shorter run does not amortise the capture


class CapturableStep(Protocol):
    """A step that draws from `generator`, and modifies only the gradients of `objective` and the tensors in `state`."""

    runtime: DeviceContext
    objective: SupervisedObjective
    generator: torch.Generator

    @property
    def state(self) -> dict[str, Tensor]: ...

    def __call__(self, raw_batch: Batch) -> None: ...


def capture_step(step: CapturableStep, example_batches: Iterator[Batch], step_count: int) -> Callable[[Batch], None]:
    """`step` as a CUDA graph if it can be captured and a run of `step_count` steps benefits, or else `step` itself."""
    if not (step.runtime.uses_cuda_graphs and step_count >= MIN_CAPTURE_STEPS):
        return step
    try:
        with restore_step_state(step):
            return CapturedStep(step, next(example_batches))
    except RuntimeError as error:
        logger.info(f"This model trains without a CUDA graph, and so more slowly: {get_first_line(error)}")
        return step


class CapturedStep:
    def __init__(self, step: CapturableStep, example_batch: Batch) -> None:
        self.static_batch = {name: column.clone() for name, column in example_batch.items()}
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                step(self.static_batch)
            with forbid_host_operations():
                step(self.static_batch)
        self.graph.register_generator_state(step.generator)
        with torch.cuda.graph(self.graph, stream=stream):
            step(self.static_batch)

    def __call__(self, raw_batch: Batch) -> None:
        for name, column in raw_batch.items():
            self.static_batch[name].copy_(column)
        self.graph.replay()


@contextmanager
def restore_step_state(step: CapturableStep) -> Iterator[None]:
    """Undo the warm-up steps on exit: they update the weights, and a resumed run would take them at another step."""
    saved_state = {name: tensor.clone() for name, tensor in step.state.items()}
    try:
        yield
    finally:
        torch.cuda.synchronize()
        step.objective.zero_grad()
        for name, tensor in step.state.items():
            tensor.copy_(saved_state[name])


@contextmanager
def forbid_host_operations() -> Iterator[None]:
    """Raise RuntimeError on host synchronisation, which a graph cannot do, or CPU random draws, which it freezes."""
    initial_rng_states = get_cpu_rng_states()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if get_cpu_rng_states() != initial_rng_states:
        raise RuntimeError("it draws random numbers on the CPU")


def get_cpu_rng_states() -> tuple[object, ...]:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

"""The device, precision and process group that a stage computes with."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stillhouse.config import ComputeConfig, ModelConfig
from stillhouse.data.arrays import RowView
from stillhouse.errors import UserError
from stillhouse.progress import track_progress
from stillhouse.training.cpu_kernels import create_cpu_kernel_mode

MAX_CPU_JOB_SIZE = 50_000_000  # images times hidden units: about a second
CPU_BATCH_PIXELS = 200_000  # few enough for the activations to stay in the CPU cache
GPU_BATCH_PIXELS = 8_000_000


class DeviceContext:
    """Resolves `ComputeConfig` on this machine. The collective operations do nothing in a single process."""

    def __init__(self, settings: ComputeConfig) -> None:
        self.device = select_device(settings.device)
        self.bf16 = settings.precision == "bf16" or (settings.precision == "auto" and has_bf16(self.device))
        self.int8 = settings.precision == "auto" and has_int8(self.device)
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        self.is_main = self.rank == 0
        self.uses_cuda_graphs = settings.cuda_graphs and self.device.type == "cuda" and self.world_size == 1
        self.dropout_generator = torch.default_generator
        if self.device.type == "cuda":
            configure_deterministic_cuda(self.device)
            self.dropout_generator = torch.cuda.default_generators[self.device.index]

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(
            self.device.type, torch.bfloat16, self.bf16 and enabled, cache_enabled=not self.uses_cuda_graphs
        )

    def select_training_kernels(self, model: nn.Module) -> Callable[[], AbstractContextManager]:
        """A factory of context managers that select the kernels for one training forward pass of `model`."""
        if self.device.type == "cuda":
            return lambda: sdpa_kernel(SDPBackend.MATH)  # the fused kernels' backward passes are nondeterministic
        has_grouped_convolutions = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())
        return create_cpu_kernel_mode if self.device.type == "cpu" and has_grouped_convolutions else nullcontext

    def seed_generator(self, generator: torch.Generator, *key: int) -> torch.Generator:
        return generator.manual_seed(hash(key) % 2**63)  # hashes of ints are not randomised between runs

    def create_generator(self, *key: int) -> torch.Generator:
        """A generator whose state depends on `key` alone, so that any process can replay any step."""
        return self.seed_generator(torch.Generator(self.device), *key)

    def move_to_device(self, array: np.ndarray) -> Tensor:
        """`array` as a tensor: on the GPU if it needs under a third of the free memory, or else in its memory map."""
        fits_on_gpu = self.device.type == "cuda" and array.nbytes < torch.cuda.mem_get_info(self.device)[0] / 3
        if isinstance(array, RowView) and not fits_on_gpu:
            return cast("Tensor", TensorRowView(array))
        with warnings.catch_warnings(action="ignore"):  # torch warns that the memory map is read-only
            tensor = torch.from_numpy(np.asarray(array))
        return tensor.to(self.device) if fits_on_gpu else tensor

    def gather_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """`tensor[indices]` on this device, wherever the arguments are."""
        return tensor.index_select(0, indices.to(tensor.device)).to(self.device)

    def get_rank_slice(self, row_count: int) -> slice:
        """This process's shard of `row_count` rows. The shards cover each row exactly once."""
        return slice(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def wrap_distributed(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the processes."""
        if self.world_size == 1:
            return module
        # Auxiliary heads get no gradient. The option also stops DDP from rebuilding its buckets, which would change
        # the order of summation in a resumed run.
        wrapper = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        wrapper.broadcast_buffers = False  # the training loop broadcasts them before validation, not at every step
        return wrapper

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` on every process with the main process's values."""
        if self.world_size > 1:
            for tensor in tensors:
                buffer = tensor.to(self.device).contiguous()
                distributed.broadcast(buffer, 0)
                tensor.copy_(buffer)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the processes, in place."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def run_inference(
        self,
        model: Callable[[Tensor], Tensor | Sequence[Tensor]],
        images: Tensor,
        batch_size: int,
        use_autocast: bool = False,
        title: str | None = None,
    ) -> list[Tensor]:
        """Run `model` on all `images`, sharded over the processes.

        Args:
            model: Maps a batch of images to one tensor or several, each with one row for each image.
            images: Shape (image_count, channels, height, width).
            batch_size: The number of images in each call of `model`.
            title: Names the progress bar. None hides it.

        Returns:
            On every process, a float32 tensor of shape (image_count, ...) for each output of `model`.
        """
        shard = self.get_rank_slice(len(images))
        results: list[Tensor] = []
        with (
            self.autocast(use_autocast),
            track_progress(title if self.is_main else None, shard.stop - shard.start) as advance,
        ):
            # A process with an empty shard still runs one image, to get the output shapes.
            for start in range(shard.start, max(shard.stop, shard.start + 1), batch_size):
                stop = min(start + batch_size, shard.stop)
                outputs = model(images[start : max(stop, start + 1)].to(self.device))
                if isinstance(outputs, Tensor):
                    outputs = [outputs]
                if not results:
                    results = [torch.zeros(len(images), *output.shape[1:], device=self.device) for output in outputs]
                for result, output in zip(results, outputs, strict=True):
                    result[start:stop] = output[: stop - start]
                advance(stop - start)
        return [self.all_reduce_sum(result) for result in results]

    def map_batches[Result](self, function: Callable[[Tensor], Result], batches: Iterable[Tensor]) -> list[Result]:
        """`function` of each batch, in order. On a CPU, one batch per thread is faster than intra-op parallelism."""
        if self.device.type != "cpu":
            return list(map(function, batches))
        thread_count = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
                return list(executor.map(function, batches))
        finally:
            torch.set_num_threads(thread_count)

    def get_inference_batch_size(self, image_shape: Sequence[int]) -> int:
        """The batch size for images of `image_shape`, (channels, height, width)."""
        batch_pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        return max(16, min(4096, batch_pixels // math.prod(image_shape[1:])))


class TensorRowView:
    """Adapts a RowView to the part of the Tensor interface that batching uses."""

    device = torch.device("cpu")

    def __init__(self, view: RowView) -> None:
        self.view = view

    def __len__(self) -> int:
        return len(self.view)

    def __getitem__(self, rows: slice) -> Tensor:
        return torch.from_numpy(self.view[rows])

    def index_select(self, dim: int, indices: Tensor) -> Tensor:
        return torch.from_numpy(self.view[indices.numpy()])


def select_compute_config(settings: ComputeConfig, model: ModelConfig, image_count: int) -> ComputeConfig:
    """Adapt the defaults in `settings` to `model`.

    A user's class gets no CUDA graph unless `cuda_graphs` is set, and `device: auto` becomes the CPU if that would
    process `image_count` images before CUDA starts.
    """
    if model.provider_spec.runs_user_code and "cuda_graphs" not in settings.model_fields_set:
        settings = settings.model_copy(update={"cuda_graphs": False})  # a graph would freeze its Python control flow
    is_small_job = model.provider == "mlp" and image_count * sum(model.hidden) <= MAX_CPU_JOB_SIZE
    if is_small_job and settings.device == "auto" and settings.world_size == 1:
        return settings.model_copy(update={"device": "cpu"})
    return settings


def select_device(name: str) -> torch.device:
    """This process's device for the `compute.device` setting. `auto` is the first available of cuda, mps and cpu."""
    if name == "auto":
        name = next(filter(is_device_available, ("cuda", "mps", "cpu")))
    elif not is_device_available(name):
        raise UserError(f"params.yaml: compute.device: {name} is not available here. Use auto or cpu.")
    if name == "cuda":
        return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(name)


def is_device_available(name: str) -> bool:
    if name == "cuda":
        return torch.cuda.is_available()
    if name == "mps":  # it has no collective operations
        return not distributed.is_initialized() and torch.backends.mps.is_available()
    return name == "cpu"


def has_bf16(device: torch.device) -> bool:
    """Whether `device` has native bfloat16 arithmetic."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Private functions, since torch 2.10 lacks torch.cpu.get_capabilities. A test compares them with /proc/cpuinfo.
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_int8(device: torch.device) -> bool:
    """Whether `device` is an x86 CPU with the vector instructions that make int8 matrix products fast."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def configure_deterministic_cuda(device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would also import the compiler
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(False)  # it does not guarantee determinism
    torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions would keep only ten mantissa bits
    torch.cuda.set_device(device)
    torch.cuda.init()

"""Lower bounds on the memory that training needs, checked against the memory of this machine."""

from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.models.providers import get_provider

BYTES_PER_PARAMETER = 16  # the weight, its gradient and two moments, in float32
BYTES_PER_ACTIVATION = 2  # in bfloat16
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def get_memory_limit(device: torch.device, process_count: int) -> int:
    """The bytes that each of `process_count` processes can use on `device`, within a container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total_bytes = psutil.virtual_memory().total
    cgroup_limit = CGROUP_LIMIT_PATH.read_text().strip() if CGROUP_LIMIT_PATH.exists() else ""
    if cgroup_limit.isdigit():
        total_bytes = min(total_bytes, int(cgroup_limit))
    return total_bytes // process_count


def check_parameter_memory(settings: ModelConfig, shape: list[int], class_count: int, memory_limit: int) -> None:
    """Check a built-in network, whose size the user sets, on the meta device. `shape` is [channels, height, width]."""
    if not settings.provider_spec.is_builtin:
        return
    input_shape = [shape[0], *(settings.size or shape[1:])]
    with torch.device("meta"):
        network = get_provider(settings).build_network(input_shape, class_count)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    require_memory(BYTES_PER_PARAMETER * parameter_count, memory_limit, "Lower `hidden`, `channels` or `size`")


def check_batch_memory(model: Classifier, batch_size: int, memory_limit: int) -> None:
    """Check the parameters, and the activations that a step on `batch_size` images keeps for its backward pass."""
    sample_count = 2
    activation_counts = [model.create_blank_images(1).numel()]  # for one image

    def record_output_size(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and not list(layer.children()):
            activation_counts.append(output.numel() // sample_count)

    with torch.no_grad(), nn.modules.module.register_module_forward_hook(record_output_size):
        model(model.create_blank_images(sample_count))
    activation_bytes = BYTES_PER_ACTIVATION * sum(activation_counts) * batch_size
    require_memory(activation_bytes + BYTES_PER_PARAMETER * model.parameter_count, memory_limit, "Lower batch_size")


def require_memory(required_bytes: int, memory_limit: int, remedy: str) -> None:
    """Raise a UserError that ends with `remedy` if `required_bytes` exceeds `memory_limit`."""
    if required_bytes > memory_limit:
        raise UserError(
            f"this needs {required_bytes / 1e9:,.1f} GB of memory, and there is {memory_limit / 1e9:.1f} GB. {remedy}."
        )

"""Faster equivalents of the operations that make mobile networks slow to train on a CPU.

Each override has the name of the torch function that it replaces, and falls back to that function.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.torch_function_overrides import FunctionOverrideMode


def create_cpu_kernel_mode() -> FunctionOverrideMode:
    """A context manager inside which the overrides apply."""
    return FunctionOverrideMode({F.conv2d: conv2d, Tensor.mean: mean, F.adaptive_avg_pool2d: adaptive_avg_pool2d})


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """A 1×1 convolution of a 1×1 feature map is a linear layer. Grouped convolutions train in fp32."""
    if input.shape[2:] == weight.shape[2:] == (1, 1) and padding == (0, 0) and groups == 1:
        return F.linear(input.flatten(1), weight.flatten(1), bias)[:, :, None, None]

    is_strided = stride not in (1, (1, 1))
    if groups > 1 and (weight.requires_grad or (is_strided and input.requires_grad)):
        with torch.autocast("cpu", enabled=False):  # these gradients take up to 70 times as long in bf16
            return F.conv2d(input.float(), weight, bias, stride, padding, dilation, groups).to(input.dtype)
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def mean(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Matches `x.mean((2, 3), keepdim=True)`, the pooling in timm's squeeze-and-excitation blocks."""
    is_global_pooling = input.ndim == 4 and args == ((2, 3),) and kwargs == {"keepdim": True}
    return compute_spatial_mean(input) if is_global_pooling else input.mean(*args, **kwargs)


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    is_global_pooling = input.ndim == 4 and output_size in (1, (1, 1))
    return compute_spatial_mean(input) if is_global_pooling else F.adaptive_avg_pool2d(input, output_size)


def compute_spatial_mean(feature_maps: Tensor) -> Tensor:
    """Global average pooling with a channels-last gradient. torch's is not, which slows the preceding layers."""
    pixels = feature_maps.permute(0, 2, 3, 1).flatten(1, 2)
    return (pixels.sum(1) / pixels.shape[1])[:, :, None, None]

"""Faster CPU inference for a frozen transformer: dynamic int8 quantisation, and no work on unused tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models.torch_function_overrides import FunctionOverrideMode

MAX_INPUT_VALUE = 126  # one below int8's maximum, to leave room for bf16 rounding
MAX_WEIGHT_VALUE = 63  # without VNNI, x86 adds pairs of products in 16 bits, which larger weights could overflow
INPUT_ZERO_POINT = 128


class Int8LinearMode(FunctionOverrideMode):
    """Runs linear layers in int8, at twice the speed of fp32 with AVX2, and of bf16 with VNNI.

    Quantisation is dynamic and per row, so there is no calibration, and no image's output depends on another's.
    """

    def __init__(self) -> None:
        super().__init__({F.linear: self.compute_linear, F.scaled_dot_product_attention: compute_attention})
        self.packed_weights: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    def compute_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, nn.Parameter):  # recomputed for each call, so its quantisation cannot be cached
            return F.linear(input, weight, bias)
        int8_input, input_scales = quantize_rows(input.flatten(0, -2), MAX_INPUT_VALUE)
        uint8_input = int8_input.view(torch.uint8).add_(INPUT_ZERO_POINT)  # wraps around
        if weight not in self.packed_weights:
            self.packed_weights[weight] = pack_weight(weight, list(uint8_input.shape))

        # These are the operators that torch's compiler emits. There is no public int8 matrix product.
        product = torch.ops.onednn.qlinear_pointwise(
            uint8_input, 1.0, INPUT_ZERO_POINT, *self.packed_weights[weight], None, 1.0, 0, input.dtype, "none", [], ""
        )
        output = product.mul_(input_scales) if bias is None else torch.addcmul(bias, product, input_scales, out=product)
        return output.unflatten(0, input.shape[:-1])


def pack_weight(weight: Tensor, input_shape: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The int8 `weight` in oneDNN's layout, with its scales and its zero points."""
    int8_weight, scales = quantize_rows(weight.float(), MAX_WEIGHT_VALUE)
    packed_weight = torch.ops.onednn.qlinear_prepack(int8_weight, input_shape)
    return packed_weight, scales.flatten(), torch.zeros(len(weight), dtype=torch.int64)


def quantize_rows(matrix: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    """Symmetric quantisation: the int8 values, and the scales that restore them, shape (row_count, 1)."""
    # Non-negative floats sort as their bit patterns do, and an integer maximum is four times as fast.
    bits = matrix.abs().view(torch.int16 if matrix.itemsize == 2 else torch.int32)
    max_magnitudes = bits.amax(1, keepdim=True).view(matrix.dtype)
    scales = max_magnitudes.clamp_(min=1e-12) / max_value
    return (matrix / scales).round_().to(torch.int8), scales


def compute_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Unfused scaled dot-product attention, which is faster than the fused kernel for a few hundred tokens."""
    options = [option for name, option in kwargs.items() if name != "scale"]
    if args or any(isinstance(option, Tensor) or option for option in options):  # such as a mask or dropout
        return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    scale = kwargs.get("scale") or query.shape[-1] ** -0.5
    scores = (query * scale) @ key.transpose(-2, -1)
    return scores.softmax(-1) @ value


def skip_unread_tokens(net: Any) -> None:
    """If `net` is a timm ViT that pools its class token, run the last block's MLP on that token only."""
    if type(net).__name__ == "VisionTransformer" and net.global_pool == "token" and hasattr(net.blocks[-1], "mlp"):
        net.blocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])

import copy
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode

from stillhouse.teacher.int8_inference import Int8LinearMode, skip_unread_tokens
from stillhouse.training.cpu_kernels import create_cpu_kernel_mode
from stillhouse.training.device import has_bf16, has_int8

CPUINFO = Path("/proc/cpuinfo")
NETWORK_BUILDERS = [
    lambda: timm.create_model("mobilenetv3_small_050"),
    lambda: torchvision.models.mobilenet_v3_small(dropout=0),
]


class FunctionCallCounter(TorchFunctionMode):
    """Counts the calls that reach torch below an override mode, so that a test fails if no override applies."""

    def __enter__(self):
        self.counts = Counter()
        super().__enter__()
        return self.counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


def concatenate_gradients(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad])


@pytest.mark.skipif(not CPUINFO.exists(), reason="there is no /proc/cpuinfo")
def test_private_torch_cpu_checks_agree_with_cpuinfo():
    flags = set(CPUINFO.read_text().split())
    cpu = torch.device("cpu")
    assert has_bf16(cpu) == bool(flags & {"avx512_bf16", "amx_tile"})
    assert has_int8(cpu) == ("avx2" in flags)
    assert torch.cpu._is_amx_tile_supported() == ("amx_tile" in flags)  # has_bf16 may short-circuit before this call


@pytest.mark.parametrize("build_network", NETWORK_BUILDERS)
def test_cpu_kernels_apply_and_preserve_outputs_and_gradients(build_network):
    reference_network = build_network().to(memory_format=torch.channels_last)
    batch_norms = [layer for layer in reference_network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in batch_norms[::2]:
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        layer.requires_grad_(False).eval()
    network = copy.deepcopy(reference_network)
    images = torch.randn(6, 3, 64, 96).to(memory_format=torch.channels_last)

    with FunctionCallCounter() as calls, create_cpu_kernel_mode():
        output = network(images)
    assert calls[F.linear] > 5  # the 1×1 convolutions after pooling
    assert not calls[torch.Tensor.mean] and not calls[F.adaptive_avg_pool2d]

    expected = reference_network(images)
    (output.square().sum() + expected.square().sum()).backward()
    assert torch.allclose(output, expected, atol=1e-3 * expected.detach().abs().max())
    expected_gradients = concatenate_gradients(reference_network)
    assert (concatenate_gradients(network) - expected_gradients).norm() < 0.02 * expected_gradients.norm()


@pytest.mark.parametrize("build_network", NETWORK_BUILDERS)
def test_cpu_kernels_run_grouped_convolutions_in_fp32_under_autocast(build_network):
    network = build_network()
    layer = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.groups > 1)
    inputs = torch.randn(2, layer.in_channels, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(inputs).dtype == torch.bfloat16
        with create_cpu_kernel_mode():
            output = layer(inputs)
    assert torch.equal(output, layer(inputs))


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [True, False])
def test_int8_products_are_accurate_and_independent_of_other_rows(dtype, bias):
    torch.manual_seed(0)
    layer = nn.Linear(64, 48, bias).to(dtype)
    layer.weight *= torch.logspace(-1, 1, 48)[:, None]
    rows = (torch.randn(2, 40, 64) * torch.logspace(-1, 3, 40)[:, None]).to(dtype)
    with Int8LinearMode():
        full_output = layer(rows)
        partial_output = layer(rows[:1, :20])
    errors = (full_output - layer(rows)).norm(dim=2) / layer(rows).norm(dim=2)
    assert 0.001 < errors.max() < 0.03
    assert torch.equal(full_output[:1, :20], partial_output)


@torch.no_grad()
@pytest.mark.parametrize("pool", ["token", "avg"])
def test_skipping_unread_tokens_preserves_the_features(pool):
    net = timm.create_model("test_vit", num_classes=0, global_pool=pool).eval()
    images = torch.randn(2, 3, 160, 160)
    expected = net(images)
    skip_unread_tokens(net)
    token_counts = []
    net.blocks[-1].mlp.fc1.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    assert torch.allclose(net(images), expected, atol=1e-4)
    assert token_counts == [1 if pool == "token" else 101]


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "dropout_p": 0.0}, {"attn_mask": torch.ones(7, 7).tril() > 0}])
def test_the_attention_override_equals_torch(options):
    inputs = torch.randn(3, 2, 4, 7, 16, generator=torch.Generator().manual_seed(0))
    with FunctionCallCounter() as calls, Int8LinearMode():
        output = F.scaled_dot_product_attention(*inputs, **options)
    assert calls[F.scaled_dot_product_attention] == ("attn_mask" in options)
    assert torch.allclose(output, F.scaled_dot_product_attention(*inputs, **options), atol=1e-5)

"""Estimate the duration of a new project's first run, from a brief measurement of this machine."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import torch
from torch import nn

from stillhouse.config import ComputeConfig, ModelConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import freeze_layers
from stillhouse.scaffold.architectures import MOBILENET_V3
from stillhouse.scaffold.backbones import TeacherTier
from stillhouse.scaffold.dataset_summary import DatasetSummary
from stillhouse.scaffold.effort import Effort
from stillhouse.scaffold.recipes import Budget, MachineProfile
from stillhouse.scaffold.student_selection import REFERENCE_SIDE, Candidate
from stillhouse.teacher.int8_inference import Int8LinearMode
from stillhouse.training.batch_norm import fold_frozen_batch_norms
from stillhouse.training.device import DeviceContext

OVERHEAD_SECONDS = 30.0
SELECTION_OVERHEAD_SECONDS = 15  # loading the backbones, and storing the winner
PREPARE_IMAGES_PER_SECOND = 200
INFERENCE_COST = 0.25  # of a training sample at the same size
FROZEN_MIDDLE_COST = 0.65
TEST_PASS_COUNT = 5  # both students, both files and the report
TRANSFORMER_EFFICIENCY = 0.65  # the fraction of a backbone's time that its linear layers take
STEP_OVERHEAD = 1.15  # augmentation, the loss and the optimizer
GPU_GIGAFLOPS_PER_SECOND = 50_000
GPU_SAMPLE_SECONDS = 1.2e-4


def estimate_run_seconds(
    summary: DatasetSummary,
    machine: MachineProfile,
    effort: Effort,
    tier: TeacherTier,
    budget: Budget,
    candidates: list[Candidate],
) -> float:
    """The duration after downloads. A user's own teacher is assumed to cost as much as the winner of `tier`."""
    gigaflops_per_second, sample_seconds = (
        (GPU_GIGAFLOPS_PER_SECOND, GPU_SAMPLE_SECONDS) if machine.has_gpu else measure_cpu()
    )
    test_count = summary.count_images("test")
    skipped_count = max(test_count - (tier.max_test_images or test_count), 0)
    selection_count = min(tier.selection_image_count, summary.count_images("labeled"))
    gigaflops = (summary.image_count - skipped_count - selection_count) * tier.winner_gigaflops
    gigaflops += selection_count * tier.total_gigaflops

    step_cost = FROZEN_MIDDLE_COST if effort.freezes_middle_layers else 1
    sample_count = step_cost * (budget.distilled.sample_count + budget.control.sample_count)
    inference_count = summary.image_count + TEST_PASS_COUNT * test_count
    student_cost = sum(
        sample_count * candidate.training_cost + inference_count * candidate.cost * INFERENCE_COST
        for candidate in candidates
    )
    overhead_seconds = OVERHEAD_SECONDS + (SELECTION_OVERHEAD_SECONDS if selection_count else 0)
    overhead_seconds += summary.image_count / (PREPARE_IMAGES_PER_SECOND * min(machine.student_speed, 4))
    return overhead_seconds + gigaflops / gigaflops_per_second + student_cost * sample_seconds


@cache
def measure_cpu() -> tuple[float, float]:
    """A frozen backbone's gigaflops per second, and the seconds of a training sample with a cost of 1."""
    runtime = DeviceContext(ComputeConfig(device="cpu"))
    with torch.random.fork_rng(devices=[]):
        return measure_backbone_speed(runtime), measure_sample_seconds(runtime)


def measure_backbone_speed(runtime: DeviceContext, token_count: int = 400, width: int = 768) -> float:
    dtype = torch.bfloat16 if runtime.bf16 else torch.float32
    layer = nn.Linear(width, 2 * width, dtype=dtype).requires_grad_(False)
    tokens = torch.ones(token_count, width, dtype=dtype)
    with Int8LinearMode() if runtime.int8 else nullcontext():
        seconds = measure_seconds(lambda: layer(tokens), round_count=10)
    return TRANSFORMER_EFFICIENCY * 2e-9 * token_count * layer.weight.numel() / seconds


def measure_sample_seconds(runtime: DeviceContext, batch_size: int = 16) -> float:
    shape = [3, REFERENCE_SIDE, REFERENCE_SIDE]
    model = Classifier(ModelConfig(architecture=MOBILENET_V3.architecture), shape, ["a", "b"])
    freeze_layers(model, MOBILENET_V3.frozen_layers + MOBILENET_V3.batch_norm_layers)
    create_kernel_context = runtime.select_training_kernels(model)

    def run_step() -> None:
        with runtime.autocast(), create_kernel_context():
            logits = model(torch.rand(batch_size, *shape))
        logits.float().sum().backward()

    with fold_frozen_batch_norms(model):
        return STEP_OVERHEAD * measure_seconds(run_step, round_count=4) / batch_size


def measure_seconds(function: Callable[[], object], round_count: int) -> float:
    """The shortest of `round_count` calls. The first one also creates the kernels."""
    durations = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)

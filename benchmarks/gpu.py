"""Time a training step on a GPU, captured and eager, beside a hand-written one."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.fashion import DATA, get_labels
from benchmarks.plain import create_random_crops
from benchmarks.tables import print_table
from stillhouse.config import AugmentationConfig, ComputeConfig, ModelConfig, TrainingConfig
from stillhouse.evaluation.metrics import compute_accuracy
from stillhouse.models.classifier import Classifier
from stillhouse.scaffold.student_selection import SCRATCH_CNN
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.optimizers import Muon, compute_learning_rate, is_muon_parameter
from stillhouse.training.trainer import run_training_loop

CROPS = AugmentationConfig(crop=1, crop_area=0.7)
CNN = ModelConfig.model_validate(
    {"architecture": "cnn", **SCRATCH_CNN, "size": 48, "mean": [0.5] * 3, "std": [0.25] * 3}
)


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    settings: TrainingConfig

    def build_model(self) -> Classifier:
        return Classifier(self.model, DATA.shape, DATA.classes).cuda()


JOBS = {
    "784-256-10, batch 256": Job(
        ModelConfig(architecture="mlp", hidden=[256]), TrainingConfig(batch_size=256, augment=CROPS)
    ),
    "CNN at 48 pixels, batch 128": Job(CNN, TrainingConfig(learning_rate=0.004, augment=CROPS)),
    "the same with Muon": Job(CNN, TrainingConfig(learning_rate=0.004, optimizer="muon", augment=CROPS)),
    "MobileNetV3-Small at 128 pixels, batch 64": Job(
        ModelConfig(architecture="timm:mobilenetv3_small_100", size=[128, 128]),
        TrainingConfig(batch_size=64, augment=CROPS),
    ),
}


def run_stillhouse(job: Job, steps: int, graphs: bool = True) -> Classifier:
    runtime, model = DeviceContext(ComputeConfig(device="cuda", cuda_graphs=graphs)), job.build_model()
    arrays = {"images": DATA.get_images("labeled"), "labels": get_labels("labeled")}
    batches = BatchLoader(runtime, [arrays], len(DATA.classes), job.settings.augment, model.preprocess.shape[1:])
    run_training_loop(SupervisedObjective(model), batches, job.settings, steps, 0)
    return model


def run_hand_written(job: Job, steps: int) -> Classifier:
    """Data on the GPU, bf16, channels-last and fused AdamW, without deterministic algorithms."""
    torch.use_deterministic_algorithms(False)
    model, settings = job.build_model().train(), job.settings
    images, targets = torch.tensor(DATA.get_images("labeled")).cuda(), torch.tensor(get_labels("labeled")).cuda()
    muon_parameters = [
        weight for weight in model.parameters() if settings.optimizer == "muon" and is_muon_parameter(weight)
    ]
    adamw_parameters = [weight for weight in model.parameters() if weight not in set(muon_parameters)]
    optimizers = [
        torch.optim.AdamW(adamw_parameters, weight_decay=0, fused=True),
        *([Muon(muon_parameters, 0)] if muon_parameters else []),
    ]
    count = settings.batch_size
    for step in range(steps):
        rows = torch.randint(len(images), (count,), device="cuda")
        crops = create_random_crops(images[rows], CROPS, model.preprocess.shape[1:])
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(crops), targets[rows])
        loss.backward()
        with torch.autocast("cuda", torch.bfloat16):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = compute_learning_rate(settings, step, steps)
                optimizer.step()
                optimizer.zero_grad()
    return model.eval()


def measure_step_ms(run: Callable[[int], Classifier], steps: int) -> tuple[float, Classifier]:
    """Milliseconds for a step, from how much longer a long run takes than a short one."""
    seconds = []
    for count in (60, 60, steps):  # the first warms up
        start_time = time.perf_counter()
        model = run(count)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return 1000 * (seconds[2] - seconds[1]) / (steps - 60), model


@torch.no_grad()
def format_val_accuracy(model: Classifier) -> str:
    logits = torch.cat([model(batch) for batch in torch.tensor(DATA.get_images("val")).cuda().split(500)])
    return f"{compute_accuracy(logits.cpu().numpy(), get_labels('val')):.1%}"


def compare_step_times(name: str, job: Job, steps: int) -> dict[str, object]:
    plain_ms, plain = measure_step_ms(lambda count: run_hand_written(job, count), steps)
    eager_ms, _ = measure_step_ms(lambda count: run_stillhouse(job, count, graphs=False), steps)
    graph_ms, captured = measure_step_ms(lambda count: run_stillhouse(job, count), steps)
    return {
        "step": name,
        "hand-written, ms": f"{plain_ms:.2f}",
        "eager, ms": f"{eager_ms:.2f}",
        "captured, ms": f"{graph_ms:.2f}",
        "× hand-written": f"{plain_ms / graph_ms:.1f}",
        "validation, hand-written and captured": f"{format_val_accuracy(plain)}, {format_val_accuracy(captured)}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=660)
    steps = parser.parse_args().steps
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print_table([compare_step_times(name, job, steps) for name, job in JOBS.items()])

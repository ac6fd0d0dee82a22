"""Three ways to distil the same teacher into the same student, with the same loss, batches and schedule."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler, TensorDataset
from torchdistill.core.distillation import get_distillation_box
from torchdistill.losses.mid_level import KDLoss

from benchmarks.fashion import DATA, TEACHER, build_mlp
from benchmarks.plain import create_one_cycle_schedule
from benchmarks.stopwatch import Stopwatch
from stillhouse.config import ComputeConfig, LossConfig, ScoreConfig, StudentConfig
from stillhouse.distillation import StudentObjective
from stillhouse.inference.resizing import scale_to_unit_range
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.teacher.scoring import SubsetScorer, create_teacher_model
from stillhouse.training.checkpointing import CheckpointManager
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.reparameterization import apply_locality_mask, apply_whitening
from stillhouse.training.trainer import run_training_loop

EPOCHS, BATCH_SIZE, TEMPERATURE, LEARNING_RATE, WEIGHT_DECAY = 10, 256, 2.0, 0.01, 0.1


@dataclass(frozen=True)
class Job:
    images: np.ndarray
    hidden: int

    @property
    def steps(self) -> int:
        return EPOCHS * (len(self.images) // BATCH_SIZE)


def run_stillhouse(job: Job, precision: str, own_recipe: bool = False) -> Stopwatch:
    runtime = DeviceContext(ComputeConfig.model_validate({"device": "cpu", "precision": precision}))
    teacher = create_teacher_model(load_model(TEACHER), "features", runtime)
    student = build_mlp(job.hidden, sqrt=own_recipe, whiten=own_recipe, local=own_recipe)
    settings = StudentConfig(
        subsets=["unlabeled"], loss=LossConfig(responses=1), steps=job.steps, batch_size=BATCH_SIZE,
        temperature=TEMPERATURE, learning_rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY,
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as temporary_directory:
        stopwatch, store, arrays = Stopwatch(DATA), ScoreStore(Path(temporary_directory)), {"images": job.images}
        example, checkpoints = runtime.move_to_device(job.images[:2]), CheckpointManager(store.directory, runtime)
        scorer = SubsetScorer(teacher, "unlabeled", arrays, example, ScoreConfig(), checkpoints)
        scorer.score_views(seed=0)
        scorer.move_to_store(store)
        stopwatch.record_scoring_time()
        loader = BatchLoader(runtime, [arrays | {"logits": store.read_array("unlabeled", "logits")}])
        with apply_whitening(student, loader.parts[0]["images"], False), apply_locality_mask(student, 0, False):
            run_training_loop(
                StudentObjective(student, settings), loader, settings, job.steps, 0, lambda: stopwatch.validate(student)
            )
    return stopwatch


def convert_to_contiguous_format(model: Classifier) -> nn.Module:
    """Use PyTorch's default memory format instead of channels-last."""
    model.channels_last = False
    return model.to(memory_format=torch.contiguous_format)


def run_hand_written(job: Job) -> Stopwatch:
    teacher, student = convert_to_contiguous_format(load_model(TEACHER)), build_mlp(job.hidden).train()
    images = torch.from_numpy(scale_to_unit_range(job.images))
    optimizer = torch.optim.AdamW(student.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule, stopwatch = create_one_cycle_schedule(optimizer, job.steps), Stopwatch(DATA)
    with torch.no_grad():
        targets = (torch.cat([teacher(batch) for batch in images.split(BATCH_SIZE)]) / TEMPERATURE).softmax(1)
    stopwatch.record_scoring_time()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH_SIZE)[: job.steps // EPOCHS]:
            log_q = (student(images[rows]) / TEMPERATURE).log_softmax(1)
            (F.kl_div(log_q, targets[rows], reduction="batchmean") * TEMPERATURE**2).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        stopwatch.validate(student)
    return stopwatch


def run_torchdistill(job: Job, channels_last: bool = False) -> Stopwatch:
    teacher = load_model(TEACHER) if channels_last else convert_to_contiguous_format(load_model(TEACHER))
    student, images = build_mlp(job.hidden), torch.from_numpy(scale_to_unit_range(job.images))
    # KDLoss leaves out T² when there are no labels, so it goes in as the term's weight.
    term = {"criterion": KDLoss(".", "output", ".", "output", TEMPERATURE, alpha=0), "weight": TEMPERATURE**2}
    config = {
        "num_epochs": EPOCHS,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": RandomSampler},
            "kwargs": {"batch_size": BATCH_SIZE, "drop_last": True},
        },
        "teacher": {"requires_grad": False, "forward_proc": "forward_batch_only"},
        "student": {"forward_proc": "forward_batch_only"},
        "optimizer": {"key": "AdamW", "kwargs": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {"kd": term}}},
    }
    dataset = {"train": TensorDataset(images, torch.zeros(len(images)))}
    box = get_distillation_box(teacher, student, dataset, config, torch.device("cpu"), None, False, 1)
    schedule, stopwatch = create_one_cycle_schedule(box.optimizer, job.steps), Stopwatch(DATA)
    for epoch in range(EPOCHS):
        box.pre_epoch_process(epoch=epoch)
        for batch, _, extra in box.train_data_loader:
            box.post_forward_process(loss=box.forward_process(batch, None, extra))
            schedule.step()
        box.post_epoch_process()
        stopwatch.validate(student)
    return stopwatch

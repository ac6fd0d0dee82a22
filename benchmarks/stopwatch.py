"""Time a training run, with the clock stopped while it is being validated."""

import time
from dataclasses import dataclass, field

import torch
from torch import nn

from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.metrics import compute_accuracy


@dataclass
class Stopwatch:
    data: PreparedDataset
    subset: str | None = "val"  # None only keeps the time
    start_time: float = field(default_factory=time.perf_counter)
    scoring_seconds: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds and validation accuracy

    def record_scoring_time(self) -> None:
        self.scoring_seconds = time.perf_counter() - self.start_time

    @torch.no_grad()
    def validate(self, model: nn.Module) -> float:
        stop_time, accuracy = time.perf_counter(), 0.0
        if self.subset and (labels := self.data.get_labels(self.subset)) is not None:
            was_training, batches = model.training, torch.tensor(self.data.get_images(self.subset)).split(64)
            accuracy = compute_accuracy(torch.cat([model.eval()(batch) for batch in batches]).numpy(), labels)
            model.train(was_training)
        self.curve.append((stop_time - self.start_time, accuracy))
        self.start_time += time.perf_counter() - stop_time
        return accuracy

    def get_seconds_to_accuracy(self, target: float) -> float:
        return next((seconds for seconds, accuracy in self.curve if accuracy >= target), float("inf"))

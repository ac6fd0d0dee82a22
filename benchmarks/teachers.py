"""Two ways to train the same teacher network until it reaches 91% on validation."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders import convert_to_contiguous_format
from benchmarks.fashion import DATA, FASHION, PARAMS, get_labels
from benchmarks.stopwatch import Stopwatch
from stillhouse.inference.resizing import scale_to_unit_range
from stillhouse.models.classifier import Classifier
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.trainer import run_training_loop

TARGET, MAX_EPOCHS, CHECKS_PER_EPOCH = 0.91, 8, 4


def run_stillhouse(seed: int) -> float:
    """The shortest whole cycle, in quarters of an epoch, that ends at the target. Neither side augments."""
    settings, runtime = FASHION.teacher, DeviceContext(PARAMS.compute.model_copy(update={"device": "cpu"}))
    batches = BatchLoader(
        runtime, [{"images": DATA.get_images("labeled"), "labels": get_labels("labeled")}], len(DATA.classes)
    )
    for quarters in range(3, MAX_EPOCHS * CHECKS_PER_EPOCH):
        model, stopwatch = Classifier(settings.model, DATA.shape, DATA.classes, seed), Stopwatch(DATA)
        steps = quarters * batches.count_steps_per_epoch(settings.batch_size) // CHECKS_PER_EPOCH
        run_training_loop(SupervisedObjective(model, settings.label_smoothing), batches, settings, steps, seed)
        if stopwatch.validate(model) >= TARGET:
            break
    return stopwatch.get_seconds_to_accuracy(TARGET)


def run_plain_loop(seed: int) -> float:
    """A DataLoader over in-memory tensors, fp32 and default Adam, stopped when it first reaches the target."""
    teacher = Classifier(FASHION.teacher.model, DATA.shape, DATA.classes, seed)
    model = convert_to_contiguous_format(teacher).train()
    rows = TensorDataset(
        torch.from_numpy(scale_to_unit_range(DATA.get_images("labeled"))), torch.tensor(get_labels("labeled"))
    )
    loader, optimizer = DataLoader(rows, batch_size=128, shuffle=True), torch.optim.Adam(model.parameters())
    stopwatch = Stopwatch(DATA)
    for _ in range(MAX_EPOCHS):
        for step, (images, targets) in enumerate(loader, 1):
            optimizer.zero_grad()
            F.cross_entropy(model(images), targets).backward()
            optimizer.step()
            if step % (len(loader) // CHECKS_PER_EPOCH) == 0 and stopwatch.validate(model) >= TARGET:
                return stopwatch.get_seconds_to_accuracy(TARGET)
    return stopwatch.get_seconds_to_accuracy(TARGET)

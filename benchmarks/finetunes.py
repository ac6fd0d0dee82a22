"""Fine-tuning as a user would write it, with each library's usual settings, and the last epoch's weights."""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from stillhouse.config import ModelConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.preprocessing import Preprocessing

BATCH_SIZE, IMAGE_BUDGET, MIN_EPOCHS = 32, 7000, 10


def compute_epoch_count(image_count: int) -> int:
    return max(MIN_EPOCHS, IMAGE_BUDGET // image_count)


def wrap_network(network: nn.Module, settings: ModelConfig, classes: list[str]) -> Classifier:
    """Wrap `network` in a Classifier, so that it is exported, preprocessed and timed as Stillhouse's student is."""
    assert settings.size
    shape = [3, *Preprocessing(settings, [3, *settings.size]).uncropped_size]
    model = Classifier(settings.model_copy(update={"pretrained": False}), shape, classes)
    model.net = network.cpu()
    return model.eval()


def finetune_with_timm(directory: Path, settings: ModelConfig) -> Classifier:
    torch.manual_seed(0)
    assert settings.size
    transform = timm.data.create_transform((3, *settings.size), is_training=True, scale=(0.4, 1.0))
    images = ImageFolder(directory, transform)
    loader = DataLoader(images, BATCH_SIZE, shuffle=True, drop_last=True)
    network = timm.create_model(
        settings.architecture.removeprefix("timm:"), pretrained=True, num_classes=len(images.classes)
    )
    optimizer, epochs = torch.optim.AdamW(network.parameters(), weight_decay=0.05), compute_epoch_count(len(images))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, epochs * len(loader))
    for _ in range(epochs):
        for batch, labels in loader:
            F.cross_entropy(network(batch), labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return wrap_network(network, settings, images.classes)


def finetune_with_fastai(directory: Path, settings: ModelConfig) -> Classifier:
    from fastai.vision import all as fa

    assert settings.size
    fa.set_seed(0)
    loaders = fa.ImageDataLoaders.from_folder(
        directory, valid_pct=0.05, seed=0, bs=BATCH_SIZE, num_workers=0,
        item_tfms=fa.Resize(tuple(settings.size), method="squish"), batch_tfms=fa.aug_transforms(),
    )  # fmt: skip
    learner = fa.vision_learner(loaders, settings.architecture.removeprefix("timm:"))
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(compute_epoch_count(len(loaders.train_ds)))
    return wrap_network(
        learner.model, settings.model_copy(update={"centre": 1}), list(loaders.vocab)
    )  # as fastai predicts

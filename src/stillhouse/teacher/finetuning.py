"""Fine-tune a teacher on the labelled images: all of its layers, or only its head."""

import torch
from torch import Tensor

from stillhouse.config import TeacherConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor, find_heads, get_head
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.trainer import Trainer, TrainingResult, run_training_loop


def fit_all_layers(trainer: Trainer, model: Classifier, settings: TeacherConfig, seed: int) -> TrainingResult:
    """Train every layer of `model` in place, for `settings.epochs` epochs."""
    loader = BatchLoader(
        trainer.runtime, [trainer.get_subset_arrays("labeled")], len(model.classes), settings.augment, task=model.task
    )
    objective = SupervisedObjective(model, settings.label_smoothing, trainer.get_class_weights(settings), model.task)
    steps = settings.epochs * loader.count_steps_per_epoch(settings.batch_size)
    return trainer.fit(model, objective, loader, settings, steps, seed)


def fit_head(trainer: Trainer, model: Classifier, settings: TeacherConfig, seed: int) -> TrainingResult:
    """Train the head of `model` in place. The other layers are frozen, so features are extracted only once."""
    runtime = trainer.runtime
    head = get_head(model)
    labeled = trainer.get_subset_arrays("labeled")

    def extract_features(images: Tensor) -> Tensor:
        extractor = FeatureExtractor(model.to(runtime.device), "features")
        batch_size = runtime.get_inference_batch_size(model.preprocess.shape)
        return runtime.run_inference(extractor, images, batch_size, use_autocast=True, title="teacher features")[1]

    train_features = extract_features(runtime.move_to_device(labeled["images"]))
    val_features = extract_features(trainer.val_images)
    loader = BatchLoader(
        runtime, [labeled | {"images": train_features.cpu().numpy()}], len(model.classes), task=model.task
    )
    steps = settings.epochs * loader.count_steps_per_epoch(settings.batch_size)

    @torch.no_grad()
    def validate() -> float:
        return trainer.score_val_logits(head(val_features).cpu().numpy())

    objective = SupervisedObjective(head, settings.label_smoothing, trainer.get_class_weights(settings), model.task)
    history = run_training_loop(objective, loader, settings, steps, seed, validate, trainer.checkpoints, trainer.title)
    merge_heads(model)
    return trainer.create_result(model, history, steps * loader.get_batch_size(settings.batch_size))


@torch.no_grad()
def merge_heads(model: Classifier) -> None:
    """Where a network averages several heads, rescale them so that the average equals the last, fitted one."""
    heads = find_heads(model)
    for head in heads:
        scale = len(heads) if head is heads[-1] else 0
        for parameter in head.parameters():
            parameter.mul_(scale)

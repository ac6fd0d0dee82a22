"""Whether fine-tuning one backbone would give built image projects a better teacher than their frozen ensemble."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.tables import format_difference, format_percent, print_table, score_test_predictions
from stillhouse import Project
from stillhouse.config import AugmentationConfig, ModelConfig, TeacherConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.logits import load_logits
from stillhouse.models.classifier import Classifier
from stillhouse.pipeline.process_settings import reuse_freed_memory
from stillhouse.scaffold.image_sizes import round_to_stride
from stillhouse.teacher.finetuning import fit_all_layers
from stillhouse.training.trainer import Trainer

NETWORK, SIDE, PATCH = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k", 128, 16
IMAGE_BUDGET, MIN_EPOCHS, MAX_EPOCHS = 3500, 3, 10


def compare_teachers(project: Project) -> dict[str, object]:
    data = PreparedDataset(project.layout.get_prepared_directory("images"))
    settings = TeacherConfig(
        model=ModelConfig(architecture=NETWORK, pretrained=True, size=round_to_stride(data.shape[1:], SIDE, PATCH)),
        epochs=int(np.clip(IMAGE_BUDGET // len(data.get_images("labeled")), MIN_EPOCHS, MAX_EPOCHS)),
        batch_size=32,
        learning_rate=1.5e-4,
        weight_decay=0.05,
        label_smoothing=0.1,
        augment=AugmentationConfig(crop=1, crop_area=0.7, flip=0.5),
    )
    model = Classifier(settings.model, data.shape, data.classes)
    tuned = score_test_predictions(
        [fit_all_layers(Trainer(data, project.params.compute), model, settings, seed=0).logits], data
    )
    frozen = score_test_predictions(load_logits(project.layout.get_output_directory("images") / "teacher"), data)
    scores = {
        "frozen": format_percent(frozen),
        "fine-tuned": format_percent(tuned),
        "difference": format_difference(tuned, frozen),
    }
    return {"photos": project.layout.root.name, "epochs": settings.epochs, **scores}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", type=Path)
    reuse_freed_memory()
    print_table([compare_teachers(Project(root)) for root in parser.parse_args().projects])

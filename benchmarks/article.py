"""The article's recipe: reverse KL at T = 1 on unaugmented images, from a student near 39%."""

import copy

import numpy as np
from torch import nn

from benchmarks.fashion import DATA, TEACHER, build_mlp
from benchmarks.tables import format_difference, format_percent, print_table, score_test_predictions
from stillhouse.config import ComputeConfig, LossConfig, StudentConfig, TrainingConfig
from stillhouse.distillation import StudentObjective
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model
from stillhouse.pipeline.process_settings import reuse_freed_memory
from stillhouse.teacher.scoring import create_teacher_model, run_teacher
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.trainer import Trainer, run_training_loop

SEEDS, SIZES, EPOCHS, BATCH_SIZE = range(5), (1000, 4000, 20000), 10, 128
START_ACCURACY = 0.39
KL = StudentConfig(
    subsets=["unlabeled"], loss=LossConfig(responses=1), steps=1, batch_size=BATCH_SIZE, schedule="constant",
    temperature=1, direction="reverse",
)  # fmt: skip
HYBRID = KL.model_copy(update={"loss": LossConfig(responses=1, features=1), "alpha": 0.5})
METHODS = {"KL": KL, "hybrid, frozen map": HYBRID, "hybrid, trained map": HYBRID}


def train_weak_student(trainer: Trainer, seed: int) -> Classifier:
    """Of one to five Adam steps of 32 images, the student whose validation accuracy is nearest to the article's."""
    batches = BatchLoader(trainer.runtime, [trainer.get_subset_arrays("labeled")], len(DATA.classes))
    settings, runs = TrainingConfig(batch_size=32, schedule="constant"), []
    for steps in range(1, 6):
        model = build_mlp(256, seed)
        runs.append(trainer.fit(model, SupervisedObjective(model), batches, settings, steps, seed))
    return min(runs, key=lambda run: abs(run.history[-1]["val_accuracy"] - START_ACCURACY)).model


def main() -> None:
    trainer = Trainer(DATA, ComputeConfig())
    runtime, images = trainer.runtime, DATA.get_images("unlabeled")
    teacher = create_teacher_model(load_model(TEACHER), "features", runtime)
    teacher_outputs = {
        name: column.cpu() for name, column in run_teacher(teacher, runtime.move_to_device(images)).items()
    }
    val_features = run_teacher(teacher, trainer.val_images)["features"].float()

    initial_students = [train_weak_student(trainer, seed) for seed in SEEDS]
    initial_logits = [trainer.evaluate(student) for student in initial_students]
    print(f"Start: {format_percent(score_test_predictions(initial_logits, DATA))}\n")
    rows: list[dict[str, object]] = []
    for size in SIZES:
        loader = BatchLoader(
            runtime,
            [{"images": images[:size]} | {name: column[:size].numpy() for name, column in teacher_outputs.items()}],
        )
        is_correct = {}
        for method, settings in METHODS.items():
            logits, cosines = [], []
            for seed, student in zip(SEEDS, copy.deepcopy(initial_students), strict=True):
                objective = StudentObjective(student, settings, seed, teacher_outputs["features"][:size].float())
                if "trained" in method:
                    objective.teacher_projection = nn.Linear(
                        val_features.shape[1], objective.student_projection.out_features
                    )
                run_training_loop(objective, loader, settings, EPOCHS * (size // BATCH_SIZE), seed)
                logits.append(trainer.evaluate(student))
                if settings.loss.features:
                    cosines.append(
                        list(objective.measure_cosine_similarity(trainer.val_images, val_features, runtime).values())
                    )
            is_correct[method] = score_test_predictions(logits, DATA)
            rows.append(
                {
                    "images": f"{size:,}",
                    "method": method,
                    "test accuracy": format_percent(is_correct[method]),
                    "against KL": format_difference(is_correct[method], is_correct["KL"]) if cosines else "",
                    "cosine matched, mismatched": "{:.3f}, {:.3f}".format(*np.mean(cosines, 0)) if cosines else "",
                }
            )
    print_table(rows)


if __name__ == "__main__":
    reuse_freed_memory()
    main()

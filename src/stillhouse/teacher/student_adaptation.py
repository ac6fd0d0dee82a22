"""Adapt a student's settings to what the `score` stage found out about the teacher."""

from stillhouse.config import AugmentationConfig, DatasetConfig, StudentConfig
from stillhouse.teacher.score_store import ScoreStore

MIN_RESTRICTED_CROP_AREA = 0.9


def adapt_student(dataset: DatasetConfig, student: StudentConfig, scores: ScoreStore) -> StudentConfig:
    """`student` as it trains. It has a `model`, and keeps `patch_steps` only if it continues the patch network."""
    model = student.model or dataset.student
    assert model
    if student.reads_score_decisions:
        decisions = scores.read_decisions()
        if student.patch_steps and decisions.has_patch_teacher and dataset.searches_small_objects:
            return continue_patch_network(dataset, student)
        if student.check_crops and not decisions.crops_preserve_labels:
            student, model = restrict_crops(student), model.model_copy(update={"centre": 1.0})
    return student.model_copy(update={"model": model, "patch_steps": None})


def adapt_students(dataset: DatasetConfig, scores: ScoreStore) -> DatasetConfig:
    return dataset.model_copy(
        update={name: adapt_student(dataset, block, scores) for name, block in dataset.students.items()}
    )


def restrict_crops(student: StudentConfig) -> StudentConfig:
    """`student` with crops of nearly the whole image, unrotated and at the model's own size."""
    crop_area = max(student.augment.crop_area, MIN_RESTRICTED_CROP_AREA)
    augmentation = student.augment.model_copy(update={"crop_area": crop_area, "turn": 0.0})
    return student.model_copy(update={"augment": augmentation, "train_scale": 1.0})


def continue_patch_network(dataset: DatasetConfig, student: StudentConfig) -> StudentConfig:
    """`student` without what is particular to its own model. A copy of the teacher has its features already."""
    assert dataset.small_objects
    settings = {
        "model": dataset.small_objects.model,
        "steps": student.patch_steps,
        "loss": student.loss.model_copy(update={"features": 0.0}),
        "augment": AugmentationConfig(flip=student.augment.flip, tone=student.augment.tone),
    }
    unused_keys = ("steps_for", "alpha", "freeze", "head_rate", "dropout", "train_scale")
    return student.model_copy(update=settings | {key: StudentConfig.model_fields[key].default for key in unused_keys})

"""Load or compute the teacher's logits and features for the training and validation images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stillhouse.config import ComputeConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.logits import load_logits
from stillhouse.teacher.score_store import ScoreStore

RANKED_SUBSETS = ("labeled", "val", "unlabeled")


@dataclass(frozen=True)
class TeacherOutputs:
    """Arrays by subset, aligned with the prepared images. They may be memory maps."""

    logits: dict[str, np.ndarray]  # (image_count, class_count)
    features: dict[str, np.ndarray]  # (image_count, feature_width); the width is 0 if the teacher has no features

    def get_embeddings(self, subset: str) -> np.ndarray:
        """The features, or the logits if the teacher has no features."""
        return self.features[subset] if self.features[subset].shape[1] else self.logits[subset]


def load_teacher_outputs(scores: ScoreStore, teacher_directory: Path, data: PreparedDataset) -> TeacherOutputs | None:
    """Read the unaugmented views, which come first in `scores`. None if the views were too large to store."""
    sizes = {subset: len(data.get_images(subset)) for subset in RANKED_SUBSETS}
    features = {subset: scores.read_array(subset, "features")[:size] for subset, size in sizes.items()}
    logits = {subset: scores.read_array(subset, "logits")[: sizes[subset]] for subset in ("labeled", "unlabeled")}
    if any(len(rows) != sizes[subset] for subset, rows in logits.items()):
        return None
    logits["val"] = load_logits(teacher_directory)[0]["val"]
    return TeacherOutputs(logits, features)


def compute_teacher_outputs(
    teacher_directory: Path, data: PreparedDataset, compute: ComputeConfig, feature_cache_directory: Path
) -> TeacherOutputs:
    """Run the teacher in `teacher_directory` on the unaugmented images."""
    # Imported here because loading torch takes longer than the rest of the report stage.
    from stillhouse.models.serialization import load_model
    from stillhouse.teacher.scoring import create_teacher_model, run_teacher
    from stillhouse.training.device import DeviceContext

    device_context = DeviceContext(compute)
    classifier = load_model(teacher_directory / "model.safetensors")
    teacher = create_teacher_model(classifier, "features", device_context, feature_cache_directory)
    outputs = {}
    for subset in RANKED_SUBSETS:
        images = data.get_images(subset)
        if len(images):
            outputs[subset] = run_teacher(teacher, device_context.move_to_device(images))
    empty_outputs = {name: rows[:0] for name, rows in outputs["val"].items()}

    def collect_arrays(name: str) -> dict[str, np.ndarray]:
        return {subset: outputs.get(subset, empty_outputs)[name].cpu().numpy() for subset in RANKED_SUBSETS}

    return TeacherOutputs(collect_arrays("logits"), collect_arrays("features"))

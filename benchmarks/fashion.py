"""The workspace's Fashion-MNIST data and teacher, which the benchmarks and studies share."""

import numpy as np

from stillhouse.config import ModelConfig, load_params
from stillhouse.data.prepared import PreparedDataset
from stillhouse.layout import get_project_layout
from stillhouse.models.classifier import Classifier

DATA, OUTPUTS = (
    PreparedDataset(get_project_layout().get_prepared_directory("fashion")),
    get_project_layout().get_output_directory("fashion"),
)
PARAMS = load_params(get_project_layout().params_path)
FASHION = PARAMS.get_dataset("fashion")
TEACHER = OUTPUTS / "teacher/model.safetensors"


def get_labels(subset: str) -> np.ndarray:
    labels = DATA.get_labels(subset)
    assert labels is not None
    return labels


def build_mlp(hidden: int, seed: int = 0, **options: bool) -> Classifier:
    settings = ModelConfig.model_validate({"architecture": "mlp", "hidden": [hidden], **options})
    return Classifier(settings, DATA.shape, DATA.classes, seed)

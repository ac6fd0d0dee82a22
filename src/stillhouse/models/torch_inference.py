"""Run a stage's model.safetensors in PyTorch, for `stillhouse.load` and for MLflow."""

from pathlib import Path

import numpy as np
import torch

from stillhouse.inference.model import InferenceModel
from stillhouse.models.safetensors_header import read_header
from stillhouse.models.serialization import load_model

BATCH_SIZE = 64


class TorchModel(InferenceModel):
    def __init__(self, path: Path) -> None:
        _, metadata = read_header(path)
        super().__init__(metadata, BATCH_SIZE)
        self.classifier = load_model(path)

    def prepare_inputs(self, images: np.ndarray) -> np.ndarray:
        return np.array(images)  # a writable copy, which torch requires

    @torch.no_grad()
    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        return self.classifier(torch.from_numpy(inputs)).numpy()

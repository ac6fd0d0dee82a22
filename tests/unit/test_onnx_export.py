import numpy as np
import pytest
import torch

from stillhouse.config import ModelConfig
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.classifier import Classifier, remove_downscaling

CLASSES = ["a", "b", "c"]


@pytest.mark.slow
def test_the_exported_graph_takes_the_center_crop(tmp_path):
    model = Classifier(ModelConfig(architecture="mlp", size=[4, 8], centre=0.5), [1, 16, 32], CLASSES)
    write_onnx(remove_downscaling(model), tmp_path / "m.onnx")
    exported, images = OnnxModel(tmp_path / "m.onnx"), torch.rand(2, 1, 8, 16)
    assert exported.shape == [1, 8, 16]
    np.testing.assert_allclose(
        exported.run_batch(images.numpy()), model.net(images[..., 2:6, 4:12]).detach(), atol=1e-5
    )

"""CUDA graphs must not change a result."""

import numpy as np
import pytest
import torch

from stillhouse.config import AugmentationConfig, ComputeConfig, ModelConfig, TeacherConfig, TrainingConfig
from stillhouse.models.classifier import Classifier
from stillhouse.teacher.selection import fit_selected_teacher
from stillhouse.training.checkpointing import CheckpointManager
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import DeviceContext
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.trainer import Trainer, run_training_loop

pytestmark = pytest.mark.gpu

SHAPE = [3, 32, 32]
CLASSES = "abc"
STEP_COUNT = 80
INTERRUPTED_STEP = 57
RNG = np.random.default_rng(0)
ARRAYS = {"images": RNG.integers(0, 256, (256, *SHAPE), np.uint8), "labels": RNG.integers(0, 3, 256)}
CNN = ModelConfig(architecture="cnn", channels=[8, 16], pool_after=[1], global_pool=True)
JOBS = {
    "mlp": (ModelConfig(architecture="mlp", hidden=[32]), "adamw"),
    "cnn": (CNN, "adamw"),
    "muon": (CNN, "muon"),
    "mobilenet": (ModelConfig(architecture="timm:mobilenetv3_small_050", size=[64, 64]), "adamw"),
    "attention": (ModelConfig(architecture="timm:test_vit", size=[64, 64]), "adamw"),
}


class InterruptingCheckpointManager(CheckpointManager):
    is_due = True

    def save_state(self, name, state):
        if state["done"] == INTERRUPTED_STEP:
            super().save_state(name, state)
            raise KeyboardInterrupt


def create_runtime(cuda_graphs=True):
    return DeviceContext(ComputeConfig(device="cuda", cuda_graphs=cuda_graphs))


def train_weights(job, runtime, checkpoints=None, forward_hook=None):
    """All the weights and statistics after training, as one vector."""
    model_config, optimizer = JOBS[job]
    model = Classifier(model_config, SHAPE, CLASSES).cuda()
    if forward_hook:
        model.register_forward_hook(forward_hook)
    settings = TrainingConfig(batch_size=32, optimizer=optimizer, augment=AugmentationConfig(crop=1, crop_area=0.7))
    batches = BatchLoader(runtime, [ARRAYS], len(CLASSES), settings.augment, model.preprocess.shape[1:])
    run_training_loop(SupervisedObjective(model), batches, settings, STEP_COUNT, 0, checkpoints=checkpoints)
    return torch.cat([value.flatten().float() for value in model.state_dict().values()])


@pytest.fixture
def replays(monkeypatch):
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize("job", JOBS)
def test_captured_and_eager_training_are_byte_identical(job, replays):
    expected = train_weights(job, create_runtime(cuda_graphs=False))
    assert not replays
    assert torch.equal(train_weights(job, create_runtime()), expected)
    assert len(replays) == STEP_COUNT


@pytest.mark.parametrize("job", JOBS)
def test_resumed_training_is_byte_identical(job, tmp_path, capsys):
    runtime = create_runtime()
    with pytest.raises(KeyboardInterrupt):
        train_weights(job, runtime, InterruptingCheckpointManager(tmp_path, runtime))
    resumed = train_weights(job, runtime, CheckpointManager(tmp_path, runtime))
    assert f"resuming at step {INTERRUPTED_STEP}" in capsys.readouterr().out
    assert torch.equal(resumed, train_weights(job, runtime))


def test_a_model_that_synchronizes_with_the_host_trains_eagerly(replays, capsys):
    def rescale_logits(module, inputs, logits):
        return logits / max(1, logits.abs().max().item())

    weights = train_weights("cnn", create_runtime(), forward_hook=rescale_logits)
    assert not replays
    assert "without a CUDA graph" in capsys.readouterr().out
    assert torch.equal(weights, train_weights("cnn", create_runtime(cuda_graphs=False), forward_hook=rescale_logits))


def test_the_teacher_is_selected_on_a_gpu(data, tmp_path):
    backbones = [ModelConfig(architecture="timm:test_resnet", size=size) for size in (24, 32)]
    ensemble = ModelConfig(architecture="frozen", backbones=backbones)
    settings = TeacherConfig(model=ensemble, train="probe", selection={}, self_training=1)
    trainer = Trainer(data, ComputeConfig(device="cuda"))
    result, table = fit_selected_teacher(trainer, Classifier(ensemble, data.shape, data.classes), settings, 0, tmp_path)
    assert len(table) == 3
    assert (result.logits["test"].argmax(1) == data.get_labels("test")).mean() > 0.6

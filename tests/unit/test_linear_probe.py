import numpy as np
import pytest

from stillhouse.config import ComputeConfig, ModelConfig, TeacherConfig
from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model, save_model
from stillhouse.teacher.linear_probe import fit_probe
from stillhouse.training.trainer import Trainer

ENSEMBLE = ModelConfig(
    architecture="frozen",
    backbones=[ModelConfig(architecture=name, size=32) for name in ("timm:test_vit", "timm:test_resnet")],
)


def fit_ensemble(trainer, cache_directory, **options):
    model = Classifier(ENSEMBLE, trainer.data.shape, trainer.data.classes)
    return fit_probe(trainer, model, TeacherConfig(model=ENSEMBLE, train="probe", **options), 0, cache_directory)


@pytest.mark.slow
def test_saved_probe_reproduces_the_reported_logits(data, working_directory):
    trainer = Trainer(data, ComputeConfig(device="cpu", precision="fp32"))
    result = fit_ensemble(trainer, working_directory, self_training=1)
    save_model(result.model, working_directory / "m.safetensors")
    reloaded = trainer.evaluate(load_model(working_directory / "m.safetensors"))
    assert (result.logits["test"].argmax(1) == data.get_labels("test")).mean() > 0.6
    np.testing.assert_allclose(reloaded["test"], result.logits["test"], atol=0.15)
    assert np.abs(reloaded["val"] - result.logits["val"]).max() > 0.5  # the reported ones are out-of-fold


@pytest.mark.parametrize(("unlabeled_count", "expected_rounds"), [(30, 2), (0, 0)])
@pytest.mark.slow
def test_metrics_record_the_self_training_rounds(data, working_directory, unlabeled_count, expected_rounds):
    data.write_subset("unlabeled", data.get_images("unlabeled")[:unlabeled_count].copy())
    result = fit_ensemble(Trainer(data, ComputeConfig(device="cpu")), working_directory, self_training=2)
    assert result.metrics["self_training_rounds"] == expected_rounds


@pytest.mark.slow
def test_duplicates_do_not_inflate_cross_validated_accuracy(data, working_directory):
    random_labels = np.random.default_rng(0).integers(3, size=60)
    duplicate_groups = np.arange(60).repeat(3)
    data.write_subset("labeled", data.get_images("labeled").repeat(3, 0))
    data.write_labels("labeled", random_labels.repeat(3), duplicate_groups)
    data.write_subset("val", data.get_images("val")[:3].copy(), np.arange(3))
    result = fit_ensemble(Trainer(data, ComputeConfig(device="cpu")), working_directory)
    assert result.metrics["cross_validated_accuracy"] < 0.5


def test_refitting_the_head_leaves_the_backbones_file_unchanged(working_directory):
    before, after = working_directory / "before", working_directory / "after"
    model = Classifier(ENSEMBLE, [3, 20, 20], "ab")
    save_model(model, before / "model.safetensors")
    model.net.head.bias.data += 1
    save_model(model, after / "model.safetensors")
    assert (before / "backbones.safetensors").read_bytes() == (after / "backbones.safetensors").read_bytes()
    assert (after / "model.safetensors").stat().st_size < 10_000
    (after / "backbones.safetensors").unlink()
    with pytest.raises(UserError, match="Copy both files"):
        load_model(after / "model.safetensors")

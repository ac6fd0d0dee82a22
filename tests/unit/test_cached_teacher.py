"""The cached teacher, with the feature cache and the int8 inference that it uses."""

import os
import sqlite3
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stillhouse.config import ComputeConfig, ModelConfig
from stillhouse.models.classifier import Classifier
from stillhouse.teacher import int8_inference
from stillhouse.teacher.cached_teacher import FINGERPRINT_IMAGE_COUNT, CachedBackbone, CachedTeacher
from stillhouse.teacher.feature_cache import FeatureCache
from stillhouse.training.device import DeviceContext, has_int8

ENSEMBLE = ModelConfig(
    architecture="frozen",
    backbones=[ModelConfig(architecture=name, size=32) for name in ("timm:test_vit", "timm:test_resnet")],
)
IMAGES = torch.randint(256, (40, 3, 20, 20), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture
def model():
    return Classifier(ENSEMBLE, [3, 20, 20], "ab")


def extract_features(model, runtime, cache_directory, images=IMAGES):
    return CachedTeacher(model, runtime, cache_directory).get_raw_features(images)


def record_batch_sizes(monkeypatch):
    """A list that receives the size of every batch that a backbone computes from here on."""
    batch_sizes = []
    compute_batch = CachedBackbone.compute_batch

    def record_batch(self, images):
        batch_sizes.append(len(images))
        return compute_batch(self, images)

    monkeypatch.setattr(CachedBackbone, "compute_batch", record_batch)
    return batch_sizes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "auto"])
def test_features_are_computed_once_and_do_not_depend_on_cache_contents(model, tmp_path, monkeypatch, precision):
    runtime = DeviceContext(ComputeConfig(device="cpu", precision=precision))
    expected = extract_features(model, runtime, tmp_path / "empty")
    extract_features(model, runtime, tmp_path / "partial", IMAGES[3::2])

    batch_sizes = record_batch_sizes(monkeypatch)
    assert torch.equal(extract_features(model, runtime, tmp_path / "partial"), expected)
    assert sum(batch_sizes) == 2 * (FINGERPRINT_IMAGE_COUNT + 21)  # two backbones, and 21 cache misses

    other_model = Classifier(ENSEMBLE, [3, 20, 20], "ab", seed=1)
    assert not torch.allclose(extract_features(other_model, runtime, tmp_path / "partial"), expected, atol=0.01)


def corrupt_rows(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE features SET row = zeroblob(length(row)) WHERE rowid < 3")


def truncate_file(path):
    os.truncate(path, 5000)


def overwrite_file(path):
    path.write_bytes(b"no database" * 99)


@pytest.mark.parametrize("corrupt_cache", [corrupt_rows, truncate_file, overwrite_file])
def test_corrupt_cache_is_rebuilt(model, tmp_path, runtime, monkeypatch, corrupt_cache):
    expected = extract_features(model, runtime, tmp_path)
    for path in tmp_path.glob("*.db"):
        corrupt_cache(path)
    assert torch.equal(extract_features(model, runtime, tmp_path), expected)

    batch_sizes = record_batch_sizes(monkeypatch)
    assert torch.equal(extract_features(model, runtime, tmp_path), expected)
    assert sum(batch_sizes) == 2 * FINGERPRINT_IMAGE_COUNT


def test_least_recently_used_cache_files_are_pruned(tmp_path):
    for age in range(12):
        path = tmp_path / f"{age}.db"
        path.touch()
        timestamp = time.time() - 100 * (age + 1)
        os.utime(path, (timestamp, timestamp))
    FeatureCache(tmp_path / "11.db")
    assert sorted(int(path.stem) for path in tmp_path.iterdir()) == [0, 1, 2, 3, 4, 5, 6, 11]


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU")
def test_private_int8_matrix_product_does_not_saturate():
    """Equal signs at full magnitude are the worst case for the 16-bit pair sums of a CPU without VNNI."""
    signs = torch.randint(2, (33, 1), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    inputs, layer = signs.expand(33, 384), nn.Linear(384, 48)
    layer.weight.data = torch.linspace(-1, 1, 48)[:, None].repeat(1, 384)
    with torch.no_grad(), int8_inference.Int8LinearMode():
        output = layer(inputs)
    torch.testing.assert_close(output, layer(inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU")
def test_int8_overrides_reach_every_linear_and_attention_layer_of_a_timm_vit(model, tmp_path, runtime, monkeypatch):
    runtime.int8 = False
    expected = CachedTeacher(model, runtime, tmp_path).backbones[0].compute_batch(IMAGES[:2])

    attention_spy = Mock(wraps=int8_inference.compute_attention)
    monkeypatch.setattr(int8_inference, "compute_attention", attention_spy)
    runtime.int8 = True
    vit = CachedTeacher(model, runtime, tmp_path).backbones[0]
    with torch.profiler.profile() as profiler:
        features = vit.compute_batch(IMAGES[:2])

    net = vit.backbone.net
    operators = [event.name for event in profiler.events()]
    assert operators.count("onednn::qlinear_pointwise") == sum(
        isinstance(module, nn.Linear) for module in net.modules()
    )
    assert attention_spy.call_count == len(net.blocks)
    assert "aten::scaled_dot_product_attention" not in operators  # timm's arguments do not force the fallback
    assert F.cosine_similarity(torch.tensor(features).float(), torch.tensor(expected).float()).min() > 0.99


def test_last_mlp_of_a_timm_vit_receives_only_the_class_token(model, tmp_path, runtime):
    vit = CachedTeacher(model, runtime, tmp_path).backbones[0]
    token_counts = []
    last_mlp = vit.backbone.net.blocks[-1].mlp
    last_mlp.fc1.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    features = vit.compute_batch(IMAGES[:2])
    assert token_counts == [1]
    expected = model.net.members[0](IMAGES[:2])
    assert torch.allclose(torch.tensor(features).float(), expected, atol=0.01)

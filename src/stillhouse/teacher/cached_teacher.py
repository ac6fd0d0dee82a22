"""Run a frozen teacher through the feature cache, so that each backbone processes each image only once."""

import copy
import hashlib
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.models.classifier import Classifier
from stillhouse.models.providers.ensemble import Backbone, BackboneEnsemble
from stillhouse.progress import ProgressCallback
from stillhouse.teacher.feature_cache import FeatureCache
from stillhouse.teacher.int8_inference import Int8LinearMode, skip_unread_tokens
from stillhouse.training.device import DeviceContext

FINGERPRINT_IMAGE_COUNT = 4


class CachedTeacher:
    """A TeacherModel for a `model` whose network is a BackboneEnsemble. Images are uint8, in the prepared shape."""

    def __init__(self, model: Classifier, runtime: DeviceContext, cache_directory: Path) -> None:
        assert isinstance(model.net, BackboneEnsemble)
        self.net = model.net.to(runtime.device)
        self.runtime = runtime
        self.backbones = [CachedBackbone(member, model.shape, runtime, cache_directory) for member in self.net.members]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.net.standardize_features(self.get_raw_features(images))
        return self.net.head(features), features

    def get_raw_features(self, images: Tensor, advance: ProgressCallback = lambda image_count: None) -> Tensor:
        """The backbones' concatenated features before standardisation, shape (image_count, feature_count)."""
        if not len(images):
            return torch.zeros(0, self.net.head.in_features, device=self.runtime.device)

        def process_block(block: Tensor) -> Tensor:
            features = self.get_block_features(block)
            advance(len(block) * self.runtime.world_size)
            return features

        # The cache is written once for each block.
        block_size = 32 * torch.get_num_threads() if self.runtime.device.type == "cpu" else 256
        return self.runtime.run_inference(process_block, images, block_size)[0]

    def get_block_features(self, images: Tensor) -> Tensor:
        keys = [hashlib.sha256(image.data).digest() for image in images.cpu().contiguous().numpy()]
        return torch.cat([backbone.get_features(images, keys) for backbone in self.backbones], 1)


class CachedBackbone:
    """A copy of one backbone, optimised for inference, with a cache file of its own."""

    def __init__(self, backbone: Backbone, shape: list[int], runtime: DeviceContext, cache_directory: Path) -> None:
        self.shape = shape
        self.runtime = runtime
        self.cache_directory = cache_directory
        self.backbone = copy.deepcopy(backbone)
        self.backbone.net.to(torch.bfloat16 if runtime.bf16 else torch.float32)  # faster than autocast
        skip_unread_tokens(self.backbone.net)
        self.quantization_mode = Int8LinearMode() if runtime.int8 else nullcontext()
        self.batch_size = 2 if runtime.device.type == "cpu" else 128

    @cached_property
    def cache(self) -> FeatureCache:
        """Named by a hash of the features of fixed noise, which changes with whatever changes an image's features."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randint(256, (FINGERPRINT_IMAGE_COUNT, *self.shape), generator=generator).byte()
        fingerprint = hashlib.sha256(self.compute_features(noise).tobytes()).hexdigest()[:32]
        return FeatureCache(self.cache_directory / f"{fingerprint}.db")

    def get_features(self, images: Tensor, keys: list[bytes]) -> Tensor:
        rows = self.cache.read_rows(keys)
        missing_indices = [index for index, key in enumerate(keys) if key not in rows]
        if missing_indices:
            computed = self.compute_features(images[missing_indices])
            new_rows = {keys[index]: row.tobytes() for index, row in zip(missing_indices, computed, strict=True)}
            self.cache.write_rows(new_rows)
            rows |= new_rows
        features = np.stack([np.frombuffer(rows[key], np.float16) for key in keys])
        return torch.from_numpy(features).to(self.runtime.device, torch.float32)

    def compute_features(self, images: Tensor) -> np.ndarray:
        return np.concatenate(self.runtime.map_batches(self.compute_batch, images.split(self.batch_size)))

    @torch.no_grad()
    def compute_batch(self, images: Tensor) -> np.ndarray:
        # Without padding to a fixed batch size, rounding would depend on which other images were cache misses.
        padded = images.new_zeros(self.batch_size, *self.shape)
        padded[: len(images)] = images
        with self.quantization_mode:
            features = self.backbone(padded.to(self.runtime.device))
        return features[: len(images)].half().cpu().numpy()

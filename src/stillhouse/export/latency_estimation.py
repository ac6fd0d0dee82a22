"""Measure how fast a network's exported files will be, before it is trained."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stillhouse.export.benchmark import benchmark_onnx_files
from stillhouse.export.integer_layers import split_layers
from stillhouse.export.integer_quantization import quantize_layers
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.models.classifier import Classifier


@dataclass(frozen=True)
class Latencies:
    """Milliseconds for one image on one thread."""

    float_ms: float
    integer_ms: float | None  # None if the network has no fully integer form, so that its int8 file is no faster


def measure_latencies(model: Classifier) -> Latencies:
    """Export and time `model` at its input shape. The values of its weights make no difference."""
    images = np.random.default_rng(0).integers(0, 256, (1, *model.shape), np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, "float.onnx")]
        write_onnx(model, paths[0])
        if network := split_layers(onnx.load(paths[0])):
            paths.append(Path(directory, "integer.onnx"))
            onnx.save(quantize_layers(network, images, compensate_errors=False), paths[1])
        latencies = [result["latency_ms"] for result in benchmark_onnx_files(paths, images, seconds=0)]
    return Latencies(latencies[0], latencies[1] if network else None)

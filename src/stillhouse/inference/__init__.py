"""Run a stored model on images. Needs only NumPy, Pillow and ONNX Runtime.

The public names are imported on first use: every stage imports this package, and most need no ONNX Runtime.
Stage code must import them from their own modules, since code hashes follow only static imports.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stillhouse.inference.image_io import UnreadableImageError, decode_image
    from stillhouse.inference.metadata import ModelMetadata
    from stillhouse.inference.model import InferenceModel
    from stillhouse.inference.onnx_model import OnnxModel
    from stillhouse.inference.predictor import Prediction, PredictionColumns, Predictor
    from stillhouse.inference.resizing import ResizeTransform

__all__ = [
    "InferenceModel",
    "ModelMetadata",
    "OnnxModel",
    "Prediction",
    "PredictionColumns",
    "Predictor",
    "ResizeTransform",
    "UnreadableImageError",
    "decode_image",
]

_DEFINING_MODULES = {
    "InferenceModel": "model",
    "ModelMetadata": "metadata",
    "OnnxModel": "onnx_model",
    "Prediction": "predictor",
    "PredictionColumns": "predictor",
    "Predictor": "predictor",
    "ResizeTransform": "resizing",
    "UnreadableImageError": "image_io",
    "decode_image": "image_io",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)

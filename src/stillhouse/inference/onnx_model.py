"""Run an exported ONNX file in ONNX Runtime."""

import math
import re
from pathlib import Path

import numpy as np

from stillhouse.errors import UserError
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.model import InferenceModel
from stillhouse.inference.onnx_runtime import create_session
from stillhouse.inference.resizing import resize_images, scale_to_unit_range

MAX_BATCH_SIZE = 256
MAX_BATCH_VALUES = 2**20
# A file with the unfamiliarity guard computes these. With one label for an image, neither is a graph output.
UNFAMILIARITY_TENSOR = "unfamiliarity"  # (batch, 1)
UNGUARDED_LOGITS_TENSOR = "unguarded_logits"  # absent from a multi-label file, whose logits are never flattened
PATCH_LOGITS_TENSOR = "patch_logits"  # of a network that classifies patches: (batch, class_count, rows, columns)


class OnnxModel(InferenceModel):
    def __init__(self, path: Path, thread_count: int | None = None) -> None:
        """`thread_count` defaults to the number of cores that this process may use."""
        try:
            content = Path(path).read_bytes()
            for name in (UNFAMILIARITY_TENSOR, UNGUARDED_LOGITS_TENSOR, PATCH_LOGITS_TENSOR):
                content = expose_tensor(content, name)
            self.session = create_session(content, thread_count)
            metadata = ModelMetadata.from_onnx_properties(self.session.get_modelmeta().custom_metadata_map, path)
        except UserError:
            raise
        except Exception:  # ONNX Runtime's errors share no base class
            raise UserError(f"{path} is missing, damaged, or not a student.onnx from the export stage.") from None
        batch_size = MAX_BATCH_VALUES // math.prod(metadata.input_shape)
        super().__init__(metadata, max(1, min(MAX_BATCH_SIZE, batch_size)))
        output_names = [output.name for output in self.session.get_outputs()]
        self.has_patch_logits = PATCH_LOGITS_TENSOR in output_names
        self._unguarded_name = UNGUARDED_LOGITS_TENSOR if UNGUARDED_LOGITS_TENSOR in output_names else "logits"

    def prepare_inputs(self, images: np.ndarray) -> np.ndarray:
        if list(images.shape[1:]) != self.metadata.input_shape:
            images = resize_images(images, self.metadata.input_shape)
        return scale_to_unit_range(images)

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        return self.session.run(["logits"], {"images": inputs})[0]

    def run_batch_with_unfamiliarity(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if not self.metadata.reference_unfamiliarity:
            return super().run_batch_with_unfamiliarity(inputs)
        logits, scores = self.session.run(["logits", UNFAMILIARITY_TENSOR], {"images": inputs})
        return logits, scores[:, 0]

    def run_unguarded_batch(self, inputs: np.ndarray) -> np.ndarray:
        return self.session.run([self._unguarded_name], {"images": inputs})[0]

    def run_patch_batch(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, patch_logits = self.session.run([self._unguarded_name, PATCH_LOGITS_TENSOR], {"images": inputs})
        return logits, patch_logits


def expose_unfamiliarity(content: bytes) -> bytes:
    return expose_tensor(content, UNFAMILIARITY_TENSOR)


def expose_tensor(content: bytes, name: str) -> bytes:
    """The serialized model `content` with the tensor `name` as a further output, if one of its nodes computes that.

    Protobuf merges concatenated messages, so appending a model that holds only the output needs no `onnx` package.
    """
    if encode_field(2, name.encode()) not in content:  # as NodeProto.output
        return content
    name_field = encode_field(1, name.encode())
    output_field = encode_field(12, name_field)  # graph.output.name
    is_output = re.search(output_field[:1] + b"." + re.escape(name_field), content, re.DOTALL)  # of any length
    return content if is_output else content + encode_field(7, output_field)


def encode_field(number: int, value: bytes) -> bytes:
    """A length-delimited protobuf field, for a `number` below 16 and a `value` of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value

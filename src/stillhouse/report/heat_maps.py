"""Heat maps for hundreds of images: occlude a network's last feature map, so that only its head runs repeatedly."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx.utils import Extractor
from PIL import Image

from stillhouse.export.onnx_exporter import FLOAT_ARTIFACT
from stillhouse.export.onnx_graph import iter_input_names
from stillhouse.inference.model import InferenceModel
from stillhouse.inference.onnx_model import UNGUARDED_LOGITS_TENSOR, OnnxModel
from stillhouse.inference.onnx_runtime import create_session
from stillhouse.models.safetensors_header import read_header
from stillhouse.monitoring.heat_maps import GRID_SIDE, compute_heat_map, draw_heat_map

MIN_FEATURE_MAP_SIDE = 3
MAX_CPU_MILLISECONDS = 5000  # for the network's predictions in all of a report's heat maps


class HeatMapRenderer:
    """Draws the heat maps of the exported student. It occludes pixels if the network pools no feature map.

    Attributes:
        max_count: The number of maps that fit in MAX_CPU_MILLISECONDS.
    """

    def __init__(self, dataset_directory: Path, student_name: str, latency_ms: float) -> None:
        """`latency_ms` is the student's, for one image. Its float file is explained, even if the int8 copy ships."""
        path = dataset_directory / "export" / FLOAT_ARTIFACT.file_name
        self.model: InferenceModel = OnnxModel(path, thread_count=1)
        self.covered_fraction = 1.0  # of each side of an image
        prediction_count = 1 + GRID_SIDE**2
        if self.model.has_patch_logits:
            prediction_count = 1
        elif parts := split_network(onnx.load(path)):
            self.model = HeadModel(self.model, *parts)
            header, _ = read_header(dataset_directory / student_name / "model.safetensors")
            self.covered_fraction = header["model"]["centre"]
            prediction_count = 1
        self.max_count = int(MAX_CPU_MILLISECONDS / (prediction_count * latency_ms))

    def render_image(self, pixels: np.ndarray, class_index: int, size: tuple[int, int]) -> Image.Image:
        """The evidence for `class_index` over one prepared image. `size` is the result's width and height."""
        heat_map = Image.fromarray(compute_heat_map(self.model, pixels, class_index))
        width, height = size
        left, top = (round(side * (1 - self.covered_fraction) / 2) for side in size)
        covered = heat_map.resize((width - 2 * left, height - 2 * top), Image.Resampling.BICUBIC)
        return draw_heat_map(pixels, np.pad(np.asarray(covered), ((top, top), (left, left))))


class HeadModel(InferenceModel):
    """The `head` of `model`. Its inputs are the feature maps that `backbone` computes."""

    def __init__(self, model: InferenceModel, backbone: onnx.ModelProto, head: onnx.ModelProto) -> None:
        super().__init__(model.metadata, batch_size=GRID_SIDE)
        self.prepare_pixels = model.prepare_inputs
        self.backbone = create_session(backbone.SerializeToString(), thread_count=1)
        self.head = create_session(head.SerializeToString(), thread_count=1)
        self.feature_name = head.graph.input[0].name

    def prepare_inputs(self, images: np.ndarray) -> np.ndarray:
        return self.backbone.run(None, {"images": self.prepare_pixels(images)})[0]

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        return self.head.run(None, {self.feature_name: inputs})[0]


def split_network(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto] | None:
    """The graphs before and from the last global pooling, without the unfamiliarity guard.

    None if there is no such pooling, or if the logits also depend on the image by another route.
    """
    extractor = Extractor(onnx.shape_inference.infer_shapes(model))
    logits_name = UNGUARDED_LOGITS_TENSOR if UNGUARDED_LOGITS_TENSOR in extractor.value_infos else "logits"
    feature_name = find_pooled_feature_map(extractor.extract_model(["images"], [logits_name]).graph)
    if not feature_name:
        return None
    head = extractor.extract_model([feature_name], [logits_name])
    if "images" in iter_input_names(head.graph.node):
        return None
    return extractor.extract_model(["images"], [feature_name]), head


def find_pooled_feature_map(graph: onnx.GraphProto) -> str | None:
    """The last tensor of shape (batch, channels, height, width) that a node reduces to one value for each channel."""
    shapes = {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:]]
        for value in graph.value_info
    }
    for node in reversed(graph.node):
        if node.op_type.startswith("Reduce") or node.op_type.endswith("Pool"):
            input_shape, output_shape = shapes.get(node.input[0], []), shapes.get(node.output[0], [])
            is_feature_map = len(input_shape) == 3 and min(input_shape[1:]) >= MIN_FEATURE_MAP_SIDE
            if is_feature_map and math.prod(output_shape) == input_shape[0]:
                return node.input[0]
    return None

"""Convert a classifier to an ONNX file that holds its preprocessing, calibration and metadata."""

import copy
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import Message

from stillhouse.config import DatasetConfig, ImagesConfig
from stillhouse.errors import UserError, get_first_line
from stillhouse.evaluation.calibration import Calibration
from stillhouse.export.graph_recording import UnsupportedCallError, record_graph
from stillhouse.export.onnx_graph import PREPROCESSING_PREFIX, rename_tensor
from stillhouse.files import write_atomic
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.onnx_model import PATCH_LOGITS_TENSOR, OnnxModel
from stillhouse.models.classifier import Classifier, remove_downscaling

OPSET_VERSION, IR_VERSION = 18, 8  # supported by ONNX Runtime 1.14 and later
LOGIT_TOLERANCE = 0.01  # relative to the largest logit, or absolute if that is below 1


@torch.no_grad()
def write_verified_onnx(
    model: Classifier, path: Path, images: np.ndarray, settings: DatasetConfig, calibration: Calibration
) -> None:
    """Write the calibrated `model` to `path`, and check its logits against PyTorch's on prepared `images`."""
    decode_shape = model.shape
    if not settings.export.resize_inside:
        model = remove_downscaling(model)
    metadata = ModelMetadata.create(model.classes, model.shape, model.task)
    if isinstance(settings.prepare, ImagesConfig):  # so that `predict` decodes files as training did
        metadata = metadata.add_decoding(decode_shape, settings.prepare.bit_depth, settings.prepare.framing)
    metadata = metadata.add_calibration(calibration.temperature, calibration.unsure_below)
    if calibration.thresholds:
        metadata = metadata.add_thresholds(calibration.thresholds)
    write_onnx(model, path, metadata, calibration.offsets)

    exported = OnnxModel(path)
    expected = calibration.transform_logits(model(torch.from_numpy(exported.prepare_inputs(images))).numpy())
    max_error = np.abs(exported.compute_logits(images) - expected).max()
    if not max_error <= LOGIT_TOLERANCE * max(1, np.abs(expected).max()):  # NaN fails too
        raise UserError(
            f"{model.settings.architecture} does not export correctly: its ONNX logits differ from PyTorch's by "
            f"{max_error:.3g}. Choose another `architecture`."
        )


def write_onnx(
    model: Classifier, path: Path, metadata: ModelMetadata | None = None, offsets: list[float] | None = None
) -> None:
    """Write `model` to `path`. Its graph divides the logits by the temperature in `metadata`, and adds `offsets`."""
    metadata = metadata or ModelMetadata.create(model.classes, model.shape, model.task)
    onnx_model = convert_to_onnx(model)
    if model.settings.centre == 1:  # or the patches would not cover the input
        name_patch_logits(onnx_model.graph, len(model.classes))
    if metadata.temperature is not None:
        append_calibration(onnx_model.graph, metadata.temperature, offsets)
    onnx.helper.set_model_props(onnx_model, metadata.to_onnx_properties())
    write_atomic(path, onnx_model.SerializeToString())


def convert_to_onnx(model: Classifier) -> onnx.ModelProto:
    """A graph from `images`, shape (batch, channels, height, width), to `logits`, shape (batch, class_count)."""
    try:
        graph = record_graph(model)
    except UnsupportedCallError:
        return convert_with_torch_export(model)
    return onnx.helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)]
    )


def convert_with_torch_export(model: Classifier) -> onnx.ModelProto:
    program = capture_graph(model)
    with report_export_failure(model):
        converted = torch.onnx.export(
            program, input_names=["images"], output_names=["logits"], opset_version=OPSET_VERSION, verbose=False
        )
    assert converted
    for node in converted.model.graph:
        if "'preprocess'" in node.metadata_props.get("pkg.torch.onnx.name_scopes", ""):
            node.name = f"{PREPROCESSING_PREFIX}{node.name}"
    exported = converted.model_proto
    name_batch_dimension(exported.graph)
    remove_debug_metadata(exported)
    replace_means_with_pooling(exported.graph)
    exported.ir_version = IR_VERSION
    return exported


def capture_graph(model: Classifier) -> torch.export.ExportedProgram:
    """Trace `model` with a dynamic batch size. This is the step that fails for a network that cannot be exported."""
    model = copy.deepcopy(model)
    model.channels_last = False  # ONNX has no strides, and would emulate them with a gather
    model.net.to(memory_format=torch.contiguous_format)
    with report_export_failure(model):
        return torch.export.export(
            model, (model.create_blank_images(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )


@contextmanager
def report_export_failure(model: Classifier) -> Iterator[None]:
    """Suppress torch's warnings and graph dumps, and convert its exceptions to a one-line UserError."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # a user's network can fail in any way
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise UserError(f"{model.settings.architecture} cannot be exported: {get_first_line(cause)}") from None
    finally:
        logging.disable(previous_level)


def name_patch_logits(graph: onnx.GraphProto, class_count: int) -> None:
    """If the last layer gives each class a map of logits, name that for heat maps."""
    layer_outputs = [node.output[0] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    for value in graph.value_info:
        shape = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:]]
        if value.name in layer_outputs[-1:] and len(shape) == 3 and shape[0] == class_count and min(shape[1:]) > 1:
            rename_tensor(graph, value.name, PATCH_LOGITS_TENSOR)


def name_batch_dimension(graph: onnx.GraphProto) -> None:
    """Replace the exporter's symbol, such as `s77`, with `batch`. torch 2.10 has no `ONNXProgram.rename_axes`."""
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = re.sub(rf"\b{symbol}\b", "batch", dimension.dim_param)


def remove_debug_metadata(message: Message) -> None:
    """The exporter attaches stack traces, with absolute paths, to nodes at every depth."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                remove_debug_metadata(child)


def replace_means_with_pooling(graph: onnx.GraphProto) -> None:
    """ONNX Runtime pools feature maps in the blocked layout of its convolutions, but reorders them for a ReduceMean."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    axis_names = set()
    for node in graph.node:
        if node.op_type != "ReduceMean" or ranks.get(node.input[0]) != 4 or node.input[-1] not in constants:
            continue
        axes = {axis % 4 for axis in onnx.numpy_helper.to_array(constants[node.input[-1]]).flat}
        keeps_dimensions = all(attribute.i for attribute in node.attribute if attribute.name == "keepdims")
        if axes == {2, 3} and keeps_dimensions:
            node.op_type = "GlobalAveragePool"
            axis_names.add(node.input.pop())
            del node.attribute[:]
    for name in axis_names - {name for node in graph.node for name in node.input}:
        graph.initializer.remove(constants[name])  # or ONNX Runtime warns of it on loading


def append_calibration(graph: onnx.GraphProto, temperature: float, offsets: list[float] | None) -> None:
    rename_tensor(graph, "logits", "raw_logits")
    scaled_name = "scaled_logits" if offsets else "logits"
    graph.initializer.append(
        onnx.helper.make_tensor("calibration.temperature", onnx.TensorProto.FLOAT, [], [temperature])
    )
    graph.node.append(
        onnx.helper.make_node("Div", ["raw_logits", "calibration.temperature"], [scaled_name], "calibration")
    )
    if offsets:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(offsets, np.float32), "calibration.offsets"))
        graph.node.append(onnx.helper.make_node("Add", [scaled_name, "calibration.offsets"], ["logits"], "offsets"))

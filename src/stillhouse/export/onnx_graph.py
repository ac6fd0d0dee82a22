"""Inspect an exported ONNX graph, and compute its intermediate tensors."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stillhouse.inference.onnx_runtime import create_session
from stillhouse.inference.resizing import resize_images, scale_to_unit_range

PREPROCESSING_PREFIX = "/preprocess/"  # of the names of the nodes that resize, crop and normalise
BATCH_VALUES = 2**19  # of the input. A batch's activations should fit in the CPU cache
THREAD_COUNT = min(8, os.process_cpu_count() or 1)


def list_network_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes after the preprocessing."""
    return [node for node in graph.node if not node.name.startswith(PREPROCESSING_PREFIX)]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def iter_input_names(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """The names that `nodes` read, including those inside branches and loops."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from iter_input_names(attribute.g.node)


def rename_tensor(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    """The declared inputs and outputs of `graph` keep their names."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_name if name == old_name else name for name in names]
    for value in graph.value_info:
        if value.name == old_name:
            value.name = new_name


def replace_graph(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], constants: dict[str, np.ndarray]
) -> onnx.ModelProto:
    """A model with the inputs, outputs and metadata of `model`, `nodes`, and those of `constants` that they read."""
    input_names = set(iter_input_names(nodes))
    output_names = {name for node in nodes for name in node.output}
    graph = helper.make_graph(
        nodes,
        model.graph.name,
        model.graph.input,
        model.graph.output,
        [numpy_helper.from_array(array, name) for name, array in constants.items() if name in input_names],
        value_info=[value for value in model.graph.value_info if value.name in output_names],
    )
    result = helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
    result.metadata_props.extend(model.metadata_props)
    return result


def map_tensors[Result](
    function: Callable[[dict[str, np.ndarray]], Result],
    model: onnx.ModelProto,
    names: Sequence[str],
    images: np.ndarray,
) -> list[Result]:
    """Apply `function` to the tensors `names` of each batch of `images`, which have the input shape of `model`.

    Batches run in parallel, each on one thread, so the results do not depend on the number of cores.
    """
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_session(model.SerializeToString(), thread_count=1)
    batch_size = max(1, BATCH_VALUES // images[0].size)

    def process_batch(start: int) -> Result:
        tensors = session.run(names, {"images": scale_to_unit_range(images[start : start + batch_size])})
        return function(dict(zip(names, tensors, strict=True)))

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(process_batch, range(0, len(images), batch_size)))


def compute_graph_logits(model: onnx.ModelProto, images: np.ndarray) -> np.ndarray:
    return np.concatenate(map_tensors(lambda tensors: tensors["logits"], model, ["logits"], images))


def resize_in_parallel(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Bring prepared `images` to a graph's input `shape`, (channels, height, width), as `OnnxModel` does."""
    if images.shape[1:] == tuple(shape):
        return images
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        parts = executor.map(lambda part: resize_images(part, shape), np.array_split(images, THREAD_COUNT))
        return np.concatenate(list(parts))

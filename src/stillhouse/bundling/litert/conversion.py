"""Convert a float ONNX graph to a LiteRT graph for one image, with its channels last."""

from typing import Any

import onnx
from onnx import helper, numpy_helper

from stillhouse.bundling.litert.graph import Graph
from stillhouse.bundling.litert.graph_builder import GraphBuilder
from stillhouse.bundling.litert.onnx_rewriting import get_shapes, map_consumers
from stillhouse.bundling.litert.operators import CONVERTERS, FUSING_OPERATORS, Node, get_fusable_activation
from stillhouse.errors import UserError


def convert_to_litert(model: onnx.ModelProto) -> Graph:
    """`model` is a result of `rewrite_for_floats` or `rewrite_for_integers`."""
    graph = model.graph
    if unsupported := sorted({node.op_type for node in graph.node} - set(CONVERTERS)):
        raise UserError(
            f"the model uses ONNX operators that cannot be converted to LiteRT: {', '.join(unsupported)}. "
            "Export a student with another `architecture`, or run this file with ONNX Runtime."
        )
    shapes, consumers = get_shapes(graph), map_consumers(graph)
    builder = GraphBuilder(shapes["images"])
    values: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values["images"] = builder.input
    graph_output_names = [output.name for output in graph.output]

    def read_node(proto: onnx.NodeProto) -> Node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        inputs = [values.get(name) for name in proto.input]
        return Node(proto.op_type, inputs, attributes, [shapes[name] for name in proto.output if name])

    for proto in graph.node:
        name = proto.output[0]
        if name in values:  # an activation that was fused
            continue
        node, output_names = read_node(proto), proto.output
        if node.op_type in FUSING_OPERATORS and len(consumers[name]) == 1 and name not in graph_output_names:
            node.activation = get_fusable_activation(read_node(consumers[name][0]))
            if node.activation:
                output_names = consumers[name][0].output
        builder.source_name = proto.name
        outputs = CONVERTERS[node.op_type](builder, node)
        values.update(zip(output_names, outputs if isinstance(outputs, list) else [outputs], strict=False))
    builder.graph.outputs = {name: builder.reshape(values[name], shapes[name]).tensor for name in graph_output_names}
    return builder.graph

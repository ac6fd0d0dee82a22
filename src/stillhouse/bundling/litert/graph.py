"""A LiteRT model as plain objects, and its serialization to a .tflite flatbuffer."""

from dataclasses import dataclass, field, replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SCHEMA_VERSION = 3
FILE_IDENTIFIER = b"TFL3"
BUFFER_ALIGNMENT = 16
SIGNATURE_KEY = "serving_default"
WEIGHTED_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")  # of an input, a weight and a bias


@dataclass(frozen=True)
class Quantization:
    """A stored level means `(level - zero_point) * scale`. `scale` is a number, or one for each index of `axis`."""

    scale: Any
    zero_point: int = 0
    axis: int = 0


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "float32"
    quantization: Quantization | None = None
    data: Any = None  # an array if the tensor is constant

    @property
    def is_constant(self) -> bool:
        return self.data is not None


@dataclass(eq=False)
class Operator:
    name: str  # of a builtin operator, such as CONV_2D
    inputs: list[Tensor]
    output: Tensor
    options: Any = None  # from `create_options`
    source_name: str = ""  # of the ONNX node that it computes


@dataclass
class Graph:
    input: Tensor
    operators: list[Operator] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def list_tensors(self) -> list[Tensor]:
        """In the order of their indices in the file."""
        tensors = (tensor for operator in self.operators for tensor in (*operator.inputs, operator.output))
        return list(dict.fromkeys([self.input, *tensors]))

    def insert_operators(self, source: Tensor, chain: list[Operator]) -> Graph:
        """A copy in which `chain` follows the former producer of its last output, which now writes to `source`."""
        operators = []
        for operator in self.operators:
            is_producer = operator.output is chain[-1].output
            operators += [replace(operator, output=source), *chain] if is_producer else [operator]
        return replace(self, operators=operators)


class AlignedBuffer(schema.BufferT):
    """The schema asks for this alignment, and its generated Python code ignores it. Kernels read constants in place."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        assert self.data is not None
        builder.Prep(BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def create_constant(array: np.ndarray, quantization: Quantization | None = None) -> Tensor:
    return Tensor(array.shape, array.dtype.name, quantization, array)


def create_options(name: str, **fields: Any) -> Any:
    """An options table of LiteRT's schema, such as `Conv2DOptions` for name='Conv2D'."""
    return getattr(schema, f"{name}OptionsT")(**fields)


def serialize_graph(graph: Graph) -> bytes:
    indices = {tensor: index for index, tensor in enumerate(graph.list_tensors())}
    names = {operator.output: f"{operator.source_name}:{indices[operator.output]}" for operator in graph.operators}
    names |= {graph.input: "images"} | {tensor: name for name, tensor in graph.outputs.items()}
    buffers = [schema.BufferT()]  # buffer 0 is the empty one, for tensors that are computed
    tensors = []
    for tensor, index in indices.items():
        stored = schema.TensorT(list(tensor.shape), getattr(schema.TensorType, tensor.dtype.upper()))
        stored.name = names.get(tensor, f"constant:{index}")
        if tensor.is_constant:
            stored.buffer = len(buffers)
            buffers.append(AlignedBuffer(np.frombuffer(tensor.data.tobytes(), np.uint8)))
        if quantization := tensor.quantization:
            scales = np.ravel(quantization.scale).astype(np.float32)
            zero_points = np.full(len(scales), quantization.zero_point, np.int64)
            stored.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zero_points, quantizedDimension=quantization.axis
            )
        tensors.append(stored)

    operator_names = list(dict.fromkeys(operator.name for operator in graph.operators))
    operators = []
    for operator in graph.operators:
        inputs = [indices[tensor] for tensor in operator.inputs]
        operators.append(schema.OperatorT(operator_names.index(operator.name), inputs, [indices[operator.output]]))
        if options := operator.options:
            operators[-1].builtinOptions = options
            operators[-1].builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))

    outputs = [schema.TensorMapT(name, indices[tensor]) for name, tensor in graph.outputs.items()]
    subgraph = schema.SubGraphT(tensors, [0], [output.tensorIndex for output in outputs], operators, "main")
    signature = schema.SignatureDefT([schema.TensorMapT("images", 0)], outputs, SIGNATURE_KEY)
    codes = list(map(create_operator_code, operator_names))
    model = schema.ModelT(SCHEMA_VERSION, codes, [subgraph], "Stillhouse", buffers, signatureDefs=[signature])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())


def create_operator_code(name: str) -> schema.OperatorCodeT:
    code = getattr(schema.BuiltinOperator, name)
    one_byte_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(deprecatedBuiltinCode=one_byte_code, builtinCode=code)

"""Convert a plain convolutional network or MLP to an ONNX graph, by recording the torch calls of one forward pass.

`torch.onnx.export` handles every network, but takes five seconds for a MobileNet where this takes a twentieth of one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stillhouse.export.onnx_graph import PREPROCESSING_PREFIX
from stillhouse.models.classifier import Classifier

Size = int | Sequence[int]


class UnsupportedCallError(Exception):
    """The network calls a function, or passes an argument, that `GraphRecorder` does not convert."""


def record_graph(model: Classifier) -> onnx.GraphProto:
    """The graph from `images` to `logits` of `model`, which is in eval mode. Raises `UnsupportedCallError`."""
    images = model.create_blank_images()
    recorder = GraphRecorder(images)

    def prefix_node_names(*_: object) -> None:
        for node in recorder.graph.node:
            node.name = PREPROCESSING_PREFIX + node.name

    # Without gradients, the builtin CNN pools by slicing.
    with model.preprocess.register_forward_hook(prefix_node_names), torch.enable_grad(), recorder:
        logits = model(images)
    graph = recorder.graph
    require(graph.node and graph.node[-1].output[0] == recorder.names.get(logits))
    graph.node[-1].output[0] = "logits"
    graph.value_info.pop()
    graph.input.append(describe_value("images", images))
    graph.output.append(describe_value("logits", logits))
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in recorder.constants.items())
    return graph


class GraphRecorder(TorchFunctionMode):
    """Appends a node to `graph` for each call on a tensor that depends on `images`.

    Each `convert_*` method takes the arguments of its torch functions, and returns the name of the result. Reading a
    tensor's values is not among them, so no data-dependent branch can be recorded as a constant.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.graph = onnx.GraphProto(name="classifier")
        self.names = {images: "images"}  # empty for a tensor that batch norm folding has removed
        self.constants: dict[str, np.ndarray] = {}
        converters: dict[tuple[Callable, ...], Callable[..., str]] = {
            (F.conv2d,): self.convert_convolution,
            (F.linear,): self.convert_linear,
            (F.batch_norm,): self.convert_batch_norm,
            (F.max_pool2d, torch.max_pool2d): self.convert_max_pooling,
            (F.avg_pool2d,): self.convert_average_pooling,
            (F.adaptive_avg_pool2d,): self.convert_adaptive_pooling,
            (F.adaptive_max_pool2d,): self.convert_adaptive_max_pooling,
            (Tensor.mean,): self.convert_mean,
            (Tensor.amax, torch.amax): self.convert_maximum,
            (Tensor.logsumexp, torch.logsumexp): partial(self.convert_reduction, "ReduceLogSumExp"),
            (Tensor.flatten, torch.flatten): self.convert_flatten,
            (Tensor.__getitem__,): self.convert_slice,
            (Tensor.to, Tensor.float): self.convert_cast,
            (F.dropout,): self.convert_dropout,
            (F.relu, torch.relu, Tensor.relu): lambda x, inplace=False: self.add_node("Relu", [x]),
            (F.hardtanh,): lambda x, min_val, max_val, inplace: self.add_node("Clip", [x, min_val, max_val]),
            (F.hardswish,): lambda x, inplace=False: self.add_node("HardSwish", [x]),
            (F.hardsigmoid,): lambda x, inplace=False: self.add_node("HardSigmoid", [x], alpha=1 / 6, beta=0.5),
            (Tensor.sqrt,): lambda x: self.add_node("Sqrt", [x]),
            (Tensor.add, Tensor.add_): lambda x, y: self.add_node("Add", [x, y]),
            (Tensor.sub,): lambda x, y: self.add_node("Sub", [x, y]),
            (Tensor.mul,): lambda x, y: self.add_node("Mul", [x, y]),
            (Tensor.matmul,): lambda x, y: self.add_node("MatMul", [x, y]),
            (Tensor.permute,): self.convert_permute,
        }
        self.converters = {function: convert for functions, convert in converters.items() for function in functions}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        reads_attribute = func.__name__ in ("__get__", "dim", "size") and not isinstance(result, Tensor)
        if reads_attribute or not self.depends_on_images([*args, *kwargs.values()]):
            return result
        require(func in self.converters)
        try:
            name = self.converters[func](*args, **kwargs)
        except TypeError as error:  # another overload of `func`
            raise UnsupportedCallError from error
        require(len(result) == len(next(iter(self.names))))
        self.register_tensor(result, name)
        return result

    def register_tensor(self, tensor: Tensor, name: str) -> None:
        if name not in self.names.values():
            self.graph.value_info.append(describe_value(name, tensor))
        self.names[tensor] = name

    def depends_on_images(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self.depends_on_images, value))
        return isinstance(value, Tensor) and value in self.names

    def add_node(self, op_type: str, inputs: Sequence[Any], **attributes: Any) -> str:
        """`inputs` holds tensors and constants. An array keeps its dtype, and any other constant becomes float32."""
        name = f"{op_type.lower()}_{len(self.graph.node)}"
        input_names = []
        for index, value in enumerate(inputs):
            if self.depends_on_images(value):
                require(self.names[value])
                input_names.append(self.names[value])
                continue
            input_names.append(f"{name}.{index}")
            array = value if isinstance(value, np.ndarray) else torch.as_tensor(value).float().numpy(force=True)
            self.constants[input_names[-1]] = array
        self.graph.node.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return name

    def add_weighted_node(self, op_type: str, x: Tensor, weight: Tensor, bias: Tensor | None, **attributes: Any) -> str:
        require(not self.depends_on_images([weight, bias]))
        return self.add_node(op_type, [x, weight, torch.zeros(len(weight)) if bias is None else bias], **attributes)

    def convert_convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> str:
        window = describe_window(weight.shape[2:], stride, padding)
        return self.add_weighted_node("Conv", x, weight, bias, dilations=to_pair(dilation), group=groups, **window)

    def convert_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
        require(x.ndim == 2)
        return self.add_weighted_node("Gemm", x, weight, bias, transB=1)

    def convert_batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        training: bool,
        momentum: float,
        eps: float,
    ) -> str:
        """Fold it into the layer that produced `x`, or else convert it to a 1×1 depthwise convolution."""
        require(not training)
        scale = weight / (running_var + eps).sqrt()
        offset = bias - running_mean * scale
        node = self.graph.node[-1] if self.graph.node else onnx.NodeProto()
        if node.op_type not in ("Conv", "Gemm") or node.name != self.names[x]:
            require(x.ndim == 4)
            return self.convert_convolution(x, scale.view(-1, 1, 1, 1), offset, groups=len(scale))
        _, weight_name, bias_name = node.input
        self.constants[weight_name] = (self.constants[weight_name].T * scale.numpy(force=True)).T
        self.constants[bias_name] = self.constants[bias_name] * scale.numpy(force=True) + offset.numpy(force=True)
        self.names |= {tensor: "" for tensor, name in self.names.items() if name == node.name}
        self.graph.value_info.pop()
        return node.name

    def convert_max_pooling(
        self,
        x: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> str:
        require(to_pair(dilation) == [1, 1] and not ceil_mode and not return_indices)
        return self.add_node("MaxPool", [x], **describe_window(kernel_size, stride or kernel_size, padding))

    def convert_average_pooling(self, x: Tensor, kernel_size: Size, stride: Size, padding: Size, *options: Any) -> str:
        require(to_pair(kernel_size) == list(x.shape[2:]) and to_pair(padding) == [0, 0] and not options[-1])
        return self.add_node("GlobalAveragePool", [x])

    def convert_adaptive_pooling(self, x: Tensor, output_size: Size) -> str:
        require(to_pair(output_size) == [1, 1])
        return self.add_node("GlobalAveragePool", [x])

    def convert_adaptive_max_pooling(self, x: Tensor, output_size: Size, return_indices: bool = False) -> str:
        """As a MaxPool over the whole map, since GlobalMaxPool has no integer kernel."""
        require(to_pair(output_size) == [1, 1])
        return self.convert_max_pooling(x, x.shape[2:], return_indices=return_indices)

    def convert_mean(self, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> str:
        require(are_spatial_axes(x, dim) and keepdim)
        return self.add_node("GlobalAveragePool", [x])

    def convert_maximum(self, x: Tensor, dim: Size, keepdim: bool = False) -> str:
        if not are_spatial_axes(x, dim):
            return self.convert_reduction("ReduceMax", x, dim, keepdim)
        name = self.convert_adaptive_max_pooling(x, 1)
        if keepdim:
            return name
        pooled = x.amax((2, 3), keepdim=True)
        self.register_tensor(pooled, name)
        return self.convert_flatten(pooled, 1)

    def convert_reduction(self, op_type: str, x: Tensor, dim: Size, keepdim: bool = False) -> str:
        axes = np.ravel(dim) % x.ndim
        require(axes.size and axes.all())
        return self.add_node(op_type, [x, axes], keepdims=int(keepdim))

    def convert_flatten(self, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> str:
        require(start_dim > 0 and end_dim == -1)
        return self.add_node("Reshape", [x, np.array([-1, *x.flatten(start_dim).shape[1:]])])

    def convert_permute(self, x: Tensor, *dims: int) -> str:
        require(dims[0] == 0 and min(dims) >= 0)
        return self.add_node("Transpose", [x], perm=dims)

    def convert_slice(self, x: Tensor, index: Sequence[slice]) -> str:
        require(all(isinstance(item, slice) and item.step is None for item in index) and index[0] == slice(None))
        starts, ends, _ = np.array([item.indices(size) for item, size in zip(index, x.shape, strict=False)][1:]).T
        return self.add_node("Slice", [x, starts, ends, np.arange(1, len(index))])

    def convert_cast(self, x: Tensor, dtype: torch.dtype = torch.float32, memory_format: Any = None) -> str:
        require(dtype == torch.float32 and self.names[x])
        return self.names[x]

    def convert_dropout(self, x: Tensor, p: float, training: bool, inplace: bool) -> str:
        require(not training and self.names[x])
        return self.names[x]


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedCallError


def are_spatial_axes(x: Tensor, axes: Size) -> bool:
    return x.ndim == 4 and {axis % 4 for axis in np.ravel(axes)} == {2, 3}


def to_pair(size: Size | str) -> list[int]:
    if isinstance(size, str):  # such as padding="same"
        raise UnsupportedCallError
    return np.broadcast_to(size, 2).tolist()


def describe_window(kernel_size: Size, stride: Size, padding: Size | str) -> dict[str, Any]:
    return {"kernel_shape": to_pair(kernel_size), "strides": to_pair(stride), "pads": 2 * to_pair(padding)}


def describe_value(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *tensor.shape[1:]])

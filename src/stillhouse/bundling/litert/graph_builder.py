"""Build a float LiteRT graph one operator at a time, and track how its tensors are transposed from ONNX's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillhouse.bundling.litert.graph import Graph, Operator, Tensor, create_constant

type Layout = tuple[int, ...]  # the ONNX axis of each LiteRT axis

CHANNELS_LAST: Layout = (0, 2, 3, 1)


@dataclass(frozen=True)
class View:
    """An ONNX tensor of `shape`, which `tensor` holds transposed by `layout`."""

    tensor: Tensor
    shape: tuple[int, ...]
    layout: Layout


def get_plain_layout(shape: Sequence[int]) -> Layout:
    return tuple(range(len(shape)))


def create_view(shape: Sequence[int], layout: Layout) -> View:
    return View(Tensor(tuple(shape[axis] for axis in layout)), tuple(shape), layout)


class GraphBuilder:
    def __init__(self, input_shape: Sequence[int]) -> None:
        self.input = create_view(input_shape, CHANNELS_LAST)
        self.graph = Graph(self.input.tensor)
        self.source_name = ""  # of the ONNX node that is being converted
        self._transposed: dict[tuple[View, Layout], View] = {}

    def add_operator(
        self,
        name: str,
        inputs: Sequence[View | np.ndarray | Sequence[Any]],
        shape: Sequence[int],
        layout: Layout,
        options: Any = None,
    ) -> View:
        """Append the builtin operator `name`, and return its output, which has the ONNX `shape` in `layout`.

        `inputs` other than a View are constants, and are not transposed.
        """
        output = create_view(shape, layout)
        operator = Operator(name, list(map(_convert_to_tensor, inputs)), output.tensor, options, self.source_name)
        self.graph.operators.append(operator)
        return output

    def transpose(self, view: View, layout: Layout) -> View:
        """`view` in `layout`."""
        if view.layout == layout:
            return view
        if (view, layout) not in self._transposed:
            if _list_long_axes(view.shape, layout) == _list_long_axes(view.shape, view.layout):
                name, argument = "RESHAPE", [view.shape[axis] for axis in layout]
            else:
                name, argument = "TRANSPOSE", [view.layout.index(axis) for axis in layout]
            self._transposed[view, layout] = self.add_operator(name, [view, argument], view.shape, layout)
        return self._transposed[view, layout]

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """`view` with the ONNX `shape`, in the plain layout."""
        plain_layout = get_plain_layout(view.shape)
        if _list_long_axes(view.shape, view.layout) != _list_long_axes(view.shape, plain_layout):
            view = self.transpose(view, plain_layout)
        if view.tensor.shape == tuple(shape):
            return View(view.tensor, tuple(shape), get_plain_layout(shape))
        return self.add_operator("RESHAPE", [view, shape], shape, get_plain_layout(shape))


def _convert_to_tensor(value: View | np.ndarray | Sequence[Any]) -> Tensor:
    if isinstance(value, View):
        return value.tensor
    array = np.asarray(value)
    return create_constant(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))


def _list_long_axes(shape: Sequence[int], layout: Layout) -> list[int]:
    """The axes in `layout` that are longer than 1. Their order alone determines the order in memory."""
    return [axis for axis in layout if shape[axis] > 1]

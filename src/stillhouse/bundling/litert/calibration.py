"""Measure a float LiteRT graph's activations on calibration images."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from stillhouse.bundling.litert.graph import Graph, Tensor, serialize_graph


@dataclass(frozen=True)
class TensorStatistics:
    """Each array has shape (channel_count,). Channels are the last axis."""

    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray

    def widen(self, other: TensorStatistics) -> TensorStatistics:
        """A copy whose ranges also cover those of `other`."""
        return replace(self, minima=np.minimum(self.minima, other.minima), maxima=np.maximum(self.maxima, other.maxima))


def collect_statistics(graph: Graph, images: Iterable[np.ndarray]) -> dict[Tensor, TensorStatistics]:
    """The statistics of every computed tensor, on float `images` of shape (height, width, channels)."""
    tensors = [operator.output for operator in graph.operators]
    exposed_graph = replace(graph, outputs={str(index): tensor for index, tensor in enumerate(tensors)})
    runner = Interpreter(model_content=serialize_graph(exposed_graph)).get_signature_runner()
    records = defaultdict(list)
    for image in images:
        outputs = runner(images=image[None])
        for tensor, values in zip(
            [graph.input, *tensors], [image, *map(outputs.get, exposed_graph.outputs)], strict=True
        ):
            channels = np.ascontiguousarray(values.reshape(-1, tensor.shape[-1]).T)  # a copy reduces much faster
            records[tensor].append([channels.min(1), channels.max(1), channels.mean(1)])

    statistics = {}
    for tensor, tensor_records in records.items():
        minima, maxima, means = np.stack(tensor_records, axis=1)
        statistics[tensor] = TensorStatistics(minima.min(0), maxima.max(0), means.mean(0))
    return statistics

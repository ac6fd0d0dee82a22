"""Choose the operators of an integer graph that get 16-bit activations.

8 bits are too few for some tensors of a mobile network, such as those of MobileNetV3's first block. LiteRT's 16-bit
kernels are many times slower, so as few operators as possible get them.
"""

import logging
from collections.abc import Iterator

import numpy as np

from stillhouse.bundling.litert.files.predict import Model
from stillhouse.bundling.litert.graph import (
    WEIGHTED_OPERATORS,
    Graph,
    Operator,
    Tensor,
    create_constant,
    create_options,
    serialize_graph,
)
from stillhouse.bundling.litert.quantization import COPYING_OPERATORS, GraphQuantizer
from stillhouse.data.arrays import take_sample
from stillhouse.export.unfamiliarity import GUARD_PREFIX
from stillhouse.inference.model import UNFAMILIAR_ABOVE
from stillhouse.inference.onnx_model import UNFAMILIARITY_TENSOR
from stillhouse.tasks import DEFAULT_TASK, Task

logger = logging.getLogger(__name__)

MAX_KL = 0.005  # from the float model
MIN_FLAG_AGREEMENT = 0.96  # on whether an image is unfamiliar
SENSITIVITY_IMAGE_COUNT = 6
INT16_TENSOR_COUNTS = (4, 8, 16, 32)


def select_integer_graph(quantizer: GraphQuantizer, images: np.ndarray, task: Task = DEFAULT_TASK) -> Graph:
    """The first candidate within MAX_KL of the float graph on `images`, or else the last, which has 16 bits throughout.

    `images` are floats of shape (image_count, height, width, channels), and took no part in calibration.
    """
    float_logits, is_unfamiliar = run_graph(quantizer.graph, images)
    for int16_operators in generate_candidates(quantizer, images, task):
        graph = quantizer.quantize(int16_operators)
        logits, is_flagged = run_graph(graph, images)
        # An image near the unfamiliarity threshold can cross it at any precision, and would dominate the divergence.
        is_same = is_flagged == is_unfamiliar
        if (
            is_same.mean() >= MIN_FLAG_AGREEMENT
            and task.compute_kl_per_label(logits[is_same], float_logits[is_same]) <= MAX_KL
        ):
            return graph
    return quantizer.quantize(quantizer.graph.operators)


def generate_candidates(quantizer: GraphQuantizer, images: np.ndarray, task: Task) -> Iterator[set[Operator]]:
    """Yield growing sets of 16-bit operators."""
    graph = quantizer.graph
    head_operators = list_head_operators(graph)
    yield head_operators

    logger.info("Finding the activations that need 16 bits.")
    sample = take_sample(images, SENSITIVITY_IMAGE_COUNT)
    float_logits = compute_logits(graph, sample)
    errors = {}
    for operator in graph.operators:
        if operator not in head_operators and operator.name not in COPYING_OPERATORS:
            differences = compute_logits(simulate_rounding(quantizer, operator), sample) - float_logits
            if not task.is_multilabel:  # a softmax ignores a shift of all logits
                differences -= differences.mean(1, keepdims=True)
            errors[operator] = np.median(np.square(differences).mean(1))
    ranking = sorted(errors, key=lambda operator: -errors[operator])
    for count in INT16_TENSOR_COUNTS:
        if count < len(ranking):
            yield head_operators | add_consumers(graph, set(ranking[:count]))


def list_head_operators(graph: Graph) -> set[Operator]:
    """The unfamiliarity guard, and the network from its last layer on. They are small, and 8-bit logits would tie."""
    guard = {operator for operator in graph.operators if operator.source_name.startswith(GUARD_PREFIX)}
    network = [operator for operator in graph.operators if operator not in guard]
    layer_indices = [index for index, operator in enumerate(network) if operator.name in WEIGHTED_OPERATORS]
    return guard | set(network[max(layer_indices, default=0) :])


def add_consumers(graph: Graph, producers: set[Operator]) -> set[Operator]:
    """`producers` and the operators that read their outputs, also through a copy. These keep those at 16 bits."""
    operators = set(producers)
    tensors = {operator.output for operator in producers}
    for operator in graph.operators:
        if tensors.intersection(operator.inputs):
            operators.add(operator)
            if operator.name in COPYING_OPERATORS:
                tensors.add(operator.output)
    return operators


def simulate_rounding(quantizer: GraphQuantizer, operator: Operator) -> Graph:
    """The float graph, with only the output of `operator` rounded to 8 bits."""
    output = operator.output
    divisors = quantizer.divisors[output].astype(np.float32)
    exact, equalized, rounded = (Tensor(output.shape) for _ in range(3))
    levels = Tensor(output.shape, "int8", quantizer.calibrate_tensor(output, "int8"))
    chain = [
        Operator("MUL", [exact, create_constant(1 / divisors)], equalized, create_options("Mul")),
        Operator("QUANTIZE", [equalized], levels),
        Operator("DEQUANTIZE", [levels], rounded),
        Operator("MUL", [rounded, create_constant(divisors)], output, create_options("Mul")),
    ]
    return quantizer.graph.insert_operators(exact, chain)


def run_graph(graph: Graph, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logits of `images`, shape (image_count, class_count), and whether each is unfamiliar."""
    outputs = list(map(Model(serialize_graph(graph)).compute_outputs, images))
    scores = np.ravel([output.get(UNFAMILIARITY_TENSOR, 0) for output in outputs])
    return np.stack([output["logits"] for output in outputs]), scores > UNFAMILIAR_ABOVE


def compute_logits(graph: Graph, images: np.ndarray) -> np.ndarray:
    return run_graph(graph, images)[0]

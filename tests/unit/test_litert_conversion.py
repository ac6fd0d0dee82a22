"""Each kind of layer, converted to LiteRT in float, in 8 bits and in 16 bits, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stillhouse.bundling.litert.calibration import collect_statistics
from stillhouse.bundling.litert.conversion import convert_to_litert
from stillhouse.bundling.litert.onnx_rewriting import rewrite_for_floats, rewrite_for_integers
from stillhouse.bundling.litert.precision_selection import MAX_KL, compute_logits, select_integer_graph
from stillhouse.bundling.litert.quantization import GraphQuantizer
from stillhouse.evaluation.metrics import compute_kl_to_teacher
from stillhouse.inference.onnx_runtime import create_session

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 4, 7, 8)).astype(np.float32) / 255
CHANNELS_LAST_IMAGES = np.ascontiguousarray(IMAGES.transpose(0, 2, 3, 1))
# In ONNX's text format, from `x` to `y`. `w_2_3` is a random constant of shape (2, 3), and `i_2_n1` is [2, -1].
LAYERS = {
    "strided_convolution": "c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w_6_4_3_3, w_6) y = Clip(c, f_0, f_6)",
    "same_padding": "y = Conv<pads=[1,0,1,1], strides=[2,2]>(x, w_6_4_3_3)",
    "grouped_dilated": "y = Conv<group=2, dilations=[2,1], pads=[2,1,2,1]>(x, w_6_2_3_3)",
    "depthwise": "c = Conv<group=4>(x, w_8_1_3_3) y = Relu(c)",
    "hard_swish": "c = Conv(x, w_4_4_1_1) h = HardSwish(c) y = Conv<group=4>(h, w_4_1_3_3)",
    "squeeze_excitation": """m = GlobalAveragePool(x) c = Conv(m, w_4_4_1_1) g = HardSigmoid<alpha=0.16666667>(c)
        p = Mul(x, g) y = Conv(p, w_5_4_1_1)""",
    "residual_silu": "c = Conv(x, w_4_4_1_1) s = Sigmoid(c) p = Mul(c, s) a = Add(p, x) y = Conv(a, w_5_4_1_1)",
    "gelu": "d = Div(x, f_1p4142135) e = Erf(d) a = Add(e, f_1) h = Mul(a, f_0p5) y = Mul(x, h)",
    "tanh_gelu": "p = Pow(x, f_3) y = Tanh(p)",
    "padded_max_pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "ceil_max_pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    "average_pool": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    "batch_normalization": "v = Abs(w_4) y = BatchNormalization(x, w_4, w_4, w_4, v)",
    "layer_normalization": "t = Transpose<perm=[0,2,3,1]>(x) n = LayerNormalization(t, w_4, w_4) y = MatMul(n, w_4_5)",
    "instance_normalization": "y = InstanceNormalization(x, w_4, w_4)",
    "attention": "t = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, t) s = Softmax(p) y = MatMul(s, x)",
    "class_token": "r = Reshape(x, i_1_4_n1) c = Concat<axis=1>(w_1_1_56, r) y = Gather<axis=1>(c, i_n1_0)",
    "channel_shuffle": "a, b = Split<axis=1, num_outputs=2>(x) r = Relu(a) y = Concat<axis=1>(b, r)",
    "resize_and_crop": "r = MatMul(w_5_7, x) c = MatMul(r, w_8_6) y = Slice(c, i_1_2, i_4_5, i_2_3)",
    "reversed_channels": "y = Slice(x, i_n1, i_n99, i_1, i_n1)",
    "gray_root": "a = Abs(x) s = ReduceSum(a, i_1) y = Sqrt(s)",
    "padding": "y = Pad(x, i_0_0_1_0_0_0_2_1)",
    "resize": 'y = Resize<mode="linear">(x, , , i_1_4_10_12)',
    "extrema": "a = ReduceMax(x, i_2) b = ReduceMin(x, i_3) n = Neg(b) m = Max(a, n) y = Min(m, f_1)",
    "log_sum_exp": "c = Conv(x, w_6_4_1_1) y = ReduceLogSumExp(c, i_2_3)",
    "normalized": "n = ReduceL2(x, i_2_3) r = Reciprocal(n) c = Clip(x, f_n1, f_1) y = Mul(c, r)",
    "linear": "f = Flatten(x) g = Gemm<transB=1>(f, w_9_224, w_9) y = Relu(g)",
}


def create_model(layers, **constants):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        graph (float[batch, 4, 7, 8] images) => (float[batch, ?] logits) {{
            centered = Sub(images, f_0p5) x = Mul(centered, f_4) {layers} logits = Flatten(y)
        }}""")
    generator = np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input if "_" in name}):
        kind, *numbers = name.replace("n", "-").replace("p", ".").split("_")
        if kind == "w":
            array = constants.get(name, generator.normal(size=list(map(int, numbers)))).astype(np.float32)
        else:
            array = np.array(numbers, np.int64) if kind == "i" else np.array(numbers[0], np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def compute_onnx_logits(model):
    session = create_session(model.SerializeToString(), thread_count=1)
    return np.concatenate([session.run(None, {"images": image[None]})[0] for image in IMAGES])


def create_quantizer(model):
    graph = convert_to_litert(rewrite_for_integers(model))
    return GraphQuantizer(graph, collect_statistics(graph, CHANNELS_LAST_IMAGES))


def compute_relative_error(graph, expected):
    return np.sqrt(np.mean((compute_logits(graph, CHANNELS_LAST_IMAGES) - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_values_of_onnx_runtime(name):
    model = create_model(LAYERS[name])
    expected = compute_onnx_logits(model)
    quantizer = create_quantizer(model)
    assert compute_relative_error(convert_to_litert(rewrite_for_floats(model)), expected) < 1e-5
    assert compute_relative_error(quantizer.quantize(quantizer.graph.operators), expected) < 0.02
    assert compute_relative_error(quantizer.quantize([]), expected) < 0.08


def test_channels_of_very_different_ranges_survive_8_bits():
    factors = np.array([20, 1, 0.2, 0.05]).reshape(4, 1, 1, 1)
    layers = "c = Conv(x, w_4_4_1_1) h = HardSwish(c) y = Conv<group=4>(h, w_4_1_3_3)"
    model = create_model(layers, w_4_4_1_1=factors * np.eye(4)[..., None, None], w_4_1_3_3=np.ones((3, 3)) / factors)
    assert compute_relative_error(create_quantizer(model).quantize([]), compute_onnx_logits(model)) < 0.05


def test_only_a_sensitive_tensor_and_its_neighbors_get_16_bits():
    """Adding 200 leaves the signal about five 8-bit levels."""
    layers = "a = Add(x, f_200) c0 = Conv(a, w_4_4_1_1, w_4)"
    layers += "".join(
        f" r{index} = Relu(c{index}) c{index + 1} = MaxPool<kernel_shape=[1,2]>(r{index})" for index in range(6)
    )
    model = create_model(
        f"{layers} y = Conv(c6, w_2_4_1_1)", w_4_4_1_1=np.eye(4)[..., None, None], w_4=np.full(4, -200)
    )
    quantizer, expected = create_quantizer(model), compute_onnx_logits(model)
    assert compute_kl_to_teacher(compute_logits(quantizer.quantize([]), CHANNELS_LAST_IMAGES), expected) > MAX_KL
    graph = select_integer_graph(quantizer, CHANNELS_LAST_IMAGES)
    assert compute_kl_to_teacher(compute_logits(graph, CHANNELS_LAST_IMAGES), expected) <= MAX_KL
    assert {operator.output.dtype for operator in graph.operators} == {"int8", "int16"}


def test_a_divisor_that_rounds_to_zero_does_not_fail():
    quantizer = create_quantizer(create_model("n = ReduceL2(x, i_2_3) d = Add(n, f_0p000001) y = Div(x, d)"))
    gray_image = np.full_like(CHANNELS_LAST_IMAGES[:1], 0.5)
    quantizer.statistics[quantizer.graph.input].maxima[:] = 255 / 254  # so that 0.5 is a level, and `x` is 0
    assert not compute_logits(quantizer.quantize([]), gray_image).any()

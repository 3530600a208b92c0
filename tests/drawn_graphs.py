"""Random QDQ graphs with what other tools' files have, and inputs for each."""

from contextlib import suppress
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from qdq import Qdq, noise

LOWEST = float(np.finfo(np.float32).min)


class Drawn(NamedTuple):
    model: onnx.ModelProto
    # Stale shapes are those of the first.
    calls: list[list[np.ndarray]]
    # One of these has to run.
    kernels: set[str]
    same_bits: bool = True


def pick(g, *options):
    return options[g.random.integers(len(options))]


def sizes(g, x, *axes):
    """A shape for a Reshape. A string is an axis of `x`, and a number stands for itself."""
    shape = g.op("Shape", x)
    parts = [
        g.op("Gather", shape, np.int64([int(n)])) if isinstance(n, str) else np.int64([n])
        for n in axes
    ]
    return g.op("Concat", *parts, axis=0)


def same_pixels(g, pool, axes):
    """A new (tensor, channels) from those in `pool`, which all have the same pixels."""
    random = g.random
    (x, channels), (other, others) = (pool[-1 - random.integers(min(n, len(pool)))] for n in (2, 9))
    ones = [1] * axes
    same = pick(g, {"pads": [1] * 2 * axes}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
    steps = "conv depthwise concat slice pad norm pool sum gate stored shuffle pixels"
    match pick(g, *steps.split()):
        case "conv":
            count = int(random.integers(1, 80))
            return g.conv(x, count, channels, *ones), count
        case "depthwise":
            return g.conv(x, channels, 1, *[3] * axes, group=channels, **same), channels
        case "concat":
            return g.quantized(g.op("Concat", x, other, axis=1)), channels + others
        case "slice":
            start, step = random.integers(channels), random.integers(1, 3)
            part = g.op("Slice", x, *np.int64([[start], [999], [1], [step]]))
            return g.like(x, part), len(range(start, channels, step))
        case "pad":
            pads = np.int64([0, 2, *[0] * axes, 0, 3, *[0] * axes])
            return g.quantized(g.op("Pad", x, pads, np.float32(pick(g, 0, 0.7)))), channels + 5
        case "norm":
            gain, shift = random.normal(0, 1, (2, channels, *ones)).astype(np.float32)
            return g.quantized(g.op("Relu", g.op("Sub", shift, g.op("Mul", x, gain)))), channels
        case "pool":
            window = {"kernel_shape": [3] * axes, **same}
            if random.integers(2):
                return g.like(x, g.op("MaxPool", x, **window)), channels
            counts = int(random.integers(2))
            return g.quantized(g.op("AveragePool", x, count_include_pad=counts, **window)), channels
        case "sum":
            return g.quantized(g.op("Add", g.conv(other, channels, others, *ones), x)), channels
        case "stored":
            dtype = pick(g, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int16, np.int32)
            codes = random.uniform(-6, 6, (channels, *ones)).astype(dtype)
            gain = g.op("DequantizeLinear", codes, 0.3)
            return g.quantized(g.op(pick(g, "Mul", "Add"), x, gain)), channels
        case "shuffle" if axes == 2 and channels % 2 == 0:
            # With its pixels in the other order, it only looks like a shuffle of channels.
            split = g.op("Reshape", x, sizes(g, x, "0", 2, channels // 2, *pick(g, "23", "32")))
            swapped = g.op("Transpose", split, perm=[0, 2, 1, 3, 4])
            return g.like(x, g.op("Reshape", swapped, sizes(g, x, "0", -1, "2", "3"))), channels
        case "pixels":
            count = g.op("Cast", sizes(g, x, "2"), to=onnx.TensorProto.FLOAT)
            return g.quantized(g.op("Div", x, g.op("Sqrt", count)), 0.02), channels
    means = g.quantized(g.op("GlobalAveragePool", x), 0.02)
    gate = g.conv(means, channels, channels, *ones)
    return g.quantized(g.op("Mul", *random.permutation([x, gate]).tolist())), channels


def other_pixels(g, x, channels, axes):
    kernel, strides = g.random.integers(1, 4, (2, axes)).tolist()
    window = {"kernel_shape": kernel, "strides": strides}
    padding = pick(g, "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding == "NOTSET":
        window["pads"] = g.random.integers(kernel * 2).tolist()
    else:
        window["auto_pad"] = padding
    rounding, dilations = {"ceil_mode": pick(g, 0, 0, 1)}, [pick(g, 1, 1, 2)] * axes
    match pick(g, "conv", "maximum", "maximum", "average", "average", "resize"):
        case "conv":
            steps = {} if "SAME" in padding else {"dilations": dilations}
            return g.conv(x, channels, channels, *kernel, **window, **steps)
        case "maximum":
            return g.like(x, g.op("MaxPool", x, dilations=dilations, **window, **rounding))
        case "average":
            counts = {"count_include_pad": pick(g, 0, 1)}
            return g.quantized(g.op("AveragePool", x, **window, **rounding, **counts))
    scales = np.float32([1, 1, *(pick(g, 1, 1.5, 2) for _ in range(axes))])
    how = pick(g, "asymmetric", "half_pixel", "align_corners")
    nearest = pick(g, "floor", "ceil", "round_prefer_floor")
    options = {"coordinate_transformation_mode": how, "nearest_mode": nearest}
    return g.like(x, g.op("Resize", x, "", scales, **options))


def stock_results(model, calls, threads=1):
    """For each call that onnxruntime takes, its inputs by name and its results.

    It refuses an image smaller than a convolution's kernel, and trips over some wrong shapes.
    """
    options, results = ort.SessionOptions(), []
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    for call in calls:
        feeds = {x.name: array for x, array in zip(model.graph.input, call, strict=True)}
        with suppress(Fail, InvalidArgument, RuntimeException):
            results.append((feeds, session.run(None, feeds)))
    return results


def image_network(g):
    axes = pick(g, 1, 2, 2, 2)
    x = g.quantized(g.input("n", 3, *"hw"[:axes]))
    pool, early = [(g.conv(x, 18, 3, *[1] * axes), 18)], None
    shapes = [(1, 3, 41, 37), (2, 3, 3, 3), (1, 3, 1, 9), (2, 3, 7, 2), (1, 3, 12, 12)]
    calls = [[noise(*shape[: 2 + axes])] for shape in shapes]
    changes = g.random.integers(12, size=2)
    for step in range(12):
        if step in changes:
            early = early or pick(g, *pool)[0]
            pool = [(other_pixels(g, *pool[-1], axes), pool[-1][1])]
            # onnxruntime crashes where an image of no pixels goes on through the network.
            results = stock_results(g.model(pool[0][0]), calls)
            calls = [list(feeds.values()) for feeds, (y,) in results if y.size]
        else:
            pool.append(same_pixels(g, pool, axes))
    kernels = {"IntegerConv", "IntegerBlock", "IntegerBlockFromFloat"}
    return Drawn(g.model(pool[-1][0], early), calls, kernels)


def token_network(g):
    """Its second input has the first one's axis names, but may be broadcast."""
    width = pick(g, 16, 24, 40)
    first, second = (g.input("b", "n", width) for _ in range(2))
    result = g.op("Add", g.layer("MatMul", g.quantized(first), width, width), second)
    x = before = g.layer("MatMul", g.quantized(first), width, width)
    for _ in range(8):
        steps = "product product residual norm rows heads swap smoothing"
        match pick(g, *steps.split()):
            case "product":
                before, x = x, g.layer("MatMul", g.quantized(x), width, width)
                x = g.op("Add", x, noise(width)) if g.random.integers(2) else x
            case "residual":
                x = g.op("Add", x, pick(g, before, first, second))
            case "norm":
                total = g.op("Add", x, pick(g, before, first))
                x = g.op("LayerNormalization", total, noise(width), noise(width, seed=1))
            case "rows":
                rows = g.op("Tanh", g.op("Reshape", x, np.int64([-1, width])))
                x = g.op("Reshape", rows, g.op("Shape", x))
            case "heads":
                heads = g.op("Reshape", x, sizes(g, x, "0", "1", -1, 8))
                x = g.op("Reshape", g.op("Sin", heads), sizes(g, first, "0", "1", -1))
            case "swap":
                swapped = g.op("Reshape", x, sizes(g, x, "1", pick(g, "0", -1), width))
                sums = g.op("CumSum", swapped, np.int64(0))
                x = g.op("Reshape", sums, g.op("Shape", x))
            case "smoothing":
                x = g.quantized(g.op("Mul", x, noise(width) / 2))
    pairs = [((1, 3), (1, 3)), ((2, 6), (2, 6)), ((3, 5), (1, 5)), ((2, 4), (2, 1))]
    calls = [[noise(*a, width), noise(*b, width, seed=1)] for a, b in pairs]
    return Drawn(g.model(x, result), calls, {"Linear", "LinearToCodes"})


def masked_attention(g):
    """The keys that its Where hides hold NaN and infinity."""
    q, k, v = (g.input("b", 2, length, 8) for length in "nmm")
    is_flipped, mask = pick(g, False, True), g.input("b", 1, 1, "m", dtype=bool)
    bias = g.input("n", "m")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.op(*pick(g, ("Mul", scores, 0.35), ("Div", scores, 2.8)))
    for step in pick(g, ["hide"], ["hide", "bias"], ["bias", "hide"], ["hide", "bias", "hide"]):
        branches = [scores, pick(g, LOWEST, -np.inf, -1e32)][:: -1 if is_flipped else 1]
        scores = g.op("Add", scores, bias) if step == "bias" else g.op("Where", mask, *branches)
    p = g.op("Softmax", scores, axis=pick(g, -1, 3))
    weights = g.op("Where", g.op("IsNaN", p), 0, p) if g.random.integers(2) else p
    calls = []
    for b, n, m in ((2, 5, 7), (1, 1, 20), (3, 30, 30)):
        queries, keys, values = (noise(b, 2, size, 8, seed=i) for i, size in enumerate((n, m, m)))
        shown = g.random.random((b, 1, 1, m)) < 0.7
        shown[..., 0] = True
        rubbish = g.random.choice(np.float32([np.nan, np.inf, -np.inf, 3e38]), keys.shape)
        keys = np.where(shown.swapaxes(2, 3), keys / 2, rubbish)
        calls.append([queries / 2, keys, values, shown ^ is_flipped, noise(n, m)])
    return Drawn(g.model(g.op("MatMul", weights, v)), calls, {"Attention"}, same_bits=False)


def dynamic_axes(values):
    axes = (axis for value in values for axis in value.type.tensor_type.shape.dim)
    return [axis for axis in axes if not axis.HasField("dim_value")]


def with_stale_shapes(model, call):
    """As when a file of fixed sizes has had its inputs made dynamic."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    del fixed.graph.value_info[:]
    for value, array in zip(fixed.graph.input, call, strict=True):
        for axis, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            axis.dim_value = size
    del model.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(fixed, data_prop=True)
    model.graph.value_info.extend(inferred.graph.value_info)


def declare_oddly(g, model, call):
    graph = model.graph
    how = pick(g, "as inferred", "nothing", "-1", "?", "unnamed", "stale")
    if how == "stale":
        return with_stale_shapes(model, call)
    if how == "nothing" or (how != "as inferred" and g.random.integers(2)):
        del graph.value_info[:]
    for axis in dynamic_axes([*graph.input, *graph.value_info, *graph.output]):
        if how == "-1":
            axis.dim_value = -1
        elif how == "?":
            axis.dim_param = "?"
        elif how == "unnamed":
            axis.Clear()


def prune_a_channel(graph):
    """Some tools give a channel of zeros the scale 0."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    weights = [n for n in graph.node if n.op_type == "DequantizeLinear" and n.attribute]
    weights = [n for n in weights if len(stored[n.input[0]].dims) > 1 < stored[n.input[1]].dims[0]]
    for node in weights[-1:]:
        codes, scale = (numpy_helper.to_array(stored[name]).copy() for name in node.input[:2])
        np.moveaxis(codes, node.attribute[0].i, 0)[0], scale[0] = 0, 0
        for name, array in zip(node.input, (codes, scale), strict=False):
            stored[name].CopyFrom(numpy_helper.from_array(array, name))


def move_to_constant_nodes(graph):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    nodes += graph.node
    del graph.initializer[:], graph.node[:]
    graph.node.extend(nodes)


def draw(*seed):
    """A graph that onnxruntime runs on at least one of its calls."""
    for attempt in range(5):
        g = Qdq([*seed, attempt])
        drawn = pick(g, *[image_network] * 3, *[token_network] * 2, masked_attention)(g)
        for call in drawn.calls[:1]:
            declare_oddly(g, drawn.model, call)
        if g.random.integers(3) == 0:
            prune_a_channel(drawn.model.graph)
        if g.random.integers(2):
            move_to_constant_nodes(drawn.model.graph)
        if stock_results(drawn.model, drawn.calls):
            return drawn
    raise AssertionError("onnxruntime runs none of five graphs")

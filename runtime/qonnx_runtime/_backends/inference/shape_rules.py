"""Shapes of results that ONNX's inference lacks, loses, or gives otherwise than onnxruntime."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, operand
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.inference.contents import Contents, contents_of, numbers_in
from qonnx_runtime._backends.inference.sizes import (
    Size,
    Sizes,
    Symbols,
    product,
    quotient,
    sizes_of,
)

# Gives the sizes of a node's first output. None stands for one that is unknown.
Rule = Callable[[ir.Node, Symbols], Contents | None]

# The inputs that broadcast, where others are scales, zero points or bounds.
_DATA_PLACES = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Clip"), (0,)),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), (0,)),
    **dict.fromkeys(("BiasGelu", "RotaryEmbedding", "SimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), (0,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (0, 3)),
    "QLinearWhere": (0, 1, 4),
}
_TO_THE_END = 2**31 - 1


def rule_for(node: ir.Node) -> Rule | None:
    if node.op_type in _DATA_PLACES or has_trait(node, Trait.POINTWISE):
        return _broadcast
    return _RULES.get(node.op_type)


def _broadcast(node: ir.Node, symbols: Symbols) -> Contents | None:
    places = _DATA_PLACES.get(node.op_type, range(len(node.inputs)))
    shapes = [sizes_of(x) for place in places if (x := node.inputs[place]) is not None]
    known = [sizes for sizes in shapes if sizes is not None]
    return symbols.broadcast(*known) if len(known) == len(shapes) else None


def _second_factor(node: ir.Node) -> Sizes | None:
    return sizes_of(node.inputs[3 if node.op_type.startswith("Q") else 1])


def _matrix_product(node: ir.Node, symbols: Symbols) -> Contents | None:
    a, b, get = sizes_of(node.inputs[0]), _second_factor(node), node.attributes.get_int
    if node.op_type.endswith("Gemm"):
        a, b = (sizes or (symbols.new(), symbols.new()) for sizes in (a, b))
    if not a or not b or get("transBatchA") or get("transBatchB"):
        return None
    rows = a[-1:] if get("transA") and len(a) > 1 else a[-2:-1]
    columns = b[-2:-1] if get("transB") or len(b) == 1 else b[-1:]
    return (*symbols.broadcast(a[:-2], b[:-2]), *rows, *columns)


def _last_axis(node: ir.Node, symbols: Symbols) -> Contents | None:
    """Those that change the width of rows, or their count too."""
    if not (sizes := sizes_of(node.inputs[0])):
        return None
    if node.op_type == "EmbedLayerNormalization":
        return (*sizes, (sizes_of(node.inputs[2]) or (None,))[-1])
    return (*sizes[:-1], node.attributes.get_int("N"))


def _gather_blocks(node: ir.Node, symbols: Symbols) -> Contents | None:
    data, places = sizes_of(node.inputs[0]), sizes_of(node.inputs[1])
    if not data or places is None:
        return None
    axis = node.attributes.get_int("gather_axis", 0) % len(data)
    # In uint8, several codes share a byte.
    is_packed = (x := node.inputs[0]) is not None and x.dtype == ir.DataType.UINT8
    last = product([data[-1], 8 // node.attributes.get_int("bits", 4) if is_packed else 1])
    return (*data[:axis], *places, *(*data[:-1], last)[axis + 1 :])


def _windows(node: ir.Node, symbols: Symbols) -> Contents | None:
    """A convolution or a pooling."""
    x, get = sizes_of(node.inputs[0]), node.attributes
    weights = _second_factor(node) if "Conv" in node.op_type else None
    kernel = weights[2:] if weights else get.get_ints("kernel_shape")
    if x is None and kernel:
        x = tuple(symbols.new() for _ in range(len(kernel) + 2))
    if x is None or len(x) < 3:
        return None
    is_last = node.op_type == "NhwcMaxPool" or get.get_int("channels_last")
    channels, image = (x[-1], x[1:-1]) if is_last else (x[1], x[2:])
    pixels: Contents = (1 if "Global" in node.op_type else None,) * len(image)
    if kernel and len(kernel) == len(image):
        pixels = tuple(
            _window_count(node, axis, image, kernel[axis], symbols) for axis in range(len(image))
        )
    depth = (weights or (None,))[0] if "Conv" in node.op_type else channels
    return (x[0], *pixels, depth) if is_last else (x[0], depth, *pixels)


def _window_count(
    node: ir.Node, axis: int, image: Sizes, kernel: Size, symbols: Symbols
) -> Size | None:
    get, size, ones = node.attributes, image[axis], [1] * len(image)
    stride, dilation = ((get.get_ints(name) or ones)[axis] for name in ("strides", "dilations"))
    pads, padding = (get.get_ints("pads") or ())[axis :: len(image)], get.get_string("auto_pad")
    if isinstance(kernel, str):
        return None
    span = (kernel - 1) * dilation + 1
    if padding in (None, "", "NOTSET") or (padding == "VALID" and not any(pads)):
        room = sum(pads) - span
    elif padding != "VALID" and dilation == 1:
        room = -1
    else:
        return None
    if (room, stride) == (-1, 1):
        return size
    rounds_up = get.get_int("ceil_mode", 0)
    if isinstance(size, str):
        # On an image that is smaller than its kernel, a pooling does not round down.
        if rounds_up or (room < -1 and "Conv" not in node.op_type):
            return None
        return symbols.floor(size, room + stride, stride, is_axis=True)
    whole, rest = divmod(size + room, stride)
    # A last window that would start in the padding is left out.
    has_more = rounds_up and rest and (whole + 1) * stride < size + sum(pads[:1])
    return None if whole < 0 or (rounds_up and padding != "NOTSET") else whole + 1 + bool(has_more)


def _reorder(node: ir.Node, symbols: Symbols) -> Contents | None:
    """To and from onnxruntime's float layout, whose channels are padded to blocks."""
    if (x := sizes_of(node.inputs[0])) is None:
        return None
    is_last, channels = map(node.attributes.get_int, ("channels_last", "channels"))
    if node.op_type == "ReorderInput":
        return (x[0], None, *(x[1:-1] if is_last else x[2:]))
    return (x[0], *x[2:], channels) if is_last else (x[0], channels, *x[2:])


def _resize(node: ir.Node, symbols: Symbols) -> Contents | None:
    if (x := sizes_of(node.inputs[0])) is None:
        return None
    unknown = (None,) * len(x)
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    if "axes" in node.attributes or policy != "stretch" or crops:
        return unknown
    if wanted := contents_of(operand(node, 3)):
        return wanted
    scales = constant(operand(node, min(2, max(1, len(node.inputs) - 1))))
    scales = np.array(node.attributes["scales"].value) if "scales" in node.attributes else scales
    if scales is None or scales.shape != (len(x),):
        return unknown
    pairs = zip(x, scales.tolist(), strict=True)
    return tuple(None if scale % 1 else product([size, int(scale)]) for size, scale in pairs)


def _reshape(node: ir.Node, symbols: Symbols) -> Contents | None:
    before, wanted = sizes_of(node.inputs[0]), contents_of(operand(node, 1))
    if wanted is None:
        return None
    copies = not node.attributes.get_int("allowzero")
    sizes = [
        next(iter((before or ())[axis:]), None) if size == 0 and copies else size
        for axis, size in enumerate(wanted)
    ]
    others = [size for size in sizes if size not in (None, -1)]
    # The count of elements stays, which settles a single size that is missing.
    is_settled = before is not None and len(others) == len(sizes) - 1
    rest = quotient(product(before or ()), product(filter(None, others))) if is_settled else None
    return tuple(rest if size in (None, -1) else size for size in sizes) if all(others) else None


def _flatten(node: ir.Node, symbols: Symbols) -> Contents | None:
    x, axis = sizes_of(node.inputs[0]), node.attributes.get_int("axis", 1)
    return (None, None) if x is None else (product(x[:axis]), product(x[axis:]))


def _expand(node: ir.Node, symbols: Symbols) -> Contents | None:
    x, wanted = sizes_of(node.inputs[0]), contents_of(node.inputs[1])
    if x is None or wanted is None:
        return None
    return symbols.broadcast(x, tuple(symbols.new() if n is None else n for n in wanted))


def _concat(node: ir.Node, symbols: Symbols) -> Contents | None:
    parts = node.inputs[2::3] if node.op_type == "QLinearConcat" else node.inputs
    shapes = [sizes for part in parts if (sizes := sizes_of(part))]
    if len(shapes) < len(parts) or len(set(map(len, shapes))) != 1:
        return None
    joined = node.attributes["axis"].as_int() % len(shapes[0])
    # The parts agree on the other axes. A cache comes first, and its sizes are its own symbols.
    return tuple(
        symbols.total(sizes) if axis == joined else min(sizes[::-1], key=lambda n: type(n) is str)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    )


def _slice(node: ir.Node, symbols: Symbols) -> Contents | None:
    if (x := sizes_of(node.inputs[0])) is None:
        return None
    starts, ends = contents_of(operand(node, 1)), contents_of(operand(node, 2))
    if starts is None or ends is None:
        return (None,) * len(x)
    axes = range(len(starts)) if operand(node, 3) is None else numbers_in(node.inputs[3])
    steps = [1] * len(starts) if operand(node, 4) is None else numbers_in(node.inputs[4])
    if axes is None or steps is None:
        return (None,) * len(x)
    sizes: list[Size | None] = list(x)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x[axis]
        if start is None or end is None or step < 1:
            sizes[axis] = None
        elif isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            sizes[axis] = len(range(size)[start:end:step])
        elif (start, step) != (0, 1) or not (end == size or _is_endless(end)):
            sizes[axis] = symbols.named("slice", size, start, end, step)
    return tuple(sizes)


def _is_endless(end: Size) -> bool:
    return isinstance(end, int) and end >= _TO_THE_END


def _range(node: ir.Node, symbols: Symbols) -> Contents | None:
    match [contents_of(x) for x in node.inputs]:
        case [(0,), (str(end),), (1,)]:
            return (end,)
        case [(int(start),), (int(end),), (int(step),)] if step:
            return (len(range(start, end, step)),)
    return (None,)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "MatMulInteger", "QLinearMatMul"), _matrix_product),
    **dict.fromkeys(("MatMulIntegerToFloat", "DynamicQuantizeMatMul"), _matrix_product),
    **dict.fromkeys(("Gemm", "FusedGemm", "QGemm"), _matrix_product),
    **dict.fromkeys(("MatMulNBits", "EmbedLayerNormalization"), _last_axis),
    **dict.fromkeys(("Conv", "FusedConv", "ConvInteger", "QLinearConv"), _windows),
    **dict.fromkeys(("MaxPool", "NhwcMaxPool", "AveragePool", "QLinearAveragePool"), _windows),
    **dict.fromkeys(("GlobalAveragePool", "QLinearGlobalAveragePool"), _windows),
    **dict.fromkeys(("GlobalMaxPool", "LpPool"), _windows),
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), _reorder),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Concat", "QLinearConcat"), _concat),
    "ConstantOfShape": lambda node, symbols: contents_of(node.inputs[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "GatherBlockQuantized": _gather_blocks,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
}

"""Before a session is used, compare each kernel configuration in its plan with the CPU's."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import constant
from qonnx_runtime._backends.cuda import provider
from qonnx_runtime._backends.library import KERNEL_DOMAIN, options_with_kernels
from qonnx_runtime._stock import CPU, NO_OPTIMIZATION, Providers, open_session, run_by_name

# One image for each spread of codes around the zero point: a layer's own scales saturate on some.
_SPREADS = (3, 24, 255)
# With three images, the outputs fill one tile of the GEMM and part of another.
_OUTPUT_SIDE = 7
# As kGpuTiles in custom_ops/jobs/convolution.h has them.
_TILES = "medium_tile", "large_tile", "small_tile"
_LARGEST_INPUT = 1 << 24


def differing_kernels(model: ir.Model, providers: Providers) -> list[str]:
    """A node for each configuration in which the GPU's result on seeded data is not the CPU's."""
    kernels = [node for node in model.graph if node.domain == KERNEL_DOMAIN]
    distinct = {_configuration(node): node for node in kernels}.values()
    if not (trials := [(node, tile) for node in distinct for tile in _tiles_of(node)]):
        return []
    probe, feeds = _probe(model, trials)
    results = []
    for chosen in ([CPU], providers):
        options = options_with_kernels()
        options.add_session_config_entry(provider.RECORD_PLACEMENT, "1")
        settings = {"graph_optimization_level": NO_OPTIMIZATION, "intra_op_num_threads": 1}
        session = open_session(probe, options, chosen, **settings)
        if chosen is providers and provider.nodes_on_cpu(session):
            raise QonnxError("onnxruntime did not put our kernels on the GPU. Upgrade it.")
        results.append(run_by_name(session, feeds).values())
    makers = [node for node, _ in trials for _ in node.outputs]
    names = [
        f"{node.name} ({node.op_type})"
        for node, expected, actual in zip(makers, *results, strict=True)
        if expected.tobytes() != actual.tobytes()
    ]
    return list(dict.fromkeys(names))


def _tiles_of(node: ir.Node) -> Sequence[str]:
    """A session may come to run any of the GEMM's, for some size."""
    return _TILES if "Conv" in node.op_type or "MatMul" in node.op_type else [""]


def _configuration(node: ir.Node) -> Hashable:
    """What decides which instructions run. Scales and the activations' zero points do not."""
    settings = [
        (name, str(attribute.value))
        for name, attribute in sorted(node.attributes.items())
        if name == "w_zero" or not name.endswith(("scale", "zero"))
    ]
    arrays = [constant(value) for value in node.inputs]
    shapes = [None if array is None else array.shape for array in arrays]
    is_plain = [a is not None and a.size == 256 and (a.ravel() == range(256)).all() for a in arrays]
    types = [value and value.dtype for value in node.inputs]
    return node.op_type, *settings, *shapes, *is_plain, *types


def _probe(
    model: ir.Model, trials: list[tuple[ir.Node, str]]
) -> tuple[ir.Model, dict[str, np.ndarray]]:
    """A copy of each node side by side, with its own constants, and seeded data for the rest."""
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="self_check")
    random, feeds = np.random.default_rng(0), {}
    for index, (node, tile) in enumerate(trials):
        inputs = []
        for place, value in enumerate(node.inputs):
            assert value is not None
            name = f"input_{index}_{place}"
            if place not in _data_places(node) and (array := constant(value)) is not None:
                inputs.append(ir.val(name, const_value=ir.tensor(array)))
                graph.register_initializer(inputs[-1])
            else:
                dtype = value.dtype or ir.DataType.FLOAT
                feeds[name] = _noise(random, node, _shape(node, place), dtype.numpy())
                inputs.append(ir.val(name, dtype))
                graph.inputs.append(inputs[-1])
        attributes = [*node.attributes.values(), *[ir.AttrInt64(tile, 1)] * bool(tile)]
        first = len(graph.outputs)
        outputs = [ir.val(f"output_{first + i}", type=y.type) for i, y in enumerate(node.outputs)]
        graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs))
        graph.outputs.extend(outputs)
    return ir.Model(graph, ir_version=max(model.ir_version, 4)), feeds


def _data_places(node: ir.Node) -> tuple[int, ...]:
    return {
        "IntegerAdd": (0, 1),
        "IntegerMul": (0, 1),
        "IntegerMulAdd": (0, 1, 2),
        "IntegerAddMul": (0, 1, 2),
        "IntegerConvAdd": (0, 5),
        "BlockLinear": (0, 6),
    }.get(node.op_type, (0,))


def _shape(node: ir.Node, place: int) -> list[int]:
    images, parameter = len(_SPREADS), constant(node.inputs[1]) if node.inputs[1:] else None
    get = node.attributes.get_int
    width = 1 + get("takes_words", 0)
    if node.op_type in ("DynamicConv", "DynamicMatMul", "StackFrames") and place > 0:
        # A zero point, or the scales, of which there are as many as biases.
        biases = constant(node.inputs[2]) if place == 4 else None
        return [1 if biases is None else biases.size]
    if node.op_type == "BlockLinear":
        return [images, _OUTPUT_SIDE, get("depth", 0)]
    if node.op_type == "StackFrames":
        frames, _ = _sides(node, node.attributes["kernel_shape"].as_ints(), 1)
        return [images, *frames, 3, 5, 7 * get("group", 1)]
    if "MatMul" in node.op_type and parameter is not None:
        return [images, _OUTPUT_SIDE**2, width * len(parameter)]
    if "Conv" in node.op_type and parameter is not None:
        channels = width * parameter.shape[1] * get("group", 1)
        inputs, outputs = _sides(node, parameter.shape[2:], channels)
        if place > 0:
            return [images, *outputs, len(parameter)]
        is_planar = get("channels_first")
        return [images, channels, *inputs] if is_planar else [images, *inputs, channels]
    declared = node.outputs[0].shape
    channels = declared[-1] if declared and isinstance(declared[-1], int) else 43
    if kernel := node.attributes.get_ints("kernel_shape"):
        return [images, *_sides(node, kernel, channels)[0], channels]
    if "Pact" in node.op_type and parameter is not None and parameter.size > 1:
        axis = get("axis", 0)
        shape = [images] * (abs(axis) + 2)
        shape[axis] = parameter.size
        return shape
    is_pool = "Pool" in node.op_type or node.op_type == "ImageMean"
    # The last operand of a sum or a product is broadcast, as a gate is.
    side = 1 if 0 < place == _data_places(node)[-1] else 9
    return [images, side, side, channels if is_pool else 43]


def _sides(node: ir.Node, kernel: Sequence[int], channels: int) -> tuple[list[int], list[int]]:
    """The sizes of a small image for these windows, and those of its result."""
    strides, dilations, pads = (
        np.array(node.attributes.get_ints(name)) for name in ("strides", "dilations", "pads")
    )
    spans = (np.array(kernel) - 1) * dilations + 1
    inputs = spans + (_OUTPUT_SIDE - 1) * strides
    if inputs.prod() * channels > _LARGEST_INPUT:
        inputs = spans
    outputs = (inputs + pads.reshape(2, -1).sum(0) - spans) // strides + 1
    if node.attributes.get_int("same_padding"):
        outputs = -(-inputs // strides)
    return inputs.tolist(), outputs.tolist()


def _noise(
    random: np.random.Generator, node: ir.Node, shape: list[int], dtype: np.dtype
) -> np.ndarray:
    spread = np.resize(_SPREADS, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    steps = random.uniform(-1, 1, shape) * spread
    if dtype.kind == "f":
        return (steps * node.attributes.get_float("scale", 0.1)).astype(dtype)
    zero = node.attributes.get_int("x_zero", 128) >> 8 * node.attributes.get_int("takes_words", 0)
    return (np.rint(steps) + zero).clip(0, 255).astype(f"u{dtype.itemsize}").view(dtype)

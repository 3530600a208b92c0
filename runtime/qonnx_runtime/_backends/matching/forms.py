"""What the fusions understand of each operator. A node that has more is left alone.

Each later opset adds attributes and types. So a pattern finds its nodes through this file, and
never by their names alone. Optional inputs are its own to check, since it reads them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeGuard

import onnx_ir as ir

from qonnx_core.graph.edits import only_consumer, operand
from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.library import KERNEL_DOMAIN

_T = ir.DataType
_FLOAT, _BYTES = (_T.FLOAT,), (_T.UINT8, _T.INT8)
_CODES = (*_BYTES, _T.UINT4, _T.INT4, _T.UINT16, _T.INT16, _T.INT32)
_STANDARD, _PRIVATE, _BOTH = ("",), (MICROSOFT,), ("", MICROSOFT)
# onnxruntime's float convolutions with a layout of their own. Here they are named "nchwc.Conv".
_BLOCKED = "com.microsoft.nchwc"
_WINDOWS = "auto_pad dilations kernel_shape pads strides"


@dataclass(frozen=True)
class _Form:
    domains: tuple[str, ...] = _STANDARD
    # Those that the patterns read, or that change nothing in what they match.
    attributes: str = ""
    # Those that are understood with these values alone.
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    # For the place of an input, its types.
    types: Mapping[int, tuple[ir.DataType, ...]] = field(default_factory=dict)


_PLAIN_PRODUCT = dict.fromkeys(("transA", "transBatchA", "transBatchB"), (0,))
_PLAIN_GEMM: dict[str, tuple[object, ...]] = {"transA": (0,), "alpha": (1.0,), "beta": (1.0,)}
_TABLE = {
    "Add Sub Mul Div Neg Pow Sqrt Reciprocal Floor Relu Sigmoid Clip Sum Where IsNaN": _Form(),
    "Expand Slice GlobalAveragePool": _Form(),
    "LeakyRelu onnx.HardSigmoid": _Form(attributes="alpha beta"),
    "InstanceNormalization": _Form(attributes="epsilon"),
    "ReduceSum ReduceL2": _Form(attributes="axes keepdims noop_with_empty_axes"),
    "Shape": _Form(attributes="start end"),
    "Cast": _Form(attributes="to saturate round_mode"),
    "Concat Flatten Gather Softmax": _Form(attributes="axis"),
    "Squeeze Unsqueeze": _Form(attributes="axes"),
    "Reshape": _Form(attributes="allowzero"),
    "Transpose": _Form(attributes="perm"),
    "Split": _Form(attributes="axis num_outputs split"),
    "Pad": _Form(only={"mode": ("constant",)}),
    "DepthToSpace": _Form(attributes="blocksize mode"),
    "Resize": _Form(
        attributes="coordinate_transformation_mode nearest_mode cubic_coeff_a exclude_outside "
        "extrapolation_value keep_aspect_ratio_policy",
        only={"mode": ("nearest",), "antialias": (0,)},
    ),
    "ReduceMean": _Form(attributes="axes noop_with_empty_axes", only={"keepdims": (1,)}),
    "QuantizeLinear": _Form(
        _BOTH,
        "axis output_dtype saturate",
        {"block_size": (0,), "precision": (0,)},
        {0: _FLOAT, 1: _FLOAT},
    ),
    "DequantizeLinear": _Form(
        _BOTH, "axis", {"block_size": (0,), "output_dtype": (0, _T.FLOAT)}, {0: _CODES, 1: _FLOAT}
    ),
    "DynamicQuantizeLinear": _Form(),
    "Conv ConvInteger": _Form(attributes=f"{_WINDOWS} group"),
    "FusedConv": _Form(_PRIVATE, f"{_WINDOWS} group activation activation_params"),
    "QLinearSoftmax": _Form(_PRIVATE, "axis opset"),
    "QLinearConv": _Form(_BOTH, f"{_WINDOWS} group channels_last"),
    "MaxPool": _Form(attributes=f"{_WINDOWS} ceil_mode storage_order"),
    "NhwcMaxPool": _Form(_PRIVATE, f"{_WINDOWS} ceil_mode storage_order"),
    "AveragePool": _Form(attributes=f"{_WINDOWS} ceil_mode count_include_pad"),
    "QLinearAveragePool": _Form(_PRIVATE, f"{_WINDOWS} ceil_mode count_include_pad channels_last"),
    "QLinearGlobalAveragePool": _Form(_PRIVATE, "channels_last"),
    "QLinearAdd QLinearMul DynamicQuantizeMatMul MatMulIntegerToFloat": _Form(_PRIVATE),
    "QLinearConcat": _Form(_PRIVATE, "axis"),
    "MatMul MatMulInteger": _Form(),
    "QLinearMatMul": _Form(types=dict.fromkeys((1, 4, 6), _FLOAT)),
    "FusedMatMul": _Form(_PRIVATE, "alpha transB", _PLAIN_PRODUCT),
    "Gemm": _Form(attributes="transB", only=_PLAIN_GEMM),
    "FusedGemm": _Form(_PRIVATE, "transB", _PLAIN_GEMM | {"activation": ("Relu",)}),
    "QGemm": _Form(_PRIVATE, "alpha transB", {"transA": (0,)}),
    "ReorderInput ReorderOutput": _Form((_BLOCKED,), "channels channels_last"),
    "nchwc.Conv": _Form((_BLOCKED,), f"{_WINDOWS} group"),
    "LSTM GRU": _Form(
        attributes="direction hidden_size linear_before_reset",
        only={"layout": (0,), "input_forget": (0,)},
        types={0: _FLOAT},
    ),
    "Gelu": _Form(_BOTH, "approximate"),
    "QuickGelu": _Form(_PRIVATE, "alpha"),
    "MatMulNBits": _Form(
        _PRIVATE, "K N bits block_size accuracy_level", {"weight_prepacked": (0,)}, {0: _FLOAT}
    ),
    "BiasGelu FastGelu": _Form(_PRIVATE),
    "BatchNormalization": _Form(
        attributes="epsilon momentum", only={"training_mode": (0,), "spatial": (1,)}
    ),
    "LayerNormalization SimplifiedLayerNormalization RMSNormalization": _Form(
        attributes="axis epsilon", only={"stash_type": _FLOAT}, types={0: _FLOAT, 1: _FLOAT}
    ),
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _Form(
        _PRIVATE, "epsilon", types={2: _FLOAT}
    ),
}
_FORMS = {name: form for names, form in _TABLE.items() for name in names.split()}


def _name(node: ir.Node) -> str:
    # ONNX's has another slope than our kernel of that name.
    if node.op_type == "HardSigmoid" and node.domain != KERNEL_DOMAIN:
        return "onnx.HardSigmoid"
    return "nchwc.Conv" if node.op_type == "Conv" and node.domain == _BLOCKED else node.op_type


def matches(node: ir.Node | None, *op_types: str, also: str = "") -> TypeGuard[ir.Node]:
    """Whether `node` is one of these operators, in a form that is understood, or of our kernels.

    `also` names one more attribute that the caller handles with any value.
    """
    return node is not None and _name(node) in op_types and not unknown_form(node, also)


def unknown_form(node: ir.Node, also: str = "") -> str:
    """What the fusions do not understand about `node`, or nothing."""
    if node.domain == KERNEL_DOMAIN:
        return ""
    if (form := _FORMS.get(_name(node))) is None or node.domain not in form.domains:
        return f"we have no kernel for {node.op_type}"
    free = (*form.attributes.split(), also)
    for each in node.attributes.values():
        if each.name not in free and each.value not in form.only.get(each.name, ()):
            return f"our kernels do not take its attribute {each.name}"
    for place, types in form.types.items():
        if (x := operand(node, place)) is None or x.dtype not in types:
            return f"our kernels do not take the type of its input {place}"
    return ""


def made_by(value: ir.Value | None, *op_types: str, also: str = "") -> ir.Node | None:
    """The node that makes `value`, if it matches."""
    node = None if value is None else value.producer()
    return node if matches(node, *op_types, also=also) else None


def next_step(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only node that reads `value`, unless it stands in a loop or a branch.

    It has to match `op_types`, if there are any.
    """
    node = only_consumer(value)
    if node is None or node.graph is not value.graph:
        return None
    return node if not op_types or matches(node, *op_types) else None


def maker(value: ir.Value | None) -> ir.Node:
    """For a value that is known to be a node's result."""
    node = None if value is None else value.producer()
    assert node is not None
    return node


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()

"""One table of what each operator does to the values that it is given."""

import enum

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op, operand, scalar


class Trait(enum.Flag):
    # Each value of its result is a value of its first operand, so it stays on that one's grid.
    SELECTS = enum.auto()
    # Which value goes where does not depend on the values.
    REARRANGES = enum.auto()
    # onnxruntime runs it on codes if the same grid stands on all sides.
    RUNS_ON_CODES = enum.auto()
    # onnxruntime's optimizer moves Q and DQ nodes across it, or drops it.
    PASSES_QDQ = enum.auto()
    # Each element of its result depends on that same element of its operands alone.
    POINTWISE = enum.auto()
    # Its result has the element type of its first operand.
    KEEPS_TYPE = enum.auto()


_PICKS = Trait.SELECTS | Trait.KEEPS_TYPE
_MOVES = _PICKS | Trait.REARRANGES
_ON_CODES = Trait.RUNS_ON_CODES | Trait.PASSES_QDQ
_ARITHMETIC = Trait.POINTWISE | Trait.KEEPS_TYPE

# The ONNX operators, their traits, and the torch functions that translate to them.
_TABLE = (
    ("Reshape Flatten", _MOVES | _ON_CODES, "view unsafe_view reshape flatten unflatten"),
    ("Squeeze Unsqueeze", _MOVES | _ON_CODES, "squeeze unsqueeze"),
    ("Transpose DepthToSpace", _MOVES | _ON_CODES, "permute transpose t T pixel_shuffle"),
    ("Slice", _MOVES | _ON_CODES, "slice narrow flip getitem"),
    ("Split", _MOVES | Trait.RUNS_ON_CODES, "split chunk unbind"),
    ("Expand Gather", _MOVES | Trait.PASSES_QDQ, "expand expand_as select"),
    ("Tile SpaceToDepth", _MOVES, ""),
    (
        "Identity",
        _MOVES | Trait.PASSES_QDQ | Trait.POINTWISE,
        "clone contiguous detach dropout dropout1d dropout2d dropout3d",
    ),
    ("MaxPool", _PICKS | _ON_CODES, "max_pool1d max_pool2d max_pool3d"),
    ("NhwcMaxPool ReduceMax ReduceMin", _PICKS, "amax amin"),
    ("Concat", Trait.KEEPS_TYPE | Trait.RUNS_ON_CODES, "cat concat"),
    ("Relu", _ARITHMETIC | Trait.PASSES_QDQ, "relu"),
    ("Abs Add Div Max Min Mul Neg Reciprocal Sign Sub Sum", _ARITHMETIC, ""),
    ("Ceil Clip Floor Round Cos Erf Exp Log Pow Sin Sqrt", _ARITHMETIC, ""),
    ("HardSigmoid HardSwish LeakyRelu PRelu ThresholdedRelu", _ARITHMETIC, ""),
    ("Celu Elu Gelu Mish Selu Sigmoid Softplus Softsign Tanh FastGelu QuickGelu", _ARITHMETIC, ""),
    ("QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid", _ARITHMETIC, ""),
    ("Cast QuantizeLinear DequantizeLinear Where And Not Or", Trait.POINTWISE, ""),
    ("Equal Greater GreaterOrEqual Less LessOrEqual", Trait.POINTWISE, ""),
    ("Pad Resize AveragePool GlobalAveragePool ReorderInput ReorderOutput", Trait.KEEPS_TYPE, ""),
    ("Conv FusedConv Gemm FusedGemm MatMul", Trait.KEEPS_TYPE, ""),
    ("QLinearAveragePool QLinearGlobalAveragePool QLinearSoftmax", Trait.KEEPS_TYPE, ""),
)
ONNX_TRAITS = {name: traits for names, traits, _ in _TABLE for name in names.split()}
_TORCH_TRAITS = {name: traits for _, traits, names in _TABLE for name in names.split()}
# For each of those torch functions, the first ONNX operator of its row.
TORCH_TO_ONNX = {name: row.split()[0] for row, _, names in _TABLE for name in names.split()}

MICROSOFT = "com.microsoft"
# Elsewhere an operator of the same name may mean something else.
ONNXRUNTIME_DOMAINS = ("", MICROSOFT, "com.microsoft.nchwc")


def has_trait(node: ir.Node | None, trait: Trait) -> bool:
    if node is None or node.domain not in ONNXRUNTIME_DOMAINS:
        return False
    if is_op(node, "Resize") and trait in Trait.SELECTS | Trait.RUNS_ON_CODES:
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return trait in ONNX_TRAITS.get(node.op_type, Trait(0))


def function_has_trait(name: str, trait: Trait) -> bool:
    """For a torch function or an ATen operator, whatever underscores surround its name."""
    return trait in _TORCH_TRAITS.get(name.strip("_"), Trait(0))


def origin(value: ir.Value, trait: Trait, *also: str) -> ir.Value:
    """The value that reaches `value` through operators with `trait`, or among `also`."""
    while (node := value.producer()) is not None and (has_trait(node, trait) or is_op(node, *also)):
        value = first_input(node)
    return value


def carried_inputs(node: ir.Node | None) -> list[ir.Value]:
    """The inputs from which `node` takes each value of its results, unless that value is zero."""
    if node is None:
        return []
    if is_op(node, "Concat"):
        return [value for value in node.inputs if value is not None]
    pads = is_op(node, "Pad") and (operand(node, 2) is None or scalar(node.inputs[2]) == 0)
    is_carried = pads or is_op(node, "Relu") or has_trait(node, Trait.SELECTS)
    return [first_input(node)] if is_carried else []

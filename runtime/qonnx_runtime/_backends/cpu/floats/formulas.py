"""Run neighbouring pointwise nodes in one pass, from the DQ nodes before them to the Q after."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, operand, scalar
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.quantizers import can_quantize
from qonnx_runtime._backends.inference.sizes import product, sizes_of
from qonnx_runtime._backends.layers.codes import CodeGrid, grid_of
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import matches
from qonnx_runtime._backends.matching.substitute import substitute

# As FormulaStep in custom_ops/cpu/formula/config.h has them.
_Kind = enum.IntEnum(
    "_Kind",
    "Dequantize Add Sub Mul Div Max Min Round LeakyRelu HardSigmoid HardSwish Ramp Sigmoid Gelu "
    "TanhGelu",
    start=0,
)
_MOST_CODES, _TARGETS, _NUMBER = 8, 16, -1
# Each has two operands at most, so they never need more inputs or targets than the kernel has.
_MOST_NODES = 15
# Smaller tensors are arithmetic on sizes.
_LEAST_SIZE = 16
_ARITHMETIC = "Add", "Sub", "Mul", "Div"
# These round as onnxruntime's do on every CPU. Our own HardSigmoid and HardSwish are among them.
_EXACT = *_ARITHMETIC, "Relu", "Clip", "LeakyRelu"
_CLOSE = "onnx.HardSigmoid", "Sigmoid", "QuickGelu", "Gelu", "FastGelu", "BiasGelu"
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


def formulas(graph: ir.Graph, backend: Backend) -> None:
    if "Formula" not in backend.kernels:
        return
    order = {node: index for index, node in enumerate(graph)}
    takes = {node for node in order if _is_step(node, backend)}
    for root in reversed(order):
        if root in takes and root.graph is not None:
            _substitute(_region_before(root, takes, order.__getitem__), takes)


def _is_step(node: ir.Node, backend: Backend) -> bool:
    if matches(node, _Q, _DQ):
        is_taken = grid_of(node) is not None and (node.op_type == _DQ or can_quantize(backend))
    elif node.domain == KERNEL_DOMAIN:
        is_taken = node.op_type in ("HardSigmoid", "HardSwish")
    else:
        is_taken = matches(node, *_EXACT, *() if backend.same_bits else _CLOSE)
    if not is_taken or sizes_of(node.outputs[0]) is None:
        return False
    if node.op_type == "Clip":
        bounds = (constant(x) for x in node.inputs[1:] if x is not None)
        if any(each is None or each.size != 1 or np.isnan(each) for each in bounds):
            return False
    return node.op_type in (_Q, _DQ) or first_input(node).dtype == ir.DataType.FLOAT


def _operands(node: ir.Node) -> list[ir.Value]:
    count = 2 if node.op_type in (*_ARITHMETIC, "FastGelu", "BiasGelu") else 1
    return [x for x in node.inputs[:count] if x is not None]


def _region_before(
    root: ir.Node, takes: set[ir.Node], place: Callable[[ir.Node], int]
) -> list[ir.Node]:
    """In order. Only a DQ may have readers outside it, since that is cheap to repeat."""
    nodes, private, pending = [root], {root}, takes.intersection(root.predecessors())
    while pending and len(nodes) < _MOST_NODES:
        pending.remove(node := max(pending, key=place))
        y = node.outputs[0]
        is_private = not y.is_graph_output() and private.issuperset(y.consumers())
        is_read = any(y in _operands(each) for each in nodes)
        has_room = sum(each.op_type == _DQ for each in nodes) < _MOST_CODES
        fits = has_room if node.op_type == _DQ else is_private
        if not (is_read and fits) or _is_smaller(y, root.outputs[0]):
            continue
        nodes.append(node)
        private |= {node} if is_private else set()
        pending |= takes.intersection(node.predecessors())
    return nodes[::-1]


def _is_smaller(x: ir.Value, y: ir.Value) -> bool:
    """Then each of its values would be computed many times."""
    a, b = (sum(size != 1 for size in sizes_of(each) or ()) for each in (x, y))
    return a < b


def _substitute(nodes: list[ir.Node], takes: set[ir.Node]) -> None:
    root, results = nodes[-1], [nodes[-1].outputs[0]]
    readers = (node for node in results[0].consumers() if node in takes and node.op_type == _Q)
    quantizer = root if root.op_type == _Q else next(readers, None)
    steps = [node for node in nodes if node is not quantizer]
    size = product(sizes_of(results[0]) or ())
    # Alone, only GELU is slower in onnxruntime.
    gains = len(steps) + bool(quantizer) > 1 or root.op_type.endswith("Gelu")
    if not gains or (isinstance(size, int) and size < _LEAST_SIZE):
        return
    program = _Program()
    for node in steps:
        program.add(node)
    if quantizer is not None and quantizer is not root:
        results.append(quantizer.outputs[0])
    grid = grid_of(quantizer)
    attributes = {"steps": program.fields, "step": float(grid.scale) if grid else 1.0}
    attributes["zero"] = grid.zero if grid else 0
    codes = [*program.codes, *[None] * (_MOST_CODES - len(program.codes))]
    inputs = np.array(program.numbers, np.float32), *codes, *program.floats
    substitute(results, "FormulaToCodes" if quantizer is root else "Formula", inputs, attributes)


@dataclass
class _Program:
    """Each node has a target of its own."""

    fields: list[int] = field(default_factory=list)
    numbers: list[tuple[float, float]] = field(default_factory=list)
    codes: list[ir.Value] = field(default_factory=list)
    floats: list[ir.Value] = field(default_factory=list)
    _targets: dict[ir.Value, int] = field(default_factory=dict)
    # For the codes of a Q, the target holds them less this zero point.
    _zeros: dict[ir.Value, int] = field(default_factory=dict)

    def add(self, node: ir.Node) -> None:
        x, y, get = first_input(node), node.outputs[0], node.attributes
        self._targets[y] = len(self._targets)
        if (grid := grid_of(node)) is not None:
            self._quantize(x, y, grid) if node.op_type == _Q else self._dequantize(x, y, grid)
        elif node.op_type in _ARITHMETIC:
            self._combine(_Kind[node.op_type], y, *_operands(node))
        elif node.op_type == "Relu":
            self._step(_Kind.Max, y, x)
        elif node.op_type == "Clip":
            limit = float(np.finfo(np.float32).max)
            low, high = scalar(operand(node, 1)), scalar(operand(node, 2))
            self._step(_Kind.Max, y, x, p=-limit if low is None else low)
            self._step(_Kind.Min, y, y, p=limit if high is None else high)
        elif node.op_type == "HardSigmoid" and node.domain != KERNEL_DOMAIN:
            slope, offset = get.get_float("alpha", 0.2), get.get_float("beta", 0.5)
            self._step(_Kind.Ramp, y, x, p=slope, q=offset)
        elif node.op_type == "QuickGelu":
            self._step(_Kind.Sigmoid, y, x, p=get.get_float("alpha", 1.702))
            self._step(_Kind.Mul, y, x, y)
        elif node.op_type.endswith("Gelu"):
            if len(operands := _operands(node)) > 1:
                self._combine(_Kind.Add, x := y, *operands)
            by_tanh = node.op_type == "FastGelu" or get.get_string("approximate") == "tanh"
            self._step(_Kind.TanhGelu if by_tanh else _Kind.Gelu, y, x)
        else:
            slope = get.get_float("alpha", 0.01) if node.op_type == "LeakyRelu" else 1
            self._step(_Kind[node.op_type], y, x, p=slope)

    def _quantize(self, x: ir.Value, y: ir.Value, grid: CodeGrid) -> None:
        self._step(_Kind.Div, y, x, p=float(grid.scale))
        self._step(_Kind.Round, y, y, p=-grid.zero, q=255 - grid.zero)
        self._zeros[y] = grid.zero

    def _dequantize(self, x: ir.Value, y: ir.Value, grid: CodeGrid) -> None:
        if x not in self._zeros:
            self.codes += [x] * (x not in self.codes)
            self.fields += [int(_Kind.Dequantize), self._targets[y], self.codes.index(x), _NUMBER]
            return self.numbers.append((grid.zero, float(grid.scale)))
        if shift := self._zeros[x] - grid.zero:
            self._step(_Kind.Add, y, x, p=shift)
        self._step(_Kind.Mul, y, y if shift else x, p=float(grid.scale))

    def _combine(self, kind: _Kind, y: ir.Value, a: ir.Value, b: ir.Value) -> None:
        if (number := _number(b, a)) is not None:
            self._step(kind, y, a, p=number)
        elif (number := _number(a, b)) is not None:
            self._step(kind, y, None, b, p=number)
        else:
            self._step(kind, y, a, b)

    def _step(
        self,
        kind: _Kind,
        y: ir.Value,
        a: ir.Value | None,
        b: ir.Value | None = None,
        p: float = 0,
        q: float = 0,
    ) -> None:
        self.fields += [int(kind), self._targets[y], self._place(a), self._place(b)]
        self.numbers.append((p, q))

    def _place(self, x: ir.Value | None) -> int:
        if x is None or x in self._targets:
            return _NUMBER if x is None else self._targets[x]
        self.floats += [x] * (x not in self.floats)
        return _TARGETS + self.floats.index(x)


def _number(x: ir.Value, other: ir.Value) -> float | None:
    """Its one value, if it is a constant that adds no axis to `other`."""
    array = constant(x)
    return scalar(x) if array is not None and array.ndim <= len(sizes_of(other) or ()) else None

"""A float model as placement sees it. A reader of PyTorch calls or of an ONNX file builds this."""

import enum
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from qonnx_core.graph.traits import ONNX_TRAITS, Trait


class Kind(enum.Enum):
    CONV = enum.auto()  # also a transposed one that has a sub-pixel form
    LINEAR = enum.auto()
    WEIGHT_ONLY = enum.auto()  # has a weight, but no integer kernel
    NORM = enum.auto()  # folds into the layer before it
    CLAMP = enum.auto()  # folds into the quantizer after it
    INTEGER = enum.auto()  # runs on codes if there are quantizers on both sides
    MOVE = enum.auto()  # moves or picks values, so that they stay on their grid
    QUANTIZER = enum.auto()  # one that the model has already, such as a PACT
    OTHER = enum.auto()


LAYERS = (Kind.CONV, Kind.LINEAR)
WITH_WEIGHT = (*LAYERS, Kind.WEIGHT_ONLY)

# Between a DQ and a Q, a chain of these on one tensor becomes one table.
_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Swish", "Tanh"}
)
_KINDS = {
    "Conv": Kind.CONV,
    **dict.fromkeys(("Gemm", "MatMul"), Kind.LINEAR),
    **dict.fromkeys(("ConvTranspose", "Embedding", "LSTM", "GRU", "RNN"), Kind.WEIGHT_ONLY),
    "BatchNormalization": Kind.NORM,
    **dict.fromkeys(("Relu", "Clip"), Kind.CLAMP),
    **dict.fromkeys((*_ELEMENTWISE, "Concat", "ReduceMean", "AveragePool"), Kind.INTEGER),
    **dict.fromkeys(("Identity", "Resize", "Pad"), Kind.MOVE),
}

ANY_VALUE = (-math.inf, math.inf)
# Beyond these inputs, an activation function is constant to within 1e-4. The hard ones have a
# margin, since a grid's end moves by up to half a step to make zero a level.
LIVE_RANGES = {
    "HardSigmoid": (-3.1, 3.1),
    "HardSwish": (-3.1, math.inf),
    "Gelu": (-4.2, math.inf),
    "Swish": (-12.0, math.inf),
    "Sigmoid": (-9.5, 9.5),
    "Tanh": (-5.0, 5.0),
}


def kind_of(operator: str) -> Kind:
    """For an ONNX operator.

    "Embedding" is a Gather from a constant, "Resize" a nearest one, and "Pad" adds only zeros.
    "Attention" is all of it, or either of its two products.
    """
    moves = Trait.SELECTS | Trait.RUNS_ON_CODES in ONNX_TRAITS.get(operator, Trait(0))
    return _KINDS.get(operator, Kind.MOVE if moves else Kind.OTHER)


@dataclass(frozen=True)
class Weight:
    # Equal for layers that read the same tensor, as an embedding and its tied head do.
    identity: Hashable
    size: int
    output_channels: int
    # 0 unless the operator is a convolution or a linear layer.
    input_channels: int = 0
    groups: int = 1
    is_matrix: bool = False
    # Whether the model rounds it by itself.
    is_rounded: bool = False
    takes_bias: bool = False

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.input_channels == self.output_channels


@dataclass(eq=False)
class Node:
    """A step on values that depend on the model's inputs, or one of those inputs."""

    # ONNX's name for it, or "" if placement has no use for it.
    operator: str
    kind: Kind
    # Nodes with the same key share their quantizers, as two calls of one block do.
    key: Hashable = None
    # What rules know it by: a module's path, or a node's name.
    scope: str = ""
    # Constants are left out.
    inputs: list["Node"] = field(default_factory=list, repr=False)
    users: list["Node"] = field(default_factory=list, repr=False)
    # Of its result, on the example.
    shape: tuple[int, ...] = ()
    # Whether the model hands its result out.
    is_output: bool = False
    weight: Weight | None = None
    # False if calibration never sees its input: there is no data, or it is in a loop or a branch.
    is_observed: bool = True
    # For a QUANTIZER.
    max_code: int = 0
    # It treats an input beyond one of these bounds as it does that bound.
    live_range: tuple[float, float] = ANY_VALUE

    @property
    def is_elementwise(self) -> bool:
        """Whether each result depends on one value of one tensor."""
        return self.kind is Kind.CLAMP or (len(self.inputs) == 1 and self.operator in _ELEMENTWISE)

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_output else None


def after_a_layer(nodes: list[Node]) -> set[Node]:
    """The nodes that depend on a layer's result. `nodes` are in the order in which they run."""
    found: set[Node] = set()
    for node in nodes:
        if any(other.kind in LAYERS or other in found for other in node.inputs):
            found.add(node)
    return found


def before_a_layer(nodes: list[Node]) -> set[Node]:
    """The nodes on which a layer depends."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if any(other.kind in LAYERS or other in found for other in node.users):
            found.add(node)
    return found

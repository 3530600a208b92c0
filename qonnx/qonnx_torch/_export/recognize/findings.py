"""What recognition found in a graph, and how that goes into the graph."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from qonnx_core.scheme.arithmetic import Arithmetic
from qonnx_core.scheme.quantizers import ActivationQuantizer, RoundingStep
from qonnx_core.scheme.term import Term
from qonnx_torch._export.capture.program import Capture, line_of

# Under this key, a node that replaces a hand-made activation has the user's source line.
HAND_MADE = "qonnx_hand_made"


@dataclass(frozen=True, eq=False)
class RecognizedQuantizer(ActivationQuantizer):
    source: fx.Node
    term: Term
    arithmetic: Arithmetic


@dataclass(frozen=True)
class HardActivation:
    source: fx.Node
    operator: Any
    same_bits: bool


@dataclass(frozen=True)
class KeptInFloat:
    name: str
    line: str
    # Why, and what would change that.
    reason: str

    def __str__(self) -> str:
        return f"{self.name}{f' ({self.line})' if self.line else ''}: {self.reason}"


@dataclass
class Findings:
    """Each is listed under the node that gives its result. The graph itself stays the user's."""

    quantizers: dict[fx.Node, RecognizedQuantizer] = field(default_factory=dict)
    hard_activations: dict[fx.Node, HardActivation] = field(default_factory=dict)
    steps: dict[fx.Node, RoundingStep] = field(default_factory=dict)
    kept: list[KeptInFloat] = field(default_factory=list)
    # What looks quantized, though nothing was recognized in it.
    suspects: list[str] = field(default_factory=list)

    def needed_nodes(self, graph: fx.Graph) -> set[fx.Node]:
        """The nodes on which the outputs depend once the findings are applied."""
        needed = {graph.output_node()}
        for node in reversed(graph.nodes):
            if node in needed:
                found = self.quantizers.get(node) or self.hard_activations.get(node)
                needed.update([found.source] if found else node.all_input_nodes)
        return needed

    def apply(self, capture: Capture) -> None:
        """Put placeholders and our operators in place of the user's arithmetic."""
        graph = capture.graph
        # From the end, so that a new node's source is replaced in its turn.
        for node in reversed(list(graph.nodes)):
            if quantizer := self.quantizers.get(node):
                capture.replace(node, capture.placeholder(quantizer.source, quantizer))
            elif (hard := self.hard_activations.get(node)) and node.target != hard.operator:
                node.meta[HAND_MADE] = line_of(node)
                capture.replace(node, (hard.operator, (hard.source,)))
            elif step := self.steps.get(node):
                capture.replace(node, capture.placeholder(node, step))
        graph.eliminate_dead_code()

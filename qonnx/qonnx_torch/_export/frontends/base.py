"""What a frontend is given, and what it can do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qonnx_torch._export.frontends.known_grids import ParameterReader
from qonnx_torch._support.module_scope import ModuleScope

Outputs = dict[str, Tensor]


@dataclass
class Context:
    """The model that is being exported, and what the user has to be told about it."""

    # A private copy in eval mode, which frontends may edit.
    model: nn.Module
    scope: ModuleScope
    # The tensors among the example inputs, as the user gave them.
    given: Sequence[Tensor]
    run_example: Callable[[], Outputs]
    # Where the file's numbers are not simply PyTorch's.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The paths of the modules that `declare_grid` describes.
    declared: list[str] = field(default_factory=list)


class Frontend:
    """Adapts one way of quantizing a model. A subclass overrides only what it needs.

    Every frontend sees every model, and must leave alone what is not its own.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def prepare(self) -> None:
        """Edit the model, once, before it is captured."""

    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        """Wrap each call of the model, eager or traced, as in a `TorchFunctionMode`.

        `check` is set on one eager call, the one on which to compare results and warn.
        """
        return forward()

    def explain(self, error: Exception) -> str | None:
        """The cause and a remedy, if this way of quantizing is why the model raised `error`."""
        return None

    def try_another_way(self, has_failed: bool) -> bool:
        """Export has failed, or else has fixed a size. Return whether to capture once more."""
        return False

    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        """By an operator's name, the plain arithmetic to trace in its place."""
        return {}

    def weight_parameters(self) -> Mapping[str, ParameterReader]:
        """By an operator's name, how to read the scale and zero point of a weight that it gives."""
        return {}

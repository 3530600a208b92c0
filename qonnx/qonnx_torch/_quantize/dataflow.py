"""Watch one forward pass, and note which call feeds which."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qonnx_torch._quantize.operators import LAYERS, Kind, by_position, classify, has_site
from qonnx_torch._quantize.sites import Site, current_site

# These return the very tensor that they were given when there is nothing to convert.
_CONVERSIONS = ("to", "type_as", "float", "cpu", "cuda")


@dataclass(eq=False)
class Call:
    """A call on values that depend on the model's inputs, or one of those inputs."""

    operator: str
    kind: Kind
    site: Site | None = None
    inputs: list["Call"] = field(default_factory=list, repr=False)
    users: list["Call"] = field(default_factory=list, repr=False)
    # For a layer.
    has_rounded_weight: bool = False
    is_depthwise: bool = False
    # For a PACT: its largest code.
    top: int = 0


class Dataflow:
    """A handler for `sites.handled_by` that changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.sites: list[Site] = []
        # These hold each tensor, so that its id is not used again.
        self._data: dict[int, tuple[Tensor, Call]] = {}
        self._constants = {id(t): t for t in tree_leaves([vars(m) for m in model.modules()])}
        self._rounded_constants: set[int] = set()

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        site = None
        if has_site(kind):
            self.sites.append(site := current_site(operator))
        inputs = [self._maker(t) for t in _tensors((args, kwargs)) if not self._is_constant(t)]
        operands = by_position(args, kwargs)[0]
        call = Call(operator, kind, site, inputs)
        if inputs:
            self._refine(call, operands)
        result = func(*args, **kwargs)
        outputs = _tensors(operands[0] if operator == "setitem" else result)
        if not inputs:
            self._constants.update({id(t): t for t in outputs})
            if kind is Kind.PACT:
                self._rounded_constants.add(id(result))
        elif outputs and not (operator in _CONVERSIONS and result is operands[0]):
            if not (isinstance(result, Tensor) and result.is_floating_point()):
                call.kind = Kind.OTHER
            for maker in inputs:
                maker.users.append(call)
            self._data.update({id(t): (t, call) for t in outputs})
            self.calls.append(call)
        return result

    def _is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._constants and id(tensor) not in self._data

    def _maker(self, tensor: Tensor) -> Call:
        return self._data.setdefault(id(tensor), (tensor, Call("input", Kind.OTHER)))[1]

    def _refine(self, call: Call, operands: list[Any]) -> None:
        if call.kind in (Kind.INTEGER, Kind.OTHER):
            return
        if len(call.inputs) > 1 or self._is_constant(operands[0]):
            call.kind = Kind.OTHER  # such as a convolution with a computed weight
        elif call.kind in LAYERS:
            x, weight = operands[:2]
            call.has_rounded_weight = id(weight) in self._rounded_constants
            if weight.ndim < 2 or weight.numel() == 0:
                call.kind = Kind.OTHER
            elif call.kind is Kind.CONV:
                call.is_depthwise = weight.shape[1] == 1 < weight.shape[0] == x.shape[1]
        elif call.kind is Kind.PACT:
            call.top = operands[3] - 1


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

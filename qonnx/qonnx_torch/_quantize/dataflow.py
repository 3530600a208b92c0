"""Watch one forward pass, and note which call feeds which."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qonnx_torch._quantize.layer_call import LayerCall
from qonnx_torch._quantize.operators import (
    ELEMENTWISE,
    LAYERS,
    WITH_WEIGHT,
    Kind,
    classify,
    has_site,
)
from qonnx_torch._quantize.sites import Site, current_site, running_modules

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
    device: torch.device | None = None
    # For a layer. Its width is the count of its input channels, or 0 if they form groups.
    width: int = 0
    bias_size: int = 0
    has_rounded_weight: bool = False
    is_depthwise: bool = False
    # For a PACT: its largest code.
    top: int = 0

    @property
    def identity(self) -> tuple[int, str]:
        assert self.site is not None
        return self.site.identity

    @property
    def is_elementwise(self) -> bool:
        """Whether each result depends on one value of one tensor."""
        is_unary = len(self.inputs) == 1 and self.operator in ELEMENTWISE.split()
        return is_unary or self.kind is Kind.CLAMP


class Dataflow:
    """A handler for `sites.handled_by` that changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.sites: list[Site] = []
        # These hold each tensor, so that its id is not used again.
        self._data: dict[int, tuple[Tensor, Call]] = {}
        self._constants = {id(t): t for t in tree_leaves([vars(m) for m in model.modules()])}
        self._rounded_constants: set[int] = set()
        self.weight_writers: list[nn.Module] = []
        self._writers: dict[int, nn.Module] = {}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        site = None
        if has_site(kind):
            self.sites.append(site := current_site(operator))
        inputs = [self._maker(t) for t in _tensors((args, kwargs)) if not self._is_constant(t)]
        operands = [*args, *kwargs.values()]
        call = Call(operator, kind, site, inputs)
        if inputs and kind in WITH_WEIGHT:
            self._refine_layer(call, LayerCall(operator, func, args, kwargs))
        elif inputs and kind not in (Kind.INTEGER, Kind.OTHER):
            if len(inputs) > 1 or self._is_constant(operands[0]):
                call.kind = Kind.OTHER
            call.top = operands[3] - 1 if kind is Kind.PACT else 0
        result = func(*args, **kwargs)
        if operator in ("set", "copy") and isinstance(operands[0], Tensor):
            self._writers[operands[0].data_ptr()] = running_modules()[-1]
        outputs = _tensors(operands[0] if operator == "setitem" else result)
        if not inputs:
            self._constants.update({id(t): t for t in outputs})
            if kind is Kind.PACT:
                self._rounded_constants.add(id(result))
        elif outputs and not (operator in _CONVERSIONS and result is operands[0]):
            call.device = outputs[0].device
            if not all(output.is_floating_point() for output in outputs):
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

    def _refine_layer(self, call: Call, layer: LayerCall) -> None:
        weight, is_product = layer.weight, call.kind is Kind.LINEAR
        is_plain = len(call.inputs) == 1 and not self._is_constant(layer.x)
        if (
            not is_plain
            or weight.ndim < 2
            or not weight.numel()
            or (is_product and weight.ndim > 2)
        ):
            call.kind = Kind.OTHER  # such as a convolution with a computed weight
            return
        call.has_rounded_weight = id(weight) in self._rounded_constants
        call.width = weight.shape[1 - layer.axis]
        call.bias_size = weight.shape[layer.axis] if layer.takes_bias else 0
        if call.kind is Kind.CONV:
            channels = layer.x.shape[1 - weight.ndim]
            call.is_depthwise = weight.shape[1] == 1 < weight.shape[0] == channels
            call.width = channels if weight.shape[1] == channels else 0
        if (writer := self._writers.get(weight.data_ptr())) is not None:
            self.weight_writers.append(writer)


def beyond_a_layer(calls: list[Call], direction: str) -> set[Call]:
    """The calls from which `direction`, "inputs" or "users", leads to a layer."""
    found: set[Call] = set()
    for call in calls:
        if any(other.kind in LAYERS or other in found for other in getattr(call, direction)):
            found.add(call)
    return found


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

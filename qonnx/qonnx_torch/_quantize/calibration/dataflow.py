"""Watch one forward pass, and describe it as the graph that placement takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from qonnx_core.placement.graph import (
    ANY_VALUE,
    LAYERS,
    LIVE_RANGES,
    WITH_WEIGHT,
    Kind,
    Node,
    Weight,
)
from qonnx_torch._quantize.interception.layer_call import RECURRENT, LayerCall, recurrent_weights
from qonnx_torch._quantize.interception.operators import ONNX_OPERATORS, classify, has_site
from qonnx_torch._quantize.interception.sites import Handler, Site, current_site, running_modules

# These return the very tensor that they were given when there is nothing to convert.
_CONVERSIONS = ("to", "type_as", "float", "cpu", "cuda")


class Dataflow(Handler):
    """It changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.sites: list[Site] = []
        # The site of each node that has one, and the device of its result.
        self.places: dict[Node, tuple[Site, Any]] = {}
        # The modules that overwrite a weight before they use it.
        self.weight_writers: list[nn.Module] = []
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._makers = WeakIdKeyDictionary()
        # This holds each tensor, so that neither its id nor its address is used again.
        self._constants = {id(t): t for t in tree_leaves([vars(m) for m in model.modules()])}
        self._rounded_constants: set[int] = set()
        self._writers: dict[int, nn.Module] = {}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        inputs = [self._maker(t) for t in _tensors((args, kwargs)) if not self._is_constant(t)]
        node, site = Node(ONNX_OPERATORS.get(operator, ""), kind, inputs=inputs), None
        if kwargs.get("alpha", 1) != 1:
            node.operator = ""  # not a plain sum
        node.live_range = LIVE_RANGES.get(node.operator, ANY_VALUE)
        if has_site(kind):
            self.sites.append(site := current_site(operator))
            node.scope = self._paths.get(id(site.module), "")
            # The path is the same in every copy of the model.
            node.key = self._paths.get(id(site.module), id(site.module)), site.key
        operands = [*args, *kwargs.values()]
        if site is not None and id(site.module) not in self._paths:
            node.kind = Kind.OTHER  # `forward` calls another quantized model too.
        elif operator in RECURRENT:
            self._describe_recurrence(node, recurrent_weights(args)[1])
        # The positions of a sequence are constants here, but a file looks them up.
        elif kind in WITH_WEIGHT and (inputs or node.operator == "Embedding"):
            self._describe_weight(node, LayerCall(operator, func, args, kwargs))
        elif inputs and kind not in (Kind.INTEGER, Kind.OTHER):
            if len(inputs) > 1 or self._is_constant(operands[0]):
                node.kind = Kind.OTHER
            node.max_code = operands[3] - 1 if kind is Kind.QUANTIZER else 0
        result = func(*args, **kwargs)
        if operator in ("set", "copy") and isinstance(operands[0], Tensor):
            self._writers[operands[0].data_ptr()] = running_modules()[-1]
        outputs = _tensors(operands[0] if operator == "setitem" else result)
        if not outputs or (operator in _CONVERSIONS and result is operands[0]):
            return result
        if inputs:
            for output in outputs:
                self._makers[output] = node
        else:
            self._constants.update({id(t): t for t in outputs})
            if kind is Kind.QUANTIZER:
                self._rounded_constants.add(id(result))
        if inputs or node.weight:
            self._add(node, site, outputs)
        return result

    def finished(self, module: nn.Module, method: str, result: Any) -> None:
        """Whatever is still alive was returned, or kept in an attribute or by a hook."""
        for node in list(self._makers.values()):
            node.is_output = True

    def _add(self, node: Node, site: Site | None, outputs: list[Tensor]) -> None:
        node.shape = () if outputs[0].is_nested else tuple(outputs[0].shape)
        if not node.weight and not all(output.is_floating_point() for output in outputs):
            node.kind = Kind.OTHER
        for maker in node.inputs:
            maker.users.append(node)
        self.nodes.append(node)
        if site is not None:
            self.places[node] = site, outputs[0].device

    def _is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._constants and tensor not in self._makers

    def _maker(self, tensor: Tensor) -> Node:
        return self._makers.setdefault(tensor, Node("", Kind.OTHER))

    def _describe_weight(self, node: Node, call: LayerCall) -> None:
        if call.has_sub_pixel_form:
            node.kind = Kind.CONV
        weight, is_layer = call.weight, node.kind in LAYERS
        is_plain = len(node.inputs) == 1 and not self._is_constant(call.x)
        if node.operator == "Embedding":
            is_plain = self._is_constant(weight)
        is_batched = node.kind is Kind.LINEAR and weight.ndim > 2
        if (
            not (is_plain and weight.is_floating_point() and weight.ndim > 1 and weight.numel())
            or is_batched
        ):
            node.kind = Kind.OTHER  # such as a convolution with a computed weight
            return
        rows = weight.movedim(call.axis, 0)
        channels = call.x.shape[1 - weight.ndim] if is_layer else 0
        node.weight = Weight(
            identity=(rows.data_ptr(), rows.shape, rows.stride()),
            size=weight.numel(),
            output_channels=len(rows),
            input_channels=channels,
            groups=max(channels // rows.shape[1], 1),
            is_matrix=weight.ndim == 2,
            is_rounded=id(weight) in self._rounded_constants,
            takes_bias=call.takes_bias,
        )
        if (writer := self._writers.get(weight.data_ptr())) is not None:
            self.weight_writers.append(writer)

    def _describe_recurrence(self, node: Node, tensors: list[Tensor]) -> None:
        if all(self._is_constant(t) and id(t) not in self._rounded_constants for t in tensors):
            size = sum(tensor.numel() for tensor in tensors)
            node.weight = Weight(tensors[0].data_ptr(), size, len(tensors[0]))
        else:
            node.kind = Kind.OTHER


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

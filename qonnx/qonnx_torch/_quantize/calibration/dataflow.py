"""Watch one forward pass, and describe it as the graph that placement takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qonnx_core.placement.graph import LAYERS, WITH_WEIGHT, Kind, Node, Weight
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.interception.operators import ONNX_OPERATORS, classify, has_site
from qonnx_torch._quantize.interception.sites import Site, current_site, running_modules

# These return the very tensor that they were given when there is nothing to convert.
_CONVERSIONS = ("to", "type_as", "float", "cpu", "cuda")


class Dataflow:
    """A handler for `sites.handled_by` that changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.sites: list[Site] = []
        # The site of each node that has one, and the device of its result.
        self.places: dict[Node, tuple[Site, Any]] = {}
        # The modules that overwrite a weight before they use it.
        self.weight_writers: list[nn.Module] = []
        self._paths = {id(module): path for path, module in model.named_modules()}
        # These hold each tensor, so that its id is not used again.
        self._data: dict[int, tuple[Tensor, Node]] = {}
        self._constants = {id(t): t for t in tree_leaves([vars(m) for m in model.modules()])}
        self._rounded_constants: set[int] = set()
        self._writers: dict[int, nn.Module] = {}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        inputs = [self._maker(t) for t in _tensors((args, kwargs)) if not self._is_constant(t)]
        node, site = Node(ONNX_OPERATORS.get(operator, ""), kind, inputs=inputs), None
        if has_site(kind):
            self.sites.append(site := current_site(operator))
            node.key, node.scope = site.identity, self._paths.get(id(site.module), "")
        operands = [*args, *kwargs.values()]
        if inputs and kind in WITH_WEIGHT:
            self._describe_weight(node, LayerCall(operator, func, args, kwargs))
        elif inputs and kind not in (Kind.INTEGER, Kind.OTHER):
            if len(inputs) > 1 or self._is_constant(operands[0]):
                node.kind = Kind.OTHER
            node.max_code = operands[3] - 1 if kind is Kind.QUANTIZER else 0
        result = func(*args, **kwargs)
        if operator in ("set", "copy") and isinstance(operands[0], Tensor):
            self._writers[operands[0].data_ptr()] = running_modules()[-1]
        outputs = _tensors(operands[0] if operator == "setitem" else result)
        if not inputs:
            self._constants.update({id(t): t for t in outputs})
            if kind is Kind.QUANTIZER:
                self._rounded_constants.add(id(result))
        elif outputs and not (operator in _CONVERSIONS and result is operands[0]):
            if not all(output.is_floating_point() for output in outputs):
                node.kind = Kind.OTHER
            for maker in inputs:
                maker.users.append(node)
            self._data.update({id(t): (t, node) for t in outputs})
            self.nodes.append(node)
            if site is not None:
                self.places[node] = site, outputs[0].device
        return result

    def _is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._constants and id(tensor) not in self._data

    def _maker(self, tensor: Tensor) -> Node:
        return self._data.setdefault(id(tensor), (tensor, Node("", Kind.OTHER)))[1]

    def _describe_weight(self, node: Node, call: LayerCall) -> None:
        weight = call.weight
        is_plain = len(node.inputs) == 1 and not self._is_constant(call.x)
        is_batched = node.kind is Kind.LINEAR and weight.ndim > 2
        if not is_plain or weight.ndim < 2 or not weight.numel() or is_batched:
            node.kind = Kind.OTHER  # such as a convolution with a computed weight
            return
        channels = call.x.shape[1 - weight.ndim] if node.kind in LAYERS else 0
        node.weight = Weight(
            output_channels=weight.shape[call.axis],
            input_channels=channels,
            groups=max(channels // weight.shape[1 - call.axis], 1),
            is_rounded=id(weight) in self._rounded_constants,
            takes_bias=call.takes_bias,
        )
        if (writer := self._writers.get(weight.data_ptr())) is not None:
            self.weight_writers.append(writer)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

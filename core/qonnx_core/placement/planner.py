"""From a graph and rules to a `Plan`, whose numbers are still to be calibrated."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

import numpy as np

from qonnx_core.errors import QonnxError
from qonnx_core.placement.channel_groups import add_channel_groups
from qonnx_core.placement.demand import Demand, tail_of
from qonnx_core.placement.graph import LAYERS, Kind, Node
from qonnx_core.placement.options import Options
from qonnx_core.placement.plan import Plan, PlannedActivation, PlannedLayer, Quantizer
from qonnx_core.placement.rules import Rule, complete_rules, is_ternary


class Placement:
    """A plan, and where in the graph each of its parts stands, by the key of a node."""

    def __init__(self, nodes: list[Node], options: Options) -> None:
        self.nodes, self.options = nodes, options
        self.rules = complete_rules(nodes, options.default_rule, options.rules, options.target)
        self._place(apart=())
        if options.smoothing and (apart := self._depthwise_on_plain_sums()):
            self._place(apart)
        self._choose_rounding()

    def _depthwise_on_plain_sums(self) -> set[Node]:
        """Those that read a residual sum with one range for all channels, as in ConvNeXt.

        A few of its channels grow far beyond the rest. So it stays in float, and each such layer
        rounds it by itself, with a range for each channel.
        """
        return {
            node
            for node in self.rules
            if node.weight and node.weight.is_depthwise and _is_residual_sum(node.inputs[0])
            if (layer := self.layers.get(node.key))
            if layer.planned_sources and layer.smoothing is None
        }

    def _place(self, apart: Collection[Node]) -> None:
        self._demand = Demand(
            self.nodes,
            self.rules,
            apart,
            self.options.target.rounds_every_result,
            self.options.attention == "integer",
        )
        self.inputs, self.outputs = self._demand.inputs, self._demand.outputs
        self.layers: dict[Hashable, PlannedLayer] = {}
        self.plan = Plan([*self.inputs.values(), *self.outputs.values()], [], [])
        for activation in self.plan.activations:
            self._complete(activation)
        for node, rule in self.rules.items():
            if rule.mode != "float":
                self._add_layer(node, rule)
        self._tie_weights()
        self.plan.layers += self.layers.values()
        roles: dict[str, Mapping[Hashable, Quantizer]]
        roles = {"input": self.inputs, "output": self.outputs, "layer": self.layers}
        for role, quantizers in roles.items():
            for key, quantizer in quantizers.items():
                quantizer.name = role, key
        if self.options.smoothing:
            self._add_channel_groups(self.nodes)

    def _complete(self, activation: PlannedActivation) -> None:
        low, high = activation.bounds.tolist()
        zero = low / (high - low) * activation.max_code
        if activation.is_pinned and abs(zero - round(zero)) > max(1e-3, 1e-7 * abs(zero)):
            raise QonnxError(
                f"With the input_range ({low:g}, {high:g}), zero is not one of the "
                f"{2**activation.bits} levels, as integer kernels need. Shift the inputs, or leave "
                "the range to calibration."
            )
        target = self.options.target
        activation.is_symmetric = target.needs_symmetric_codes
        if activation.bits == 8 and not activation.is_pinned and target.needs_reduced_range():
            activation.reduced_code = 255

    def _add_layer(self, node: Node, rule: Rule) -> None:
        options, weight = self.options, node.weight
        assert weight is not None
        input_bits = 0 if rule.mode == "weight_only" else rule.activation_bits or 8
        options.target.require_layer(
            rule.weight_bits or 8, input_bits, rule.mode == "dynamic", rule.input_range is not None
        )
        bits = 0 if weight.is_rounded else rule.weight_bits or 8
        layer = self.layers.setdefault(node.key, PlannedLayer(node.scope, int(bits)))
        layer.group_size, layer.is_observed = rule.group_size or 0, node.is_observed
        layer.dynamic_code = 2**input_bits - 1 if rule.mode == "dynamic" else 0
        layer.is_blockwise = rule.mode == "blockwise"
        layer.needs_zero = is_ternary(bits) or (options.target.needs_a_zero_weight and bits > 1)
        layer.sources = self._demand.sources[node.key]
        if layer.sources and (result := self.outputs.get(tail_of(node).key)):
            layer.results.append(result)

        is_exposed = options.target.needs_reduced_range(rule.mode == "precise")
        is_exposed &= not weight.is_depthwise and not layer.group_size
        if is_exposed and bits == 8 and 128 < layer.max_input_code <= 255:
            layer.saturating_code = layer.max_input_code
        if not node.is_observed:
            return
        # A layer that is called twice may be given codes at one call, and floats at the other.
        if own := self.inputs.get(node.key):
            own.reader = layer
        is_own = layer.dynamic_code or (own and not own.is_pinned and set(layer.sources) == {own})
        can_smooth = weight.groups == 1 and (node.kind is Kind.LINEAR or rule.mode == "precise")
        can_smooth |= weight.is_depthwise and rule.mode == "static"
        if options.smoothing and can_smooth and bits and is_own:
            layer.smoothing = np.ones(weight.input_channels, np.float32)
        if options.bias_correction and bits and weight.takes_bias and node.kind in LAYERS:
            layer.bias = np.zeros(weight.output_channels, np.float32)

    def _tie_weights(self) -> None:
        """An embedding follows its tied head, unless a rule gives it other bits."""
        readers: dict[Hashable, dict[Hashable, Node]] = defaultdict(dict)
        for node in self.rules:
            assert node.weight is not None
            readers[node.weight.identity][node.key] = node
        for nodes in (list(found.values()) for found in readers.values() if len(found) > 1):
            head = next((node for node in nodes if node.kind is Kind.LINEAR), None)
            for node in (node for node in nodes if node.key in self.layers):
                layer = self.layers[node.key]
                layer.shares_weight = True
                # Each would get its own factors, and so the file a copy for each.
                if sum(each.kind in LAYERS for each in nodes) > 1:
                    layer.smoothing = None
                if head is None or node.kind is not Kind.WEIGHT_ONLY:
                    continue
                asked = self.options.rules.get(node.scope, Rule())
                if (leader := self.layers.get(head.key)) is None:
                    if asked.mode is None:
                        del self.layers[node.key]
                elif asked.weight_bits in (None, leader.weight_bits) and asked.group_size in (
                    None,
                    leader.group_size,
                ):
                    layer.tied_to, layer.needs_zero = leader, leader.needs_zero
                    layer.weight_bits, layer.group_size = leader.weight_bits, leader.group_size

    def _add_channel_groups(self, nodes: list[Node]) -> None:
        scalable = {
            node.key: layer
            for node, rule in self.rules.items()
            if rule.mode == "static" and rule.input_range is None
            if 0 < (layer := self.layers[node.key]).weight_bits <= 8 and layer.smoothing is None
            if layer.planned_sources and layer.max_input_code <= 255
        }
        self.plan.channel_groups += add_channel_groups(nodes, self.outputs, scalable)

    def _choose_rounding(self) -> None:
        """One layer below 8 bits is reason enough for all to make up for its error."""
        rounding = self.options.rounding
        if rounding == "auto" and self.plan.has_low_bits:
            rounding = "gptq"
        elif rounding == "auto" and self.options.is_distributed:
            rounding = "nearest"
        for node in self.rules:
            layer = self.layers.get(node.key)
            if layer and layer.is_observed and node.kind in LAYERS and 0 < layer.weight_bits <= 8:
                # At 8 bits in groups, its input's rounding leaves GPTQ nothing to gain.
                is_fine = rounding == "auto" and layer.is_blockwise
                layer.rounding = "nearest" if layer.shares_weight or is_fine else rounding


def _is_residual_sum(node: Node) -> bool:
    while node.kind is Kind.MOVE:
        node = node.inputs[0]
    return node.operator == "Add" and len(node.inputs) == 2

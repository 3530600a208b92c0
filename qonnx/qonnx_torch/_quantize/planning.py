"""Watch the model run, and write each module's recipe, with its tensors still uncalibrated."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.targets.target import Target
from qonnx_torch._layers.pact import PACT
from qonnx_torch._quantize import state
from qonnx_torch._quantize.batches import Batches
from qonnx_torch._quantize.dataflow import Call, Dataflow, beyond_a_layer
from qonnx_torch._quantize.methods import MethodFinder
from qonnx_torch._quantize.operators import LAYERS, WITH_WEIGHT, Kind
from qonnx_torch._quantize.placement import Activation, Placement
from qonnx_torch._quantize.rules import Rule
from qonnx_torch._quantize.wrapper import wrap_method
from qonnx_torch._support.copying import describe_module
from qonnx_torch._support.example_inputs import remember_inputs


@dataclass(frozen=True)
class Options:
    default: Rule
    # By the id of a module.
    rules: dict[int, Rule]
    learn_ranges: bool | None
    smoothing: bool
    bias_correction: bool
    target: Target


def plan(model: nn.Module, batches: Batches, options: Options) -> None:
    for path, module in model.named_modules():
        if isinstance(module, PACT):
            description = describe_module(path, module)
            options.target.require_activation(description, module.bits, module.signed)
    methods = MethodFinder(model)
    with model.register_forward_pre_hook(remember_inputs, with_kwargs=True):
        batches.run_first(methods)
    for module, name in methods.found.values():
        if name != "forward":
            wrap_method(module, name)
            _recipe(module)["methods"].append(name)

    dataflow = Dataflow(model)
    batches.run_first(dataflow)
    placement = Placement(dataflow.calls, _rules_of_layers(dataflow.calls, options))
    if not placement.layers:
        raise QonnxError(
            f"{type(model).__name__} called no Conv or Linear layer on the first batch that the "
            "rules allow, so there is nothing to quantize. Check them, the batches and `forward`."
        )
    for site in dataflow.sites:
        _recipe(site.module)["sites"][site.key] = {}
    for module in dataflow.weight_writers:
        _recipe(module)["writes_weights"] = True
    with torch.inference_mode(False):
        _Writer(model, placement, options).write(dataflow.calls)


def _recipe(module: nn.Module) -> state.Recipe:
    return vars(module)[state.RECIPE]


def _rules_of_layers(calls: list[Call], options: Options) -> dict[Call, Rule]:
    inner = beyond_a_layer(calls, "inputs") & beyond_a_layer(calls[::-1], "users")
    default, rules = options.default, {}
    outer = Rule(
        weight_bits=max(default.weight_bits or 8, 8),
        activation_bits=max(default.activation_bits or 8, 8),
    )
    for call in calls:
        if call.kind not in WITH_WEIGHT:
            continue
        rule = default if call in inner or call.kind is Kind.STORED else default._with(outer)
        rule = rule._with(options.rules.get(call.identity[0], Rule()))
        if call.kind is Kind.STORED and rule.mode != "weight_only":
            continue
        if rule.mode == "dynamic" and (rule.activation_bits or 8) > 8:
            raise QonnxError("A dynamic layer takes at most 8 activation bits. Lower them.")
        if rule.mode != "float":
            _require_expressible(rule, options.target)
        rules[call] = rule
    return rules


def _require_expressible(rule: Rule, target: Target) -> None:
    input_bits = 0 if rule.mode == "weight_only" else rule.activation_bits or 8
    is_dynamic, has_fixed_range = rule.mode == "dynamic", rule.input_range is not None
    target.require_layer(rule.weight_bits or 8, input_bits, is_dynamic, has_fixed_range)


class _Writer:
    def __init__(self, model: nn.Module, placement: Placement, options: Options) -> None:
        self._placement, self._options = placement, options
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._addresses: dict[Activation, list[str]] = {}

    def write(self, calls: list[Call]) -> None:
        """Entries are named by operator, and numbered in the order of the calls."""
        placement, counts, layers = self._placement, Counter[tuple[int, str]](), []
        for call in calls:
            if call.site is None:
                continue
            identity, module = call.identity, call.site.module
            steps = _recipe(module)["sites"][call.site.key]
            if steps or not (identity in placement.layers or identity in placement.outputs):
                continue
            number = counts[identity[0], call.operator]
            counts[identity[0], call.operator] += 1
            name = f"{call.operator}_{number}" if number else call.operator
            if activation := placement.inputs.get(identity):
                steps["input"] = self._activation(call, module, f"{name}_input", activation)
            if activation := placement.outputs.get(identity):
                steps["output"] = self._activation(call, module, name, activation)
            if identity in placement.layers:
                steps["layer"] = name
                layers.append((call, module, steps))
        for call, module, steps in layers:
            self._layer(call, module, steps)

    def _activation(self, call: Call, module: nn.Module, name: str, activation: Activation) -> str:
        learn, top, pinned = self._options.learn_ranges, 2**activation.bits - 1, activation.pinned
        if pinned and abs((zero := pinned[0] / (pinned[1] - pinned[0]) * top) - round(zero)) > 1e-3:
            raise QonnxError(
                f"With the input_range {pinned}, zero is not one of the {top + 1} levels, as "
                "integer kernels need. Shift the inputs, or leave the range to calibration."
            )
        _recipe(module)["activations"][name] = state.Activation(
            bits=activation.bits,
            is_learned=not pinned and (activation.bits < 8 if learn is None else learn),
            is_frozen=False,
            is_pinned=pinned is not None,
            positive_only=activation.positive_only,
            is_symmetric=self._options.target.needs_symmetric_codes(),
        )
        bounds = torch.tensor(pinned or (0, 1), dtype=torch.float32, device=call.device)
        state.add_tensor(module, name, "range", bounds)
        if activation.bits == 8 and not pinned and self._options.target.needs_reduced_range():
            state.add_tensor(module, name, "top", bounds.new_tensor(top))
        self._addresses[activation] = [self._paths[id(module)], name]
        return name

    def _layer(self, call: Call, module: nn.Module, steps: state.Steps) -> None:
        placed, name = self._placement.layers[call.identity], steps["layer"]
        rule, results = placed.rule, (self._placement.outputs.get(t.identity) for t in placed.tails)
        bits = 0 if call.has_rounded_weight else rule.weight_bits or 8
        top = 2 ** (rule.activation_bits or 8) - 1
        _recipe(module)["layers"][name] = state.Layer(
            weight_bits=bits,
            dynamic_top=top if rule.mode == "dynamic" else 0,
            sources=[
                self._addresses[s] if isinstance(s, Activation) else s for s in placed.sources
            ],
            results=[self._addresses[result] for result in results if result],
        )
        # A dynamic quantizer can give one code more than its range has.
        tops = [s if isinstance(s, int) else 2**s.bits - 1 for s in placed.sources]
        top = min(top + 1, 255) if rule.mode == "dynamic" else max(tops, default=0)
        can_saturate = self._options.target.needs_reduced_range(rule.mode == "precise")
        if can_saturate and bits == 8 and 128 < top <= 255 and not call.is_depthwise:
            state.add_tensor(module, name, "headroom", torch.tensor(float(top), device=call.device))
        # A shared layer may be given codes at one call, and floats at another.
        own = self._placement.inputs.get(call.identity)
        is_own = rule.mode == "dynamic" or (own and not own.pinned and set(placed.sources) == {own})
        can_smooth = call.width and (call.kind is Kind.LINEAR or rule.mode == "precise")
        if self._options.smoothing and can_smooth and bits and is_own:
            state.add_tensor(module, name, "smoothing", torch.ones(call.width, device=call.device))
        if self._options.bias_correction and bits and call.bias_size and call.kind in LAYERS:
            state.add_tensor(module, name, "bias", torch.zeros(call.bias_size, device=call.device))

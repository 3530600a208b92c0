"""From a float model to a calibrated one: observe, decide, measure and, if need be, raise."""

from collections.abc import Callable, Mapping

from qonnx_core.algorithms.bias_correction import correct_for_activations, correct_for_weight
from qonnx_core.algorithms.channel_factors import level_channels
from qonnx_core.algorithms.gptq import round_alone, round_in_sequence
from qonnx_core.algorithms.layer_noise import LayerNoise
from qonnx_core.algorithms.mixed_precision import Attempt, Goal, raise_precision
from qonnx_core.algorithms.ranges import choose_ranges
from qonnx_core.algorithms.reduced_range import reduce_ranges
from qonnx_core.algorithms.report import Report
from qonnx_core.algorithms.runner import Runner
from qonnx_core.algorithms.sqnr import Outputs, compare
from qonnx_core.algorithms.statistics import Statistics
from qonnx_core.placement.options import Options
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule

# Puts quantizers into a fresh copy of the model, with these rules by scope after the user's.
Place = Callable[[Mapping[str, Rule]], tuple[Placement, Runner]]


def quantize_model(place: Place, options: Options, float_model: object) -> Report:
    """`float_model` is for the options' metric."""
    goal, seen, exact = Goal(options, float_model), Statistics(), list[Outputs]()

    def attempt(raised: Mapping[str, Rule]) -> Attempt:
        placement, runner = place(raised)
        calibrate_plan(runner, options, seen)
        batches = runner.data.to_measure
        exact[:] = exact or runner.outputs(batches, in_float=True)
        errors = compare(runner.outputs(runner.data.shown(batches, "Measuring")), exact)
        return Attempt(placement, runner, dict(raised), errors)

    kept = raise_precision(first := attempt({}), attempt, goal)
    return Report(
        kept.runner, kept.errors, options, kept.raised, first.placement, goal.missed(kept)
    )


def calibrate_plan(runner: Runner, options: Options, seen: Statistics) -> None:
    """Fill in all the plan's numbers."""
    plan = runner.plan
    seen.observe(runner)
    layers = {each: seen.layers[each.name] for each in plan.layers if each.name in seen.layers}
    heads = {layer.tied_to for layer in plan.layers}
    noise = {x: LayerNoise(x, own, x in heads) for x, own in layers.items() if x.weight_bits}
    # Each step needs the ones before it: factors change the tensors that the weights' bounds and
    # the ranges are for, and a bias makes up for the weight as it is finally rounded.
    level_channels(plan, seen, noise)
    reduce_ranges(plan, seen, noise)
    calibrate_ranges(runner, options, seen)
    for layer in runner.data.shown(layers, "Rounding weights"):
        if layer.rounding == "auto":
            layer.fitted = round_alone(layer, layers[layer])
        if layer.bias is not None:
            correct_for_weight(layer, layers[layer])
    runner.store()
    round_in_sequence(runner)
    correct_for_activations(runner)
    runner.store()


def calibrate_ranges(runner: Runner, options: Options, seen: Statistics) -> None:
    histograms = {} if options.ranges == "min_max" else seen.histograms(runner)
    choose_ranges(runner.plan, seen, histograms, options)

"""From a float model to a calibrated one: observe, decide, measure and, if need be, raise."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from qonnx_core.algorithms.bias_correction import correct_for_errors, correct_for_weight
from qonnx_core.algorithms.channel_factors import level_channels
from qonnx_core.algorithms.gptq import round_alone, round_to_float_results
from qonnx_core.algorithms.layer_noise import LayerNoise
from qonnx_core.algorithms.ranges import choose_ranges
from qonnx_core.algorithms.reduced_range import reduce_ranges
from qonnx_core.algorithms.static_ranges import needs_blocks
from qonnx_core.calibration.goal import Attempt, Goal
from qonnx_core.calibration.mixed_precision import raise_precision
from qonnx_core.calibration.observation import Observations, paired_moments
from qonnx_core.calibration.report import Report
from qonnx_core.calibration.runner import Runner
from qonnx_core.calibration.sqnr import Outputs, compare
from qonnx_core.placement.matched_rules import MatchedRule, ineffective_rules
from qonnx_core.placement.options import Options
from qonnx_core.placement.plan import PlannedActivation
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule

# Puts quantizers into a fresh copy of the model, with these rules by scope after the user's.
Place = Callable[[Options, Mapping[str, Rule]], tuple[Placement, Runner]]


def quantize_model(
    place: Place, options: Options, rules: list[MatchedRule], float_model: object
) -> Report:
    """`rules` are the user's, and `float_model` is for the options' metric."""
    goal, seen, exact = Goal(options, float_model), Observations(), list[Outputs]()

    def attempt(raised: Mapping[str, Rule]) -> Attempt:
        nonlocal options
        placement, runner = place(options, raised)
        if not raised:
            seen.observe(runner)
            if needs_blocks(placement, seen):
                options = replace(options, is_blockwise=True)
                placement, runner = place(options, raised)
        calibrate_plan(runner, options, seen)
        batches = runner.data.to_measure
        exact[:] = exact or runner.outputs(batches, in_float=True)
        errors = compare(runner.outputs(runner.data.shown(batches, "Measuring")), exact)
        return Attempt(placement, runner, dict(raised), errors)

    kept = raise_precision(first := attempt({}), attempt, goal)
    notes = list(ineffective_rules(rules, first.placement))
    return Report(kept.runner, kept.errors, options, kept.raised, notes, goal.missed(kept))


def calibrate_plan(runner: Runner, options: Options, seen: Observations) -> None:
    """Fill in all the plan's numbers."""
    plan = runner.plan
    seen.observe(runner)
    layers = {each: seen.layers[each.name] for each in plan.layers if each.name in seen.layers}
    heads = {layer.tied_to for layer in plan.layers}
    noise = {x: LayerNoise(x, own, x in heads) for x, own in layers.items() if x.weight_bits}
    # Each step needs the ones before it: factors change the tensors that the weights' bounds and
    # the ranges are for, and a bias makes up for the weight as it is finally rounded.
    expected_peaks = level_channels(plan, seen, noise)
    reduce_ranges(plan, seen, noise)
    calibrate_ranges(runner, options, seen, expected_peaks)
    for layer in runner.data.shown(layers, "Rounding weights"):
        if layer.rounding == "auto":
            layer.fitted = round_alone(layer, layers[layer])
        if layer.bias is not None:
            correct_for_weight(layer, layers[layer])
    runner.store()
    if in_sequence := [layer for layer in plan.layers if layer.is_rounded_in_sequence]:
        for layer, count, calls in runner.in_sequence(in_sequence):
            if moments := paired_moments(calls, count):
                round_to_float_results(layer, moments)
    elif plan.has_ranges_around_swishes:
        _correct_for_activations(runner)
    runner.store()


def calibrate_ranges(
    runner: Runner,
    options: Options,
    seen: Observations,
    expected_peaks: Mapping[PlannedActivation, np.ndarray],
) -> None:
    histograms = {} if options.ranges == "min_max" else seen.histograms(runner)
    choose_ranges(runner.plan, seen, histograms, expected_peaks, options)


def _correct_for_activations(runner: Runner) -> None:
    """A swish or a gate can leave a channel within one step, where it always rounds the same way.

    That shows only as the model runs. Other models lose by it: their mean errors come from a few
    active pixels, and a bias would spread them over all.
    """
    if layers := [layer for layer in runner.plan.layers if layer.bias is not None]:
        batches = runner.data.shown(runner.few_samples(24, pieces=12), "Correcting biases")
        found = list(runner.mean_errors(batches))
        for layer in layers:
            errors = [each[layer] for each in found if layer in each]
            correct_for_errors(layer, np.array(errors, np.float64))

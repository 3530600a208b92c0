"""`quantize` and `calibrate`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from qonnx_core.arguments import check_integer
from qonnx_core.placement.planner import PlacementOptions
from qonnx_core.placement.rules import Rule
from qonnx_core.targets.registry import strictest
from qonnx_torch._quantize.calibration.batches import Batches, Forward
from qonnx_torch._quantize.calibration.planning import place_quantizers
from qonnx_torch._quantize.calibration.ranges import (
    Ranges,
    check_method,
    in_eval_mode,
    run_calibration,
    snapshot,
)
from qonnx_torch._quantize.calibration.rules import Rules, by_scope, match_rules
from qonnx_torch._quantize.calibration.summary import summarize
from qonnx_torch._quantize.checkpoint import make_root
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.methods import MethodFinder
from qonnx_torch._quantize.wrapper import float_copy, wrap_method
from qonnx_torch._support.copying import Model
from qonnx_torch._support.example_inputs import remember_inputs


def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    weight_bits: int = 8,
    activation_bits: int = 8,
    rules: Rules | None = None,
    target: str | Sequence[str] = "onnxruntime",
    ranges: Ranges = "least_error",
    percentile: float = 99.99,
    smoothing: bool = True,
    bias_correction: bool = True,
    learn_ranges: bool | None = None,
    forward: Forward | None = None,
    verbose: bool = True,
) -> Model:
    """A calibrated, trainable copy of `model`, of the same class, that rounds as its file will.

    Args:
        model: A float model. It is not changed.
        batches: Typical inputs, read once. Each is a tensor, a tuple of positional arguments or
            a dict of keywords.
        weight_bits: From 2 to 16. The first and last layers keep at least 8, unless a rule says
            otherwise.
        activation_bits: Likewise, for the layers' inputs. Other activations keep 8.
        rules: From a module's name, a glob or a type to a `Rule`, or to a mode such as "float".
            Later ones win.
        target: The runtime that the model will be exported for, or a list of them: "onnxruntime"
            (any CPU), "vnni", "arm", "cuda", "openvino", "openvino-vnni" or "tensorrt".
        ranges: "least_error", "min_max" or "percentile".
        percentile: The share of values, in percent, that each bound then keeps.
        smoothing: Move outliers from a Linear's input into its weight, where that errs less.
        bias_correction: Give each layer's channels the means that they have in float.
        learn_ranges: Make the ranges parameters. By default those below 8 bits are.
        forward: How to call the model on any other kind of batch, such as
            `lambda model, batch: model(batch[0])`.
        verbose: Show progress, and print a summary.
    """
    default = Rule(
        weight_bits=check_integer("weight_bits", weight_bits, 2, 16),
        activation_bits=check_integer("activation_bits", activation_bits, 2, 16),
        mode="static",
    )
    check_method(ranges, percentile)
    limits = strictest(target)
    qmodel = float_copy(model)
    scopes = by_scope(match_rules(qmodel, rules))
    options = PlacementOptions(default, limits, scopes, smoothing, bias_correction)
    feed = Batches(qmodel, batches, forward, verbose)
    with in_eval_mode(qmodel):
        _wrap_other_methods(qmodel, feed)
        place_quantizers(qmodel, feed, options, learn_ranges)
        run_calibration(qmodel, feed, ranges, percentile)
    make_root(qmodel)
    if verbose:
        print(summarize(qmodel, feed.count))
    return qmodel


def _wrap_other_methods(model: nn.Module, batches: Batches) -> None:
    methods = MethodFinder(model)
    with model.register_forward_pre_hook(remember_inputs, with_kwargs=True):
        batches.run_first(methods)
    for module, name in methods.found.values():
        if name != "forward":
            wrap_method(module, name)
            vars(module)[state.RECIPE]["methods"].append(name)


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    ranges: Ranges = "least_error",
    percentile: float = 99.99,
    forward: Forward | None = None,
    verbose: bool = True,
) -> None:
    """Calibrate a model from `quantize` again, in place. If that fails, it stays as it was.

    The arguments are those of `quantize`. Given a `DistributedDataParallel`, every process has
    to call this, and all get the results of the first.
    """
    check_method(ranges, percentile)
    root = state.root_of(model)
    feed, before = Batches(root, batches, forward, verbose), snapshot(root)
    try:
        with in_eval_mode(root):
            run_calibration(root, feed, ranges, percentile)
    except BaseException:
        root.load_state_dict(before, strict=False)
        raise
    if isinstance(model, nn.parallel.DistributedDataParallel):
        shared = [{name: tensor.cpu() for name, tensor in snapshot(root).items()}]
        torch.distributed.broadcast_object_list(shared, group=model.process_group, group_src=0)
        root.load_state_dict(shared[0], strict=False)

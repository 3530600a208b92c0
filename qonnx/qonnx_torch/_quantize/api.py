"""`quantize` and `calibrate`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from qonnx_core.arguments import check_integer
from qonnx_core.targets.registry import strictest
from qonnx_torch._quantize import state
from qonnx_torch._quantize.batches import Batches, Forward
from qonnx_torch._quantize.calibration import (
    Ranges,
    check_method,
    in_eval_mode,
    run_calibration,
    snapshot,
)
from qonnx_torch._quantize.checkpoint import make_root
from qonnx_torch._quantize.planning import Options, plan
from qonnx_torch._quantize.rules import Rule, Rules, resolve
from qonnx_torch._quantize.summary import summarize
from qonnx_torch._quantize.wrapper import float_copy
from qonnx_torch._support.copying import Model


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
    options = Options(
        default, resolve(qmodel, rules), learn_ranges, smoothing, bias_correction, limits
    )
    feed = Batches(qmodel, batches, forward, verbose)
    with in_eval_mode(qmodel):
        plan(qmodel, feed, options)
        run_calibration(qmodel, feed, ranges, percentile)
    make_root(qmodel)
    if verbose:
        print(summarize(qmodel, feed.count))
    return qmodel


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

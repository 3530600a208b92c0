"""`quantize` and `calibrate`."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from qonnx_core.algorithms.accuracy import Budget, Metric, keep_accuracy, ruin_warning
from qonnx_core.algorithms.calibration import Calibration, CalibrationOptions, Ranges
from qonnx_core.algorithms.pipeline import run_algorithms
from qonnx_core.algorithms.ranges import choose_ranges
from qonnx_core.errors import QonnxError, warn
from qonnx_core.placement.matched_rules import by_scope, ineffective_rules
from qonnx_core.placement.plan import WeightRounding
from qonnx_core.placement.planner import PlacementOptions
from qonnx_core.placement.rules import default_rule
from qonnx_core.targets.registry import strictest
from qonnx_torch._quantize.attempts import Attempts
from qonnx_torch._quantize.calibration.batches import Batches, Forward, in_eval_mode
from qonnx_torch._quantize.calibration.rules import Rules, match_rules
from qonnx_torch._quantize.calibration.runner import ModelRunner
from qonnx_torch._quantize.calibration.summary import summarize
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._support.copying import Model, private_copy
from qonnx_torch._support.exclusive import one_thread_at_a_time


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
    rounding: WeightRounding = "auto",
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    learn_ranges: bool | None = None,
    forward: Forward | None = None,
    verbose: bool = True,
) -> Model:
    """A calibrated, trainable copy of `model`, of the same class, that rounds as its file will.

    This is post-training quantization (PTQ), and the start for quantization-aware training. It
    measures the result against float, and warns if that is ruined.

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
        ranges: "least_error" (MSE calibration), "min_max" or "percentile".
        percentile: The share of values, in percent, that each bound then keeps.
        smoothing: Move outlier channels from activations into weights, where that errs less:
            SmoothQuant for a Linear, and equalization in a convolutional net.
        bias_correction: Give each layer's channels the means that they have in float.
        rounding: "gptq" rounds each weight so as to make up for the errors before it, and
            "nearest" does not. "auto" is GPTQ below 8 bits, and at 8 if a trial shows a gain.
        min_sqnr: The SQNR in dB that each output has to reach. The fewest, cheapest layers get
            more precision for it. Without a budget, only a ruined 8-bit model is treated so.
        metric: For a budget of your own: a function from a model to a score. Higher is better.
        max_drop: How far that score may fall below the float model's.
        learn_ranges: Make the ranges parameters. By default those below 8 bits are.
        forward: How to call the model on any other kind of batch, such as
            `lambda model, batch: model(batch[0])`.
        verbose: Show progress, and print a summary.
    """
    default = default_rule(weight_bits, activation_bits)
    if not isinstance(model, nn.Module):
        raise QonnxError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    budget = Budget(min_sqnr, _in_eval_mode(metric) if callable(metric) else metric, max_drop)
    matched = match_rules(model, rules)
    # Processes that see other data still have to end with the same tensors, to share them.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    scopes, calibration = by_scope(matched, {}), CalibrationOptions(ranges, percentile)
    placement = PlacementOptions(
        default, strictest(target), scopes, smoothing, bias_correction, rounding, is_alone
    )
    feed = Batches(batches, forward, verbose)
    attempts = Attempts(model, feed, placement, calibration, learn_ranges)
    with one_thread_at_a_time():
        first, count = attempts({}), feed.count
        reference: nn.Module = model if metric is None else private_copy(model)
        attempt, warning = keep_accuracy(first, attempts, budget, reference, may_rescue=is_alone)
    warnings = [
        *ineffective_rules(matched, first.placement),
        *cast(ModelRunner, attempt.calibration.runner).crushed_parts(),
        *filter(None, [warning]),
    ]
    if verbose:
        print(summarize(attempt, count if attempt is first else len(feed.sample), warnings))
    for text in warnings:
        warn(text, stacklevel=2)
    return cast(Model, attempt.model)


def _in_eval_mode(metric: Metric) -> Metric:
    def wrapped(model: nn.Module) -> float:
        with in_eval_mode(model), torch.no_grad():
            return metric(model)

    return wrapped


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

    Weights that were trained from GPTQ's rounding keep it, and only the ranges are set anew. The
    arguments are those of `quantize`. Given a `DistributedDataParallel`, every process has
    to call this, and all get the results of the first.
    """
    options, root = CalibrationOptions(ranges, percentile), state.root_of(model)
    runner, before = ModelRunner(root, Batches(batches, forward, verbose)), _snapshot(root)
    calibration = Calibration(runner, options)
    entries = (entry for *_, recipe in state.recipes(root) for entry in recipe["layers"].values())
    try:
        with one_thread_at_a_time():
            if any(entry.get("is_trained") for entry in entries):
                choose_ranges(calibration)
                runner.store()
                warnings = list(runner.crushed_parts())
            else:
                runner.stored.reset()
                run_algorithms(calibration)
                warnings = [*runner.crushed_parts(), *filter(None, [ruin_warning(calibration)])]
    except BaseException:
        root.load_state_dict(before, strict=False)
        raise
    if isinstance(model, nn.parallel.DistributedDataParallel):
        shared = [{name: tensor.cpu() for name, tensor in _snapshot(root).items()}]
        torch.distributed.broadcast_object_list(shared, group=model.process_group, group_src=0)
        root.load_state_dict(shared[0], strict=False)
    for text in warnings:
        warn(text, stacklevel=2)


def _snapshot(model: nn.Module) -> dict[str, Tensor]:
    """A copy of the entries of the `state_dict` that calibration changes."""
    own = model.state_dict().items()
    return {k: v.clone() for k, v in own if k.rpartition(".")[2].startswith(state.PREFIX)}

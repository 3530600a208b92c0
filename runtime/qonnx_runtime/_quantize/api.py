"""`quantize_onnx`."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import onnx
import onnx_ir as ir

from qonnx_core.calibration.pipeline import quantize_model
from qonnx_core.calibration.report import Report
from qonnx_core.errors import QonnxError, warn
from qonnx_core.formats import saving
from qonnx_core.formats.external_data import weight_bytes
from qonnx_core.formats.inputs import files_read
from qonnx_core.formats.loading import ModelSource, load_model
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.placement.matched_rules import as_rules, by_scope, ineffective_rules
from qonnx_core.placement.options import Attention, Options, Ranges
from qonnx_core.placement.plan import WeightRounding
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule, checked_bits
from qonnx_core.targets.registry import target_named
from qonnx_core.text import wrapped
from qonnx_runtime._gains import measure_gains
from qonnx_runtime._quantize.batches import (
    Batches,
    Feeds,
    in_fixed_shapes,
    made_up_example,
    read_feeds,
    read_sequences,
)
from qonnx_runtime._quantize.opsets import FIRST_OPSET
from qonnx_runtime._quantize.outcome import QuantizeResult, summarize
from qonnx_runtime._quantize.pinning import Pins
from qonnx_runtime._quantize.preparation import clean, prepare
from qonnx_runtime._quantize.ranking import Ranking
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.rules import Rules, match_rules
from qonnx_runtime._quantize.runner import FileRunner
from qonnx_runtime._quantize.state import State
from qonnx_runtime._session.session import Session


def quantize_onnx(
    model: ModelSource,
    batches: str | os.PathLike[str] | Iterable[Any] | None = None,
    f: str | os.PathLike[str] | None = None,
    *,
    weight_bits: int | Literal["ternary"] = 8,
    activation_bits: int = 8,
    rules: Rules | None = None,
    target: str = "onnxruntime",
    ranges: Ranges = "least_error",
    percentile: float = 99.99,
    smoothing: bool = True,
    bias_correction: bool = True,
    rounding: WeightRounding = "auto",
    attention: Attention = "float",
    min_sqnr: float | None = None,
    metric: Callable[[Session], float] | None = None,
    max_drop: float | None = None,
    state: Mapping[str, str] | None = None,
    external_data: bool | None = None,
    verbose: bool = True,
) -> QuantizeResult:
    """Quantize a float ONNX model, with the placement and the algorithms of `quantize`.

    The result is checked layer by layer before it is saved. On any failure, a `QonnxError` is
    raised, and no file has changed.

    Args:
        model: The path of a float ONNX file, its bytes, or an `onnx.ModelProto`.
        batches: Typical inputs, read once: the path of an .npy file, an .npz file or a folder of
            them, or any iterable of arrays, of tuples of them or of dicts by name. Without
            any, layers round their inputs as they run, and the accuracy is not measured.
        f: The path to write. If None, the result is only returned.
        weight_bits: From 1 to 16, or "ternary". The first and last layers keep at least 8.
        activation_bits: Likewise, for the layers' inputs.
        rules: From a node's name, a glob or an operator to a `Rule`, or to a mode such as "float".
        target: The runtime that the file is for, as for `export_quantized`.
        ranges: "least_error" (MSE calibration), "min_max" or "percentile".
        percentile: The share of values, in percent, that each bound then keeps.
        smoothing: SmoothQuant for matrix products, and equalization for convolutions.
        bias_correction: Give each layer's channels the means that they have in float.
        rounding: "gptq", "nearest", or "auto" for GPTQ below 8 bits and wherever else it pays.
        attention: "integer" rounds its queries, keys and values to 8 bits too.
        min_sqnr: The SQNR in dB that each output has to reach.
        metric: For a budget of your own: from a `Session` to a score, where higher is better.
        max_drop: How far that score may fall below the float model's.
        state: From outputs to the inputs that they feed in the next step, with * for any text.
            Each batch is then one sequence: a list of its steps, without those inputs.
        external_data: Save the weights beside the file. By default only past 2 GB.
        verbose: Show progress, and print the summary.

    Returns:
        `.model`, `.path`, `.sqnr` for each output, `.size` and `.speedup` against the float file,
        the `.rules` that it added, `.in_float`, `.parity` and `.summary`.
    """
    if rounding == "learned":
        raise QonnxError('Learned rounding needs the gradients of a PyTorch model. Pass "gptq".')
    options = Options(
        weight_bits=checked_bits("weight_bits", weight_bits),
        activation_bits=activation_bits,
        target=target_named(target),
        ranges=ranges,
        percentile=percentile,
        smoothing=smoothing,
        bias_correction=bias_correction,
        rounding=rounding,
        attention=attention,
        min_sqnr=min_sqnr,
        metric=metric,
        max_drop=max_drop,
    )
    original = load_model(model)
    path, read = None if f is None else saving.as_output(f), files_read(model, batches)
    saving.check_outputs(saving.model_paths(path, external_data) if path else [], read)
    source, data, notes = _read(clean(original.clone()), batches, state, options, verbose)
    prepared, ranking = source.model, Ranking()
    matched = match_rules(prepared.graph, rules)
    options = dataclasses.replace(options, rules=by_scope(matched, {}))

    def place(options: Options, raised: Mapping[str, Rule]) -> tuple[Placement, FileRunner]:
        scopes = by_scope(match_rules(prepared.graph, as_rules(raised)), options.rules)
        placement = Placement(source.nodes, dataclasses.replace(options, rules=scopes))
        if not placement.layers:
            raise QonnxError(
                "The file has no Conv, Gemm or MatMul with a constant float weight that the rules "
                "allow. So there is nothing to quantize."
            )
        return placement, FileRunner(original, source, placement, data, ranking)

    if batches is None:
        placement, runner = place(options, {})
        report = Report(runner, {}, options, {}, list(ineffective_rules(matched, placement)))
        example = data.first[1] or None
    else:
        report = quantize_model(place, options, matched, Session(original) if metric else None)
        ((_, example),) = report.runner.few_samples(1, 1)
    file = cast(FileRunner, report.runner).file
    quantized, parity = file.released, file.check(example)
    inputs = example and [example[info.name] for info in describe_inputs(quantized)]
    gains = measure_gains(original, quantized, inputs or None)
    warnings = [*notes, *report.warnings, *gains.warnings(options.target)]
    in_float = source.left_in_float()
    summary = summarize(report, gains, in_float, warnings, path)
    summary += f"\n  {'target':12} {parity.on_target}" if parity.on_target else ""
    proto = _saved(quantized, path, external_data, read)
    parity = dataclasses.replace(parity, _files=read + files_read(path))
    if verbose:
        print(wrapped(summary))
    for text in warnings:
        warn(text, stacklevel=2)
    return QuantizeResult(
        proto,
        path,
        {name: error.sqnr for name, error in report.errors.items() if error.agreement is None},
        gains.size,
        gains.speedup,
        as_rules(report.raised),
        in_float,
        None if batches is None else report.is_accurate,
        parity,
        summary,
    )


def _read(
    model: ir.Model, batches: Any, links: Mapping[str, str] | None, options: Options, verbose: bool
) -> tuple[FloatGraph, Batches, list[str]]:
    """The float graph, its data, and any warning."""
    feeds: Iterator[Feeds]
    if batches is None:
        options.require_no_budget()
        feeds = iter([made_up_example(model) or {}])
    elif links is not None and links != {}:
        state = State(model, links)
        feeds = state.steps(read_sequences(batches, state.other_inputs))
    else:
        feeds = read_feeds(batches, describe_inputs(model))
    first = list(itertools.islice(feeds, 1))
    example = first[0] if first and first[0] else None
    if example and options.target.needs_fixed_shapes:
        feeds = in_fixed_shapes(model, itertools.chain(first, feeds), example, batches is None)
        (example,) = first = [next(feeds)]
    # What rounds as it runs needs no newer opset, and then a conversion could go unchecked.
    can_stay = example is None and options.target.rounds_as_it_runs
    prepared, obstacle = prepare(
        model, FIRST_OPSET if can_stay else options.target.default_opset, example
    )
    pins = Pins(prepared)
    is_counted = not links and not options.target.needs_fixed_shapes
    total = len(batches) if isinstance(batches, list | tuple) and is_counted else 0
    feeds = itertools.chain(first, feeds)
    data = Batches(pins.fed(feeds) if example else feeds, verbose, total)
    is_calibrated = batches is not None and not obstacle
    source = FloatGraph(prepared, data.first[1] if is_calibrated else None, pins)
    note = (
        f"The file keeps its opset, since {obstacle}. So its layers round their inputs as they run."
    )
    return source, data, [note] * bool(obstacle and batches is not None)


def _saved(
    model: ir.Model, path: Path | None, external_data: bool | None, read: tuple[Path, ...]
) -> onnx.ModelProto:
    is_huge = weight_bytes(model) > saving.LARGEST_WEIGHTS
    if path is None and (is_huge or external_data):
        raise QonnxError("The weights have to be saved beside a file. Pass its path as f.")
    if path is not None:
        saving.save({path: model}, inputs=read, external_data=external_data)
        if is_huge:
            return onnx.load(path, format="protobuf", load_external_data=False)
    return ir.to_proto(model)

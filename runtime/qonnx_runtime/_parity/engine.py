"""Run the checks of the parity contract on one file."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_runtime._errors import QonnxError
from qonnx_runtime._graph import constant
from qonnx_runtime._inputs import bind, describe_inputs
from qonnx_runtime._loading import ModelSource, inline_functions, load_model
from qonnx_runtime._manifest import Manifest, digest_constants
from qonnx_runtime._ort import run_once
from qonnx_runtime._parity.compare import OTHER_GRID, compare_codes, compare_output, compare_weight
from qonnx_runtime._parity.cuts import CutGraph, bias_slack
from qonnx_runtime._parity.record import Record
from qonnx_runtime._parity.report import LayerParity, ParityReport, Verdict
from qonnx_runtime._session import Session

Rows = list[tuple[ir.Value, LayerParity]]


def judge(source: ModelSource, record: Record) -> ParityReport:
    """Compare the file with the record, in a plain onnxruntime session and in `Session`."""
    model = load_model(source)
    inputs = bind(describe_inputs(model), record.inputs, {})
    manifest = Manifest.read(model)
    if manifest is None and (record.taps or record.weights):
        return _verdict_only(
            Verdict.INCONCLUSIVE,
            "the file lacks the metadata that ties its tensors to the model's quantizers; "
            "check it as export_quantized wrote it",
        )
    manifest = manifest or Manifest()
    try:
        return _judge(source, model, manifest, record, inputs)
    except QonnxError as error:
        return _verdict_only(Verdict.FAIL, str(error))


def _verdict_only(verdict: Verdict, finding: str) -> ParityReport:
    return ParityReport((), ((verdict, finding),))


def _judge(
    source: ModelSource,
    model: ir.Model,
    manifest: Manifest,
    record: Record,
    inputs: dict[str, np.ndarray],
) -> ParityReport:
    plain = list(run_once(model, inputs).values())
    inline_functions(model)
    values = ir.convenience.create_value_mapping(model.graph)
    outputs = list(model.graph.outputs)
    if mismatch := _structural_mismatch(manifest, record, values, len(outputs)):
        return _verdict_only(*mismatch)

    rows: Rows = []
    for weight in manifest.weights:
        stored = constant(values[weight.tensor])
        assert stored is not None
        rows.append(
            (values[weight.tensor], compare_weight(weight, stored, record.weights[weight.name]))
        )
    tensors = {entry.name: values[entry.tensor] for entry in manifest.activations}
    order = _execution_order(model.graph)
    edits = _edited_constants(model, manifest, {*dict(rows), *tensors.values(), *outputs})

    cut = CutGraph(model, tensors, inputs)
    free = cut.free_running_codes()
    if wrong := [name for name in free if free[name].shape != record.taps[name].codes.shape]:
        return ParityReport(tuple(compare_codes(n, free[n], record.taps[n], 0) for n in wrong))
    codes, results = cut.run({name: record.taps[name].codes for name in tensors})
    for entry in manifest.activations:
        tap, value = record.taps[entry.name], tensors[entry.name]
        slack = 0.0 if tap.grid is None else bias_slack(value, tap.grid.scale)
        row = compare_codes(entry.name, codes[entry.name], tap, slack)
        if entry.grid and tap.grid and not entry.grid.matches(tap.grid):
            row = replace(row, verdict=Verdict.FAIL, cause=OTHER_GRID)
        rows.append((value, row))
    for value, actual, expected in zip(outputs, results, record.outputs, strict=True):
        rows.append((value, compare_output(str(value.name), actual, expected)))

    layers = tuple(
        replace(row, verdict=Verdict.FAIL, cause=edits[value]) if value in edits else row
        for value, row in sorted(rows, key=lambda pair: order.get(pair[0], 0))
    )
    findings = _execution_mismatches(source, cut, inputs, plain)
    return ParityReport(layers, findings, _largest_error(plain, record.outputs))


def _structural_mismatch(
    manifest: Manifest, record: Record, values: dict[str, ir.Value], outputs: int
) -> tuple[Verdict, str] | None:
    # The reverse is no fault: export drops a quantizer on which no output depends.
    foreign = [entry.name for entry in manifest.activations if entry.name not in record.taps]
    foreign += [entry.name for entry in manifest.weights if entry.name not in record.weights]
    if foreign:
        return Verdict.FAIL, f"the model has no quantizer {foreign[0]}; the file is another model's"
    if outputs != len(record.outputs):
        return Verdict.FAIL, f"the file has {outputs} outputs, and the model {len(record.outputs)}"
    lost = [entry.tensor for entry in manifest.activations if entry.tensor not in values]
    lost += [e.tensor for e in manifest.weights if constant(values.get(e.tensor)) is None]
    lost += [name for name in manifest.digests if name not in values]
    if lost:
        return Verdict.INCONCLUSIVE, (
            f"the tensor {lost[0]} is gone, so another tool has rewritten the file; "
            "check it as export_quantized wrote it"
        )
    return None


def _execution_order(graph: ir.Graph) -> dict[ir.Value, int]:
    order: dict[ir.Value, int] = {}
    for node in graph.all_nodes():
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                order.setdefault(value, len(order))
    return order


def _edited_constants(
    model: ir.Model, manifest: Manifest, judged: set[ir.Value]
) -> dict[ir.Value, str]:
    """Blame each constant that changed since export on the next tensor that has a row.

    This catches an edit that the given inputs happen not to reveal.
    """
    edits: dict[ir.Value, str] = {}
    digests = digest_constants(model)
    for name, digest in manifest.digests.items():
        if digests.get(name) == digest:
            continue
        cause = f"{name} was changed after export; export the model again"
        reached = [model.graph.initializers.get(name, model.graph.outputs[0])]
        for value in reached:
            if value in judged:
                break
            reached += [v for node in value.consumers() for v in node.outputs if v not in reached]
        edits.setdefault(value if value in judged else model.graph.outputs[0], cause)
    return edits


def _execution_mismatches(
    source: ModelSource, cut: CutGraph, inputs: dict[str, np.ndarray], plain: list[np.ndarray]
) -> tuple[tuple[Verdict, str], ...]:
    """Check that the layers judged one by one are the ones that run in the whole file."""
    findings = []
    free = cut.free_running_codes()
    codes, outputs = cut.run(free)
    changed = [name for name in free if not np.array_equal(codes[name], free[name])]
    if not all(compare_output("", a, b).ok for a, b in zip(outputs, plain, strict=True)):
        changed.append("the outputs")
    if changed and all(np.array_equal(array, array) for array in plain):
        findings.append(f"onnxruntime's optimizer changes the arithmetic of {changed[0]}")
    ours = Session(source).run(inputs)
    if any(a.tobytes() != b.tobytes() for a, b in zip(ours, plain, strict=True)):
        findings.append("Session and a plain onnxruntime session give different bits")
    return tuple((Verdict.FAIL, finding) for finding in findings)


def _largest_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float | None:
    errors = [
        float(np.abs(a.astype(np.float64) - b).max() / np.ptp(b.astype(np.float64)))
        for a, b in zip(actual, expected, strict=True)
        if a.shape == b.shape and b.size and np.isfinite(b).all() and b.min() < b.max()
    ]
    return max(errors, default=None)

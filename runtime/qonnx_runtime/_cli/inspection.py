"""Which layers of a file run in integers, and why each other one does not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qonnx_core.errors import QonnxError
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.soundness import check_numbers
from qonnx_core.graph.float_reasons import why_float
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.layers import INTEGER_LAYERS, listed_layers, rounds_in_blocks
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target
from qonnx_runtime._cli.arrays import PROBE_SIZE, inputs_from
from qonnx_runtime._cli.costs import layer_costs
from qonnx_runtime._cli.profiling import node_times
from qonnx_runtime._parity.on_target import TargetCheck
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._session.opening import open_model
from qonnx_runtime._stock import kernels_of, run_once

_Feeds = dict[str, np.ndarray] | None


def inspect_model(
    source: ModelSource, target: Target = DEFAULT, inputs: Sequence[np.ndarray] | None = None
) -> dict[str, Any]:
    """Without `inputs`, it runs on noise."""
    stored = require_source(load_model(source))
    standard = as_standard(stored)
    inline_functions(model := standard.clone())
    check_numbers(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    feeds = _noise_for(standard) if inputs is None else bind(describe_inputs(standard), inputs, {})
    kernels, layers, rows = kernels_of(model), listed_layers(model.graph), []
    manifest, warnings = _manifest_for(model, target)
    for layer, costs in zip(layers, layer_costs(model, layers, manifest, feeds), strict=True):
        operator = layer.node.op_type
        kernel = kernels.get(layer.node, operator)
        is_integer = kernel in INTEGER_LAYERS or rounds_in_blocks(layer.node)
        reason = "" if is_integer else why_float(layer, kernel)
        row = {"name": layer.name, "operator": operator, "kernel": kernel}
        rows.append({**row, "integer": is_integer, "reason": reason, **costs})
    broken = target.violations_in_file(stored)
    return {
        **(
            {"missed": _missed(standard, feeds)}
            if target.is_checked_on_its_own_kernels
            else _on_target(stored, target, feeds)
        ),
        "layers": rows,
        "warnings": [*warnings, *target.saturation_warnings(model.graph)],
        "target": target.name,
        "violations": [{"node": node, "reason": why} for node, why in broken],
    }


def _missed(model: ir.Model, inputs: _Feeds) -> list[dict[str, Any]]:
    """The quantized nodes that `Session` leaves to onnxruntime, the slowest first."""
    if inputs is None:
        missed = open_model(model).missed.items()
        return [{"name": name, "reason": reason, "share": None} for name, reason in missed]
    rows = [row for row in node_times(model, inputs, "cpu", 1, same_bits=True) if row["reason"]]
    rows.sort(key=lambda row: -row["share"])
    return [{key: row[key] for key in ("name", "reason", "share")} for row in rows]


def _on_target(model: ir.Model, target: Target, inputs: _Feeds) -> dict[str, Any]:
    check = TargetCheck(model, target)
    inputs = inputs if check.runtime else None
    only_loaded = " It was only loaded, since it does not take noise as its input."
    return {
        "runtime": check.runtime and check.runtime.name,
        "on_target": check.note + only_loaded * bool(check.runtime and inputs is None),
        "fault": check.fault(inputs),
    }


def _noise_for(model: ir.Model) -> _Feeds:
    declared = describe_inputs(model)
    try:
        arrays = inputs_from(declared, None, PROBE_SIZE)
        run_once(model, inputs := {info.name: x for info, x in zip(declared, arrays, strict=True)})
    except QonnxError:
        return None
    return inputs


def _manifest_for(model: ir.Model, target: Target) -> tuple[Manifest | None, list[str]]:
    """With a warning if it names another target."""
    try:
        manifest = Manifest.read(model)
    except QonnxError as error:
        return None, [f"The file's own target is not known. {error}"]
    if manifest is None or manifest.target == target.name:
        return manifest, []
    return manifest, [
        f"The file was written for {manifest.target}, and this is about {target.name}."
    ]

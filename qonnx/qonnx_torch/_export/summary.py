"""Tell the user what went into the file, and how it will run."""

from collections import Counter
from collections.abc import Sequence

import onnx

from qonnx_runtime._inputs import describe, describe_inputs
from qonnx_runtime._layers import FLOAT_LAYERS, INTEGER_LAYERS
from qonnx_runtime._loading import load_model
from qonnx_runtime._ort import optimize
from qonnx_runtime._parity.report import ParityReport
from qonnx_runtime._tables import listed
from qonnx_torch._capture.reference import Reference
from qonnx_torch._export.listing import list_quantizers
from qonnx_torch._export.lower import Lowered
from qonnx_torch._record.tracing import Traced


def summarize(
    title: str,
    proto: onnx.ModelProto,
    lowered: Lowered,
    parity: ParityReport,
    traced: Traced,
    reference: Reference,
    cautions: Sequence[str],
) -> str:
    graph, manifest = lowered.model.graph, lowered.manifest
    layers = sum(node.op_type in (*FLOAT_LAYERS, *INTEGER_LAYERS) for node in graph.all_nodes())
    kernels = Counter(node.op_type for node in optimize(load_model(proto)).graph.all_nodes())
    integer = sum(kernels[name] for name in INTEGER_LAYERS)
    functions = Counter(node.op_type for node in graph if node.domain)
    quantizers = f"{len(manifest.weights)} weights, {len(lowered.activations)} activations"
    if lowered.dynamic_quantizers:
        quantizers += f", {lowered.dynamic_quantizers} dynamic"
    rows = {
        "inputs": "; ".join(map(str, describe_inputs(lowered.model))),
        "outputs": "; ".join(str(describe(value)) for value in graph.outputs),
        "quantized": quantizers,
        "functions": ", ".join(f"{count} {name}" for name, count in functions.items()),
        "layers": f"{integer} of {layers} run in integers in onnxruntime" if layers else "",
        "parity": parity.headline() + "".join(f"; also at {size}" for size in traced.resized),
    }
    lines = [f"{title} ({_size(proto.ByteSize())})"]
    lines += [f"  {label:10} {text}" for label, text in rows.items() if text]
    lines += [f"  {'quantizer':10} {row}" for row in list_quantizers(lowered, reference.declared)]
    lines += [f"  {'in float':10} {kept}" for kept in traced.findings.kept]
    lines += [f"  {'warning':10} {caution}" for caution in cautions]
    notes = reference.notes + traced.notes + _notes(lowered, kernels)
    return "\n".join(lines + [f"  {'note':10} {note}" for note in notes])


def _notes(lowered: Lowered, kernels: Counter[str]) -> list[str]:
    notes = []
    if rounding := [name for name in kernels if name.startswith(("QLinear", "QGemm"))]:
        moved = max(mark.moved for mark in lowered.activations)
        share = f", by estimate {moved:.2%} of them in the worst layer" if moved >= 5e-5 else ""
        notes.append(
            f"Fused into {listed(rounding)}, a few codes can differ from PyTorch's by one "
            f"step{share}. exact=True forbids that."
        )
    if lowered.unsigned:
        notes.append(
            f"{listed(lowered.unsigned)}: stored as uint8, since int8 could saturate on x86 "
            "without VNNI. That takes 1.6 to 3 times as long, except in Session on a CPU with "
            "VNNI. 7-bit inputs or weights avoid it."
        )
    return notes


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

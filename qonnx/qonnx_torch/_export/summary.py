"""Tell the user what went into the file, and how it will run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from qonnx_core.errors import warn
from qonnx_core.formats.external_data import file_bytes
from qonnx_core.graph.interface import TensorInfo, describe, describe_inputs
from qonnx_core.graph.layers import INTEGER_LAYERS, gives_high_sums, listed_layers, rounds_in_blocks
from qonnx_core.lowering.pipeline import Lowered
from qonnx_core.parity.report import ParityReport
from qonnx_core.targets.registry import DEFAULT, target_named
from qonnx_core.text import first_rows, listed, printable
from qonnx_runtime.internal import Gains, count_kernels
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.float_layers import list_float_layers
from qonnx_torch._export.listing import list_quantizers
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.limits import Limit
from qonnx_torch._export.record.sizes import SizeReport


class Summary:
    """It keeps no tensor of the model's."""

    def __init__(
        self, lowered: Lowered, findings: Findings, sizes: SizeReport, reference: Reference
    ) -> None:
        graph, manifest = lowered.model.graph, lowered.manifest
        functions = Counter(
            node.op_type for node in graph if node.op_identifier() in lowered.model.functions
        )
        weights = len(manifest.weights) + len(lowered.encoded_weights)
        quantizers = (
            f"{weights} weights, {len(lowered.activations) + len(lowered.float8)} activations"
        )
        if lowered.dynamic_quantizers:
            quantizers += f", {lowered.dynamic_quantizers} dynamic"
        self._name = type(reference.model).__name__
        self._target = target_named(manifest.target)
        self._head = [
            ("quantized", quantizers),
            ("packed", _packed(lowered)),
            ("functions", ", ".join(f"{count} {name}" for name, count in functions.items())),
        ]
        self._tail = [
            *(("quantizer", row) for row in list_quantizers(lowered, reference.declared)),
            *(("in float", str(kept)) for kept in findings.kept),
        ]
        self.warnings, self.notes = list(reference.warnings), list(reference.notes)
        self._issued = 0
        self._gains: list[tuple[str, str]] = []
        self._exact = manifest.exact
        self._is_quantized = bool(manifest.activations or weights or findings.kept)
        if not self._is_quantized:
            self.warnings.append(_why_in_float(findings))
        self.add_limits(sizes.limits)
        self._sizes = "".join(f"; also at {size}" for size in sizes.resized)
        self._moved = max((each.fusion_error or 0 for each in lowered.activations), default=0)
        self._unsigned = lowered.unsigned

    def add_limits(self, limits: Sequence[Limit]) -> None:
        for limit in limits:
            (self.warnings if limit.is_news else self.notes).append(str(limit))

    def add_parity(self, parity: ParityReport) -> None:
        self.warnings += [row.warning for row in parity.layers if row.warning]

    def add_gains(self, gains: Gains) -> None:
        self._gains = list(gains.rows())
        self.warnings += gains.warnings(self._target)

    def issue_warnings(self) -> None:
        """Those that are new since the last call, as from the line that asked for the export."""
        for message in self.warnings[self._issued :]:
            warn(message, stacklevel=4)
        self._issued = len(self.warnings)

    def text(
        self,
        model: ir.Model,
        parity: ParityReport,
        path: Path | None,
        recut: ir.Model | None = None,
    ) -> str:
        """`recut` is what is saved in place of `model`, with the same layers."""
        saved = recut or model
        kernels: Counter[str] = Counter()
        layers = len(listed_layers(model.graph))
        if self._target.is_checked_on_its_own_kernels:
            kernels = count_kernels(model)
        second_products = sum(map(gives_high_sums, model.graph.all_nodes()))
        integer = sum(kernels[name] for name in INTEGER_LAYERS) - second_products
        integer += sum(map(rounds_in_blocks, model.graph.all_nodes()))
        has_floats = integer < layers or any(kernels[name] for name in ("LSTM", "GRU", "RNN"))
        is_listed = has_floats and kernels and self._is_quantized
        floats = list_float_layers(model, self._exact) if is_listed else []
        rows = [
            ("target", "" if self._target is DEFAULT else self._target.name),
            ("inputs", _ends(describe_inputs(saved))),
            ("outputs", _ends([describe(value) for value in saved.graph.outputs])),
            *self._head,
            (
                "layers",
                f"{integer} of {layers} run in integers in onnxruntime"
                if layers and kernels
                else "",
            ),
            *(("not int8", row) for row in floats),
            ("parity", parity.headline() + self._sizes),
            *self._gains,
            *self._tail,
            *(("warning", message) for message in self.warnings),
            *(
                ("note", note)
                for note in (*self.notes, *self._kernel_notes(kernels), parity.on_target)
            ),
        ]
        title = f"Exported {self._name}{f' to {path}' if path else ''} ({_size(saved)})"
        lines = [title, *(f"  {label:10} {text}" for label, text in first_rows(rows))]
        return printable("\n".join(lines), keep_lines=True)

    def _kernel_notes(self, kernels: Counter[str]) -> Iterator[str]:
        if rounding := [name for name in kernels if name.startswith(("QLinear", "QGemm"))]:
            share = (
                f", by estimate {self._moved:.2%} of them in the worst layer"
                if self._moved >= 5e-5
                else ""
            )
            yield (
                f"Fused into {listed(rounding)}, a few codes can differ from PyTorch's by one "
                f"step{share}. exact=True forbids that."
            )
        if self._unsigned:
            yield (
                f"{listed(self._unsigned)}: stored as uint8, since int8 could saturate on x86 "
                "without VNNI. That takes 1.6 to 3 times as long, except in Session on a CPU with "
                "VNNI. 7-bit inputs or weights avoid it."
            )


def _packed(lowered: Lowered) -> str:
    constants = lowered.model.graph.initializers
    widths = Counter(
        entry.packed_bits or (constants[entry.tensor].dtype or ir.DataType.UINT8).bitwidth
        for entry in lowered.manifest.weights
        if entry.tensor in constants
    )
    return ", ".join(
        f"{count} weights with {8 // bits} codes to a byte"
        for bits, count in sorted(widths.items())
        if bits < 8
    )


def _ends(tensors: Sequence[TensorInfo]) -> str:
    """Of a cache, the first layer stands for all."""
    later = [info for info in tensors if re.match(r"(past_key_values|present)\.[1-9]", info.name)]
    shown = [str(info) for info in tensors if info not in later]
    return "; ".join(shown + [f"and {len(later)} for the later layers"] * bool(later))


def _why_in_float(findings: Findings) -> str:
    if findings.suspects:
        places = listed(findings.suspects)
        return (
            f"Export recognized no quantizer, so the file is in float. Yet {places} may be "
            "quantized. Export a model that holds its codes and scales, or see `quantize`."
        )
    return "The model has no quantizer, so the file is in float. See `quantize`."


def _size(model: ir.Model) -> str:
    count = file_bytes(model)
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

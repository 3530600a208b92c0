"""Tie the tensors of a file to the quantizers of a record, by the file's own metadata."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import EncodedEntry, Manifest, WeightEntry, digest_constants
from qonnx_core.formats.record import Record, RecordedActivation
from qonnx_core.graph.edits import constant, is_op
from qonnx_core.parity.compare import compare_decoded, compare_weight
from qonnx_core.parity.report import Cause, LayerParity, Mismatch, Verdict
from qonnx_core.scheme.decoding import Stored, evaluate, parts
from qonnx_core.targets.quant_nodes import NAME as QONNX
from qonnx_runtime._parity.quant_names import in_terms_of


@dataclass(frozen=True)
class Link:
    codes: ir.Value
    has_same_grid: bool = True
    # The file's codes are the record's plus this.
    shift: int = 0
    # They may go beyond the record's, where another tool clips them later.
    is_wider: bool = False

    def to_file(self, codes: np.ndarray) -> np.ndarray:
        return codes if not self.shift else codes.astype(np.int32) + self.shift

    def to_record(self, codes: np.ndarray, recorded: RecordedActivation) -> np.ndarray:
        if recorded.grid is None or not (self.shift or self.is_wider):
            return codes
        codes = codes.astype(np.int32) - self.shift
        return codes.clip(0, recorded.grid.max_code) if self.is_wider else codes


@dataclass
class Links:
    activations: dict[str, Link] = field(default_factory=dict)
    weights: list[tuple[ir.Value, LayerParity]] = field(default_factory=list)
    # For a row's name or its tensor, what has changed since export.
    edits: dict[str | ir.Value, tuple[Cause, str]] = field(default_factory=dict)
    # For each constant that has changed, its key above.
    edited: dict[ir.Value, str | ir.Value] = field(default_factory=dict)
    findings: list[tuple[Verdict, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Otherwise a row may span a quantizer that is not fed, so its failure proves nothing.
    is_complete: bool = True


def by_manifest(model: ir.Model, manifest: Manifest, record: Record) -> Links | None:
    """None if another tool has rewritten the file, so that the metadata no longer holds."""
    values = ir.convenience.create_value_mapping(model.graph)
    if manifest.target == QONNX:
        manifest = in_terms_of(record, manifest)
    # The reverse is no fault: export drops a quantizer on which no output depends.
    weights: list[WeightEntry | EncodedEntry] = [*manifest.weights, *manifest.encoded]
    foreign = [entry.name for entry in manifest.activations if entry.name not in record.activations]
    foreign += [entry.name for entry in weights if entry.name not in record.weights]
    if foreign:
        raise Mismatch(f"the model has no quantizer {foreign[0]}; the file is another model's")
    stored = {entry.name: constant(values.get(entry.tensor)) for entry in manifest.weights}
    if any(entry.tensor not in values for entry in manifest.activations):
        return None

    links = Links()
    for weight in manifest.weights:
        if (codes := stored[weight.name]) is None:
            return None
        expected = record.weights[weight.name]
        row = compare_weight(weight, weight.unpacked(codes, expected.shape), expected)
        links.weights.append((values[weight.tensor], row))
    for encoded in manifest.encoded:
        if (decoding := encoded.decoding(model.graph)) is None:
            return None
        row = compare_decoded(encoded.name, evaluate(decoding), record.weights[encoded.name])
        stored_parts = [part for part in parts(decoding) if isinstance(part, Stored)]
        links.weights.append((values[stored_parts[0].role], row))
    for entry in manifest.activations:
        grid = record.activations[entry.name].grid
        is_same = not (entry.grid and grid) or entry.grid.matches(grid)
        links.activations[entry.name] = Link(values[entry.tensor], is_same, entry.shift)
    _find_edits(model, manifest, links)
    return links


def _find_edits(model: ir.Model, manifest: Manifest, links: Links) -> None:
    """These count even if the given inputs happen not to reveal them."""
    digests, graph = digest_constants(model), model.graph
    names = {*links.activations, *(row.name for _, row in links.weights)}
    judged = {*(link.codes for link in links.activations.values()), *graph.outputs}
    for name, digest in manifest.digests.items():
        if digests.get(name) == digest:
            continue
        if (value := graph.initializers.get(name)) is None:
            finding = f"the tensor {name} is gone, so another tool has rewritten the file"
            links.findings.append((Verdict.INCONCLUSIVE, finding))
            continue
        owner, _, role = name.rpartition(".")
        is_scale = (
            any(
                index and is_op(node, "QuantizeLinear", "DequantizeLinear")
                for node, index in value.uses()
            )
            or (owner in names and role not in ("codes", "rest"))
            or role == "scale"
        )
        reached = [value]
        for value in reached:
            if value in judged:
                break
            reached += [v for node in value.consumers() for v in node.outputs if v not in reached]
        row = owner if owner in names else value if value in judged else graph.outputs[0]
        edit = Cause.SCALE if is_scale else Cause.WEIGHTS, f"{name} was changed after export"
        links.edits.setdefault(row, edit)
        links.edited[reached[0]] = row

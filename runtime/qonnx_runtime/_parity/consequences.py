"""Tell the rows that fail only because an earlier one does."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from qonnx_core.parity.report import Cause, LayerParity, Verdict

Rows = list[tuple[ir.Value, LayerParity]]


def with_consequences(
    rows: Rows, fed: Collection[ir.Value], edited: Mapping[ir.Value, str | ir.Value]
) -> tuple[LayerParity, ...]:
    """`rows` are in the order of execution. Nothing passes through the tensors that are `fed`.

    `edited` gives, for each constant that has changed since export, the row that reports it.
    """
    spoiled: dict[ir.Value, str] = {}
    judged = []
    for value, row in rows:
        if row.cause is Cause.UNEXPLAINED and spoiled:
            sources = (spoiled[each] for each in _upstream(value, fed) if each in spoiled)
            if source := next(sources, None):
                row = replace(row, cause=Cause.EARLIER, detail=f"it follows from {source}")
        if row.verdict is not Verdict.PASS and row.cause is not Cause.EARLIER:
            constants = [each for each, key in edited.items() if key in (row.name, value)]
            spoiled |= dict.fromkeys([*_spoiled_by(value, row, fed), *constants], row.name)
        judged.append(row)
    return tuple(judged)


def _spoiled_by(value: ir.Value, row: LayerParity, fed: Collection[ir.Value]) -> list[ir.Value]:
    """Where the fault of this row reaches later ones."""
    # Fed codes are right, but on another grid they stand for other values.
    if value not in fed or row.cause is Cause.SCALE:
        return [value]
    quantizer = value.producer()
    return list(filter(None, quantizer.inputs[:1])) if quantizer else []


def _upstream(value: ir.Value, fed: Collection[ir.Value]) -> Iterator[ir.Value]:
    """What it is computed from, the nearest first."""
    yield value
    waiting, seen = [value], {value}
    for each in waiting:
        if (node := each.producer()) is None:
            continue
        bodies = [
            a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH
        ]
        for operand in (*node.inputs, *(result for body in bodies for result in body.outputs)):
            if operand is not None and operand not in seen:
                seen.add(operand)
                yield operand
                if operand not in fed:
                    waiting.append(operand)

"""Put a kernel in the place of other nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, as_attributes, replace
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import maker

CALLS = "qonnx_calls"
IDENTITY = np.arange(256, dtype=np.uint8)
# An array becomes a constant.
Input = ir.Value | np.ndarray | None
Attributes = Mapping[str, Any]


def name_of(*nodes: ir.Node) -> str:
    """That of the inlined function call that one of them came from, or else the last one's."""
    calls = nodes[-1].graph.meta.get(CALLS, ()) if nodes[-1].graph is not None else ()
    names = [node.name or node.op_type for node in nodes]
    callers = (name.rpartition("/")[0] for name in names)
    return next((caller for caller in callers if caller in calls), names[-1])


def add_kernel(
    anchor: ir.Node,
    kernel: str,
    inputs: Sequence[Input],
    attributes: Attributes | None = None,
    name: str = "",
    results: int = 1,
) -> Sequence[ir.Value]:
    """In front of `anchor`, and by default named after it."""
    builder = Builder(anchor, name := name or name_of(anchor))
    values = [
        builder.constant(f"{kernel}.{place}", x) if isinstance(x, np.ndarray) else x
        for place, x in enumerate(inputs)
    ]
    settings = as_attributes(attributes or {})
    node = ir.Node(KERNEL_DOMAIN, kernel, values, settings, num_outputs=results, name=name)
    for place, value in enumerate(node.outputs):
        value.name = f"{name}.{kernel}_{place}"
    anchor.prepend(node)
    return node.outputs


def substitute(
    results: ir.Value | Sequence[ir.Value],
    kernel: str,
    inputs: Sequence[Input],
    attributes: Attributes | None = None,
    name: str = "",
    anchor: ir.Node | None = None,
) -> None:
    """Compute `results` by a kernel, which by default stands where the first of them was made."""
    results = [results] if isinstance(results, ir.Value) else results
    anchor = anchor or maker(results[0])
    outputs = add_kernel(anchor, kernel, inputs, attributes, name, len(results))
    for old, new in zip(results[::-1], outputs[::-1], strict=True):
        replace(old, new)


def set_constant(node: ir.Node, place: int, array: np.ndarray) -> None:
    node.replace_input_with(place, Builder(node, name_of(node)).constant(f"input_{place}", array))


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}

"""Other ways to write padding, with the same result at any size."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, is_op, operand, replace

_TO_THE_END = np.iinfo(np.int64).max


def pads_of(node: ir.Node) -> np.ndarray:
    """A row for the start of each spatial axis, and one for its end."""
    pads = node.attributes.get_ints("pads", [0, 0] * len(kernel_of(node)))
    return np.reshape(pads, (2, len(pads) // 2))


def kernel_of(node: ir.Node) -> tuple[int, ...]:
    """A convolution may leave it to its weight's shape. Empty if that is not known."""
    weight = operand(node, 1)
    sizes = weight.shape[2:] if weight is not None and weight.shape is not None else ()
    known = [size for size in sizes if isinstance(size, int)]
    return tuple(node.attributes.get_ints("kernel_shape", known))


def pads_itself(node: ir.Node) -> bool:
    """Whether `auto_pad` makes its padding depend on the size."""
    return node.attributes.get_string("auto_pad", "").startswith("SAME")


def counts_padding(node: ir.Node) -> bool:
    """Whether it is an average with zeros of its padding among the terms."""
    is_padded = pads_of(node).any() or pads_itself(node)
    return bool(node.attributes.get_int("count_include_pad") and is_padded)


def pad_in_front(node: ir.Node, value: float = 0.0) -> None:
    """Move its padding into a Pad node."""
    builder, x, pads = Builder(node, f"{node.name}.padding"), first_input(node), pads_of(node)
    inputs = [x, builder.constant("pads", np.pad(pads, ((0, 0), (2, 0))).ravel().astype(np.int64))]
    if value:
        inputs.append(
            builder.constant("value", np.array(value, (x.dtype or ir.DataType.FLOAT).numpy()))
        )
    padded = builder.node("Pad", "Pad", inputs)
    padded.type = x.type
    node.replace_input_with(0, padded)
    node.attributes.add(ir.AttrInt64s("pads", [0] * pads.size))


def wrap_with_slices(pad: ir.Node) -> None:
    """Write a Pad of the mode "wrap" as Slice and Concat, if its sizes are constant."""
    pads, axes = constant(operand(pad, 1)), constant(operand(pad, 3))
    if pads is None or (axes is None and operand(pad, 3) is not None):
        return
    builder, x, ends = Builder(pad, str(pad.name)), first_input(pad), pads.reshape(2, -1)

    def part(axis: int, start: int, end: int) -> ir.Value:
        bounds = [builder.constant("bound", np.array([n], np.int64)) for n in (start, end, axis)]
        return builder.node("Slice", "Slice", [x, *bounds])

    for axis, before, after in zip(
        range(len(ends.T)) if axes is None else axes, *ends, strict=True
    ):
        if min(before, after) < 0:
            x = part(axis, max(-before, 0), after if after < 0 else _TO_THE_END)
        if max(before, after) > 0:
            parts = [part(axis, -before, _TO_THE_END)] if before > 0 else []
            parts += [x, part(axis, 0, after)] if after > 0 else [x]
            x = builder.node("Concat", "Concat", parts, axis=int(axis))
    replace(pad.outputs[0], builder.node("Identity", "Identity", [x]))


def has_idle_window(node: ir.Node) -> bool:
    """Whether `ceil_mode` can add a window that lies wholly in the padding, at some size.

    PyTorch and onnxruntime drop that window, but ONNX's shape inference counts it.
    """
    reach = pads_of(node)[1] + node.attributes.get_ints("strides", [1]) - 1
    return bool(node.attributes.get_int("ceil_mode") and (reach >= _spans(node)).any())


def pad_in_place_of_ceil_mode(node: ir.Node) -> None:
    """The padding that this adds is never a term of an average."""
    attributes, ends = node.attributes, pads_of(node)[1]
    more = np.minimum(np.subtract(attributes.get_ints("strides", [1]), 1), _spans(node) - 1 - ends)
    if counts_padding(node):
        pad_in_front(node)
    pads = pads_of(node) + np.stack([0 * more, more])
    attributes.add(ir.AttrInt64s("pads", pads.ravel().tolist()))
    attributes.pop("ceil_mode")
    attributes.pop("count_include_pad", None)
    # onnxruntime refuses such pads, although a dilated window spans them.
    if is_op(node, "MaxPool") and (pads >= np.array(kernel_of(node))).any():
        dtype = first_input(node).dtype or ir.DataType.FLOAT
        pad_in_front(node, -np.inf if dtype.is_floating_point() else float(dtype.min))


def _spans(node: ir.Node) -> np.ndarray:
    kernel = np.array(kernel_of(node))
    return (kernel - 1) * node.attributes.get_ints("dilations", [1]) + 1

"""What is known of a tensor's sizes before a run, also where the graph computes them."""

from collections.abc import Hashable

import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op, operand, producer

# Each is a number, a symbolic name, or the tensor and the axis that it is the size of.
Sizes = tuple[Hashable, ...]


def sizes_of(x: ir.Value) -> Sizes | None:
    """None if not even the rank is known."""
    if (transpose := producer(x, "Transpose")) is not None:
        order, before = transpose.attributes.get_ints("perm"), sizes_of(first_input(transpose))
        if order is not None and before is not None:
            return tuple(before[axis] for axis in order)
    if x.shape is None:
        return None
    declared = (size if isinstance(size, int) else size.value for size in x.shape)
    return tuple(
        (x, axis) if size in (None, "", -1) else size for axis, size in enumerate(declared)
    )


def listed_sizes(vector: ir.Value | None) -> Sizes | None:
    """The elements of an int64 vector, such as the second input of a Reshape."""
    if (array := constant(vector)) is not None:
        return tuple(array.ravel().tolist()) if array.ndim <= 1 else None
    if vector is None or (node := vector.producer()) is None:
        return None
    if is_op(node, "Shape"):
        part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return None if (sizes := sizes_of(first_input(node))) is None else sizes[part]
    if is_op(node, "Concat"):
        parts = [part for part in map(listed_sizes, node.inputs) if part is not None]
        return sum(parts, ()) if len(parts) == len(node.inputs) else None
    if not is_op(node, "Squeeze", "Unsqueeze", "Reshape", "Gather", "Slice"):
        return None
    if (sizes := listed_sizes(node.inputs[0])) is None:
        return None
    if not is_op(node, "Gather", "Slice"):
        return sizes if len(sizes) == 1 else None
    first, end, step = (constant(operand(node, place)) for place in (1, 2, 4))
    if first is None or first.ndim > 1:
        return None
    if is_op(node, "Gather"):
        places = first.ravel().tolist()
        is_inside = all(-len(sizes) <= place < len(sizes) for place in places)
        return tuple(sizes[place] for place in places) if is_inside else None
    is_plain = operand(node, 4) is None or (step is not None and step.tolist() == [1])
    if end is None or first.size != 1 or end.size != 1 or not is_plain:
        return None
    return sizes[first.item() : end.item()]


def reshaped_sizes(reshape: ir.Node) -> Sizes | None:
    """Those that it asks for, of which one may be -1."""
    wanted, before = listed_sizes(operand(reshape, 1)), sizes_of(first_input(reshape))
    if wanted is None or 0 not in wanted or reshape.attributes.get_int("allowzero"):
        return wanted
    if before is None or 0 in wanted[len(before) :]:
        return None
    return tuple(before[axis] if size == 0 else size for axis, size in enumerate(wanted))


def gives_sizes(reshape: ir.Node, sizes: Sizes | None) -> bool:
    """For `sizes` of as many elements as its input has."""
    if (wanted := reshaped_sizes(reshape)) is None or sizes is None or len(wanted) != len(sizes):
        return False
    return all(asked in (size, -1) for asked, size in zip(wanted, sizes, strict=True))


def have_one_shape(a: ir.Value, b: ir.Value) -> bool:
    return (sizes := sizes_of(a)) is not None and sizes == sizes_of(b)

"""Keep what lies between the convolutions on codes, with the channels last.

Concatenations, splits, shuffles, paddings and batch norms only pile up in a view of channels. Where
another node reads one, a single kernel makes it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_runtime._backends.cpu.channel_steps import views_after
from qonnx_runtime._backends.cpu.channel_views import View, joined
from qonnx_runtime._backends.cpu.images import Depth, note_depth, set_depth
from qonnx_runtime._backends.cpu.lines import Lines, fit_lines
from qonnx_runtime._backends.cpu.resampling import Resampling, read_resampling
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.convolutions import to_first
from qonnx_runtime._backends.rewrites.matching import matches, next_step
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel

_NO_LINES = Lines(np.empty(0, np.float32), np.empty(0, np.float32), 0, 255)


def substitute_channel_moves(model: ir.Model) -> None:
    rewriter = _Rewriter(model)
    for node in list(model.graph):
        if node.graph is not None:
            rewriter.visit(node)
    for output in list(model.graph.outputs):
        rewriter.provide(output)


class _Rewriter:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._views: dict[ir.Value | None, View] = {}
        # Those that have been made already, or cannot be.
        self._done: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        if views := views_after(node, self._view_of, self._model):
            parents = tuple(value for value in node.inputs if value is not None)
            for value, view in zip(node.outputs, views, strict=True):
                self._views[value] = dataclasses.replace(view, parents=parents)
            note_depth(node)
            # Otherwise the half that waits for a later concatenation would be shuffled twice.
            if len(views) > 1:
                self._make(node.outputs)
        elif not self._shuffle(node) and not self._resample(node) and not matches(node, "Shape"):
            for source in list(node.inputs):
                self.provide(source)
            note_depth(node)

    def provide(self, value: ir.Value | None) -> None:
        """Make the value with a kernel, or else the last codes that it comes from."""
        if value is None or value in self._done or (view := self._views.get(value)) is None:
            return
        self._done.add(value)
        if not self._make([value]):
            for parent in view.parents:
                self.provide(parent)

    def _view_of(self, value: ir.Value | None) -> View | None:
        return self._views.get(value) or (None if value is None else View.of(value))

    def _make(self, values: Sequence[ir.Value]) -> bool:
        views, last = [self._views[value] for value in values], values[0].producer()
        if last is None or last.graph is None or views[0].levels.dtype != np.uint8:
            return False
        if len(views) == 1 and _is_made(last, views[0]):
            return True
        if (images := _gather(last, views)) is None:
            return False
        for value, image, view in zip(list(values), images, views, strict=True):
            self._put(image, value, dataclasses.replace(view, levels=IDENTITY[None]))
        return True

    def _put(self, image: ir.Value, old: ir.Value, like: View) -> None:
        """Let `image` stand for `old`, in the layout and with the one row of levels of `like`."""
        last, view, new = old.producer(), View.of(image), image
        assert last is not None
        assert view is not None
        builder = Builder(last, last.name or last.op_type)
        if not like.is_last:
            new = builder.node("Transpose", "Transpose", [image], perm=to_first(view.rank))
        elif old.is_graph_output():
            new = builder.node("Identity", "Identity", [image])
        self._views[old] = view = dataclasses.replace(view, is_last=like.is_last)
        if new is not image:
            self._views[new] = view
            self._done.add(new)
        old.type = image.type
        replace(old, new)

    def _shuffle(self, node: ir.Node) -> bool:
        """Reshape to [n, groups, rest, h, w], exchange those two, and reshape back."""
        view = self._view_of(node.inputs[0]) if matches(node, "Reshape") else None
        swap = next_step(node.outputs[0], "Transpose")
        if view is None or view.is_last or swap is None:
            return False
        order, back = swap.attributes.get_ints("perm", ()), next_step(swap.outputs[0], "Reshape")
        if list(order) != [0, 2, 1, 3, 4] or back is None:
            return False
        x, split = first_input(node), sizes_of(node.outputs[0])
        # The batch follows, since the count of elements stays.
        before, after = ((sizes_of(value) or ())[1:] for value in (x, back.outputs[0]))
        if split is None or len(before) != 3 or before != after or before[1:] != split[3:]:
            return False
        groups, rest = split[1:3]
        if not isinstance(groups, int) or not isinstance(rest, int) or groups * rest != before[0]:
            return False
        shuffled = view.taken(np.arange(groups * rest).reshape(groups, rest).T.ravel())
        self._views[back.outputs[0]] = dataclasses.replace(shuffled, parents=(x,))
        return True

    def _resample(self, node: ir.Node) -> bool:
        view = self._view_of(node.inputs[0]) if node.inputs else None
        if view is None or view.rank != 4:
            return False
        if (step := read_resampling(node, view)) is None:
            return False
        if step.order is not None:
            view = view.taken(step.order)
        if (images := _gather(node, [view])) is None:
            return False
        result = _apply(node, step, images[0])
        if step.gives_planes:
            replace(node.outputs[0], result)
        else:
            self._put(_described(result, Depth(4, step.channels)), node.outputs[0], view)
        return True


def _is_made(last: ir.Node, view: View) -> bool:
    """Whether it is one step from its image, as a kernel would make it."""
    is_step = is_kernel(last, "Table") or matches(last, "Transpose")
    return is_step and first_input(last) is view.pieces[0].image


def _apply(node: ir.Node, step: Resampling, image: ir.Value) -> ir.Value:
    builder = Builder(node, node.name or node.op_type)
    return _named(
        builder.node(step.kernel, step.kernel, [image], KERNEL_DOMAIN, **step.attributes), node
    )


def _named(value: ir.Value, like: ir.Node) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.name = like.name or node.name
    return value


def _described(image: ir.Value, depth: Depth) -> ir.Value:
    image.type = ir.TensorType(ir.DataType.UINT8)
    set_depth(image, depth)
    return image


def _gather(last: ir.Node, views: Sequence[View]) -> Sequence[ir.Value] | None:
    """Views of the same pieces as images with the channels last, made in front of `last`."""
    view, name = views[0], last.name or last.op_type
    builder, depths = Builder(last, name), [Depth(view.rank, len(each.sources)) for each in views]
    if len(views) == 1 and view.is_in_place and view.has_plain_codes:
        image, _, table = view.pieces[0]
        if np.array_equal(table, IDENTITY):
            return [image]
        inputs = [image, builder.constant("table", table)]
        return [
            _described(_named(builder.node("Table", "Table", inputs, KERNEL_DOMAIN), last), *depths)
        ]
    is_plain = all(each.has_plain_codes for each in views)
    if (lines := _NO_LINES if is_plain else fit_lines(joined(views).each_level())) is None:
        return None
    constants = {
        "tables": np.stack([piece.table for piece in view.pieces]),
        "slopes": lines.slopes,
        "offsets": lines.offsets,
    }
    inputs = [builder.constant(role, array) for role, array in constants.items()]
    attributes = {
        "input_channels": [piece.channels for piece in view.pieces],
        "output_channels": [depth.channels for depth in depths],
        "sources": np.concatenate([each.sources for each in views]).tolist(),
        "least": lines.least,
        "most": lines.most,
    }
    inputs += [piece.image for piece in view.pieces]
    node = ir.node(
        "GatherChannels",
        inputs,
        attributes,
        domain=KERNEL_DOMAIN,
        num_outputs=len(views),
        name=name,
    )
    last.prepend(node)
    return [_described(image, depth) for image, depth in zip(node.outputs, depths, strict=True)]

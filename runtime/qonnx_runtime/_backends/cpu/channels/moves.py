"""Keep what lies between the convolutions on codes, with the channels last.

Concatenations, splits, shuffles, paddings and batch norms only pile up in a view of channels. Where
another node reads one, a single kernel makes it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.channels.lines import Lines, fit_lines
from qonnx_runtime._backends.cpu.channels.resampling import read_resampling
from qonnx_runtime._backends.cpu.channels.steps import views_after
from qonnx_runtime._backends.cpu.channels.views import View, joined
from qonnx_runtime._backends.fusions.adapters import looked_up, reordered, transposed
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.windows import to_first, to_last
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.substitute import IDENTITY, add_kernel

_NO_LINES = Lines(np.empty(0, np.float32), np.empty(0, np.float32), 0, 255)


def channel_moves(graph: ir.Graph, backend: Backend) -> None:
    rewriter = _Rewriter(backend)
    for node in list(graph):
        if node.graph is not None:
            rewriter.visit(node)
    for output in list(graph.outputs):
        rewriter.provide(output)


class _Rewriter:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._views: dict[ir.Value | None, View] = {}
        # Those that have been made already, or cannot be.
        self._done: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        if views := views_after(node, self._view_of):
            parents = tuple(value for value in node.inputs if value is not None)
            for value, view in zip(node.outputs, views, strict=True):
                self._views[value] = dataclasses.replace(view, parents=parents)
            # Otherwise the half that waits for a later concatenation would be shuffled twice.
            if len(views) > 1:
                self._make(node.outputs)
        elif not self._shuffle(node) and not self._resample(node) and not matches(node, "Shape"):
            for source in list(node.inputs):
                self.provide(source)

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
            self._put(image, value, view, len(view.sources))
        return True

    def _put(self, image: ir.Value, old: ir.Value, like: View, channels: int) -> None:
        """Let `image` stand for `old`, which has the layout of `like`."""
        last, new = maker(old), image
        if image.type is None:
            shape = old.shape if like.is_last else reordered(old.shape, to_last(like.rank))
            image.type, image.shape = ir.TensorType(ir.DataType.UINT8), shape
        if not like.is_last:
            new = transposed(last, image, to_first(like.rank))
        elif old.is_graph_output():
            new = Builder(last, last.name or last.op_type).node("Identity", "Identity", [image])
        self._views[old] = view = View.whole(image, like.rank, channels, like.is_last)
        if new is not image:
            self._views[new] = view
            self._done.add(new)
        old.type = image.type
        replace(old, new)

    def _shuffle(self, node: ir.Node) -> bool:
        """Reshape to [n, groups, rest, h, w], exchange those two, and reshape back.

        With fixed sizes, onnxruntime moves the Transpose from pixels to planes into that.
        """
        view = self._view_of(node.inputs[0]) if matches(node, "Reshape") else None
        chain = Chain(node.outputs[0])
        swap, back = chain.take("Transpose"), chain.take("Reshape")
        if view is None or swap is None or back is None:
            return False
        order = [0, 4, 3, 1, 2] if view.is_last else [0, 2, 1, 3, 4]
        if list(swap.attributes.get_ints("perm", ())) != order:
            return False
        x, split = first_input(node), sizes_of(node.outputs[0])
        # The batch follows, since the count of elements stays.
        before, after = ((sizes_of(value) or ())[1:] for value in (x, back.outputs[0]))
        if view.is_last and split is not None:
            before, split = before[2:] + before[:2], split[:1] + split[3:] + split[1:3]
        if split is None or len(before) != 3 or before != after or before[1:] != split[3:]:
            return False
        groups, rest = split[1:3]
        if not isinstance(groups, int) or not isinstance(rest, int) or groups * rest != before[0]:
            return False
        shuffled = view.taken(np.arange(groups * rest).reshape(groups, rest).T.ravel())
        self._views[back.outputs[0]] = dataclasses.replace(shuffled, parents=(x,), is_last=False)
        return True

    def _resample(self, node: ir.Node) -> bool:
        view = self._view_of(node.inputs[0]) if node.inputs else None
        if view is None or view.rank != 4:
            return False
        if (step := read_resampling(node, view, self._backend)) is None:
            return False
        if step.order is not None:
            view = view.taken(step.order)
        if (images := _gather(node, [view])) is None:
            return False
        (result,) = add_kernel(node, step.kernel, images, step.attributes)
        if step.gives_planes:
            replace(node.outputs[0], result)
        else:
            self._put(result, node.outputs[0], view, len(view.sources) // step.spread)
        return True


def _is_made(last: ir.Node, view: View) -> bool:
    """Whether it is one step from its image, as a kernel would make it."""
    is_step = matches(last, "Table", "Transpose")
    return is_step and first_input(last) is view.pieces[0].image


def _gather(last: ir.Node, views: Sequence[View]) -> Sequence[ir.Value] | None:
    """Views of the same pieces as images with the channels last, made in front of `last`."""
    view = views[0]
    if len(views) == 1 and view.is_in_place and view.has_plain_codes:
        image, _, table = view.pieces[0]
        return [image if np.array_equal(table, IDENTITY) else looked_up(last, image, table)]
    is_plain = all(each.has_plain_codes for each in views)
    if (lines := _NO_LINES if is_plain else fit_lines(joined(views).each_level())) is None:
        return None
    attributes = {
        "input_channels": [piece.channels for piece in view.pieces],
        "output_channels": [len(each.sources) for each in views],
        "sources": np.concatenate([each.sources for each in views]).tolist(),
        "least": lines.least,
        "most": lines.most,
    }
    images, _, tables = zip(*view.pieces, strict=True)
    inputs = [np.stack(tables), lines.slopes, lines.offsets, *images]
    return add_kernel(last, "GatherChannels", inputs, attributes, results=len(views))

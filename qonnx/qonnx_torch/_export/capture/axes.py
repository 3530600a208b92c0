"""Which sizes of the inputs may vary, as the user asked or by default."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from qonnx_core.errors import QonnxError
from qonnx_torch._export.capture.signature import Inputs
from qonnx_torch._support.trees import as_dicts

BATCH, SEQUENCE, PAST_AXIS = "batch", "sequence", "past"
# transformers.js knows the batch of a cache by this name alone.
CACHE_BATCH = "batch_size"

# An input's index, and one of its axes.
Dimension = tuple[int, int]
# The size of each dynamic axis, by its name.
Sizes = dict[str, int]
T = TypeVar("T")


@dataclass
class Axis:
    """Dimensions that share a name, and so a size."""

    name: str
    dimensions: list[Dimension] = field(default_factory=list)
    # Otherwise it is fixed where the model does not allow it to vary.
    required: bool = False
    least: int = 1
    most: int = sys.maxsize
    # Axes whose size is the sum of all that list them, as a mask covers past and new tokens.
    totals: list["Axis"] = field(default_factory=list)
    # A key-value cache needs it, and the user did not name it.
    is_for_cache: bool = False

    @property
    def has_range(self) -> bool:
        return self.least > 1 or self.most < sys.maxsize

    def size(self, tensors: Sequence[Tensor]) -> int:
        index, axis = self.dimensions[0]
        return tensors[index].shape[axis]


class FixedAxis(QonnxError):
    """A stage has found that `axis`, or some of its dimensions, can have one size only."""

    def __init__(
        self,
        axis: Axis,
        reason: str,
        dimensions: Sequence[Dimension] = (),
        remedy: str = "Change the model, or leave that axis out.",
    ) -> None:
        super().__init__(f"The axis '{axis.name}' cannot vary: {reason}")
        self.axis, self.reason, self.dimensions = axis, reason, dimensions or axis.dimensions
        self.remedy = remedy


def with_axes_that_vary(
    attempt: Callable[[list[Axis]], T], axes: list[Axis], input_names: Sequence[str]
) -> tuple[T, list[str]]:
    """Repeat `attempt` without each axis that it finds fixed. Also return a note for each."""
    notes: list[str] = []
    while True:
        try:
            return attempt(axes), notes
        except FixedAxis as fixed:
            axis = fixed.axis
            where = ", ".join(f"axis {a} of '{input_names[i]}'" for i, a in fixed.dimensions)
            if axis.is_for_cache:
                raise QonnxError(
                    f"One file for the prompt and each step needs any length of '{axis.name}', "
                    f"but {fixed.reason} Change the model, or export it without a cache."
                ) from fixed.__cause__
            if axis.required:
                raise QonnxError(
                    f"dynamic_shapes asks for {where} to vary, but {fixed.reason} {fixed.remedy}"
                ) from fixed.__cause__
            notes.append(f"The size of {where} is fixed: {fixed.reason}")
            axis.dimensions = [d for d in axis.dimensions if d not in fixed.dimensions]
            axes = [axis for axis in axes if axis.dimensions]


def sizes_of(axes: Sequence[Axis], tensors: Sequence[Tensor]) -> Sizes:
    return {axis.name: axis.size(tensors) for axis in axes}


def totals_of(axes: Sequence[Axis]) -> list[tuple[Axis, list[str]]]:
    """Each axis that is a sum, with the names of its terms."""
    totals = {total.name: total for axis in axes for total in axis.totals}.values()
    return [(total, [axis.name for axis in axes if total in axis.totals]) for total in totals]


def with_totals(axes: Sequence[Axis]) -> list[Axis]:
    return [*axes, *(total for total, _ in totals_of(axes))]


def sizes_of_dimensions(axes: Sequence[Axis], sizes: Sizes) -> dict[Dimension, int]:
    sizes = sizes | {total.name: sum(sizes[n] for n in terms) for total, terms in totals_of(axes)}
    return {place: sizes[axis.name] for axis in with_totals(axes) for place in axis.dimensions}


def describe_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def resized(tensors: Sequence[Tensor], axes: Sequence[Axis], sizes: Sizes) -> list[Tensor]:
    """`tensors`, cut or repeated to `sizes`. Their values stay ones that the model takes."""
    tensors = list(tensors)
    for axis in axes:
        if sizes[axis.name] < (old := axis.size(tensors)):
            own = {index for index, _ in axis.dimensions}
            for index, x in enumerate(tensors):
                if index not in own and _may_be_lengths(x, old):
                    tensors[index] = x.clamp(max=sizes[axis.name])
    for (index, number), size in sizes_of_dimensions(axes, sizes).items():
        tensors[index] = stretched(tensors[index], number, size)
    return tensors


def stretched(x: Tensor, axis: int, size: int) -> Tensor:
    if (old := x.shape[axis]) == size:
        return x
    places = torch.arange(size)
    # Integers keep their order, as the lengths of a packed sequence must.
    keeps_order = size > old and not x.is_floating_point()
    return x.index_select(axis, places * old // size if keeps_order else places % old)


def _may_be_lengths(x: Tensor, size: int) -> bool:
    is_list = x.ndim == 1 and x.dtype in (torch.int32, torch.int64) and len(x) > 0
    return is_list and 1 <= int(x.min()) <= int(x.max()) <= size


def example_to_trace(tensors: Sequence[Tensor], axes: Sequence[Axis]) -> list[Tensor]:
    """`torch.export` takes a size of 1 to be fixed, so each such axis grows to 2."""
    if empty := next((axis for axis in axes if not axis.size(tensors)), None):
        raise QonnxError(
            f"The axis '{empty.name}' has size 0, which cannot be traced. "
            "Pass an example, or a first batch, that is not empty."
        )
    return resized(tensors, axes, {axis.name: max(axis.size(tensors), 2) for axis in axes})


def default_axes(inputs: Inputs, varied: Mapping[str, Sequence[int | None]]) -> list[Axis]:
    """The batch, and each axis that has a number in `varied`, by its input's name."""
    tensors, batch = inputs.tensors, _batch_size(inputs)
    leading = [(i, 0) for i, x in enumerate(tensors) if x.ndim and len(x) == batch > 0]
    axes: dict[tuple[int, int], Axis] = {}
    for index, (name, x) in enumerate(zip(inputs.names, tensors, strict=True)):
        groups = varied.get(name, ())
        for number, group in enumerate(groups if len(groups) == x.ndim else ()):
            if group is not None and x.shape[number] and (index, number) not in leading:
                is_text = not axes and x.ndim == 2 and number == 1 and not x.is_floating_point()
                new = Axis(SEQUENCE if is_text else f"{name}_{number}")
                axes.setdefault((group, x.shape[number]), new).dimensions.append((index, number))
    return [*([Axis(BATCH, leading)] if leading else []), *axes.values()]


def _batch_size(inputs: Inputs) -> int:
    return next((len(x) for x in inputs.tensors if x.ndim), 0)


def requested_axes(inputs: Inputs, dynamic_shapes: Any) -> list[Axis]:
    """`dynamic_shapes` is as for `torch.onnx.export`."""
    tensors, batch = inputs.tensors, _batch_size(inputs)
    axes: dict[str, Axis] = {}
    for index, shape in enumerate(_per_tensor(inputs, dynamic_shapes)):
        x = tensors[index]
        for number, dim in shape.items() if isinstance(shape, Mapping) else enumerate(shape or ()):
            if not isinstance(number, int) or not -x.ndim <= number < x.ndim:
                raise QonnxError(
                    f"dynamic_shapes names axis {number!r} of '{inputs.names[index]}', which has "
                    f"{x.ndim} axes."
                )
            number %= x.ndim
            if dim is None or isinstance(dim, int) or dim is Dim.STATIC:
                continue
            if not isinstance(dim, str | Dim | type(Dim.AUTO)):
                raise QonnxError(
                    f"Expected a name or a torch.export.Dim in dynamic_shapes: {dim!r}."
                )
            name = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
            if name is None:
                is_batch = number == 0 and len(x) == batch
                name = BATCH if is_batch else f"{inputs.names[index]}_{number}"
            axis = axes.setdefault(name, Axis(name))
            axis.dimensions.append((index, number))
            axis.required |= getattr(dim, "type", None) is not Dim.AUTO.type
            if isinstance(least := getattr(dim, "min", None), int):
                axis.least = max(axis.least, least)
            if isinstance(most := getattr(dim, "max", None), int):
                axis.most = min(axis.most, most)
            if x.shape[number] != axis.size(tensors):
                raise QonnxError(
                    f"Expected the axes named '{name}' to have one size in the example."
                )
    return list(axes.values())


def _per_tensor(inputs: Inputs, dynamic_shapes: Any) -> list[Any]:
    arguments = as_dicts(inputs.arguments)
    if not isinstance(dynamic_shapes, Mapping):
        return _aligned(tuple(arguments.values()), dynamic_shapes, "dynamic_shapes")
    return _aligned(arguments, dynamic_shapes, "dynamic_shapes")


def _aligned(value: Any, shapes: Any, path: str) -> list[Any]:
    if shapes is None:
        return [None for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    if isinstance(value, Tensor) and isinstance(shapes, Mapping | tuple | list):
        return [shapes]
    if isinstance(value, Mapping) and isinstance(shapes, Mapping) and set(shapes) <= set(value):
        return [s for k in value for s in _aligned(value[k], shapes.get(k), f"{path}[{k!r}]")]
    if isinstance(value, tuple | list) and isinstance(shapes, tuple | list):
        if len(value) == len(shapes):
            pairs = enumerate(zip(value, shapes, strict=True))
            return [s for i, pair in pairs for s in _aligned(*pair, f"{path}[{i}]")]
        wanted = f"{len(value)} entries"
    else:
        wanted = (
            f"keys among {list(value)}" if isinstance(value, Mapping) else "the inputs' nesting"
        )
    raise QonnxError(
        f"Expected {path} to have {wanted}, with a dict such as {{0: 'batch'}} for each tensor, "
        f"but got {shapes!r}."
    )

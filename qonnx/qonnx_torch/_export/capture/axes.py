"""Which sizes of the inputs may vary, as the user asked or by default."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from qonnx_core.errors import QonnxError
from qonnx_torch._export.capture.program import Dimension
from qonnx_torch._export.capture.signature import Inputs

BATCH = "batch"


@dataclass
class Axis:
    """Dimensions that share a name, and so a size."""

    name: str
    dimensions: list[Dimension] = field(default_factory=list)
    # Otherwise it is fixed where the model does not allow it to vary.
    required: bool = False
    least: int = 1
    most: int = sys.maxsize

    def size(self, tensors: Sequence[Tensor]) -> int:
        index, axis = self.dimensions[0]
        return tensors[index].shape[axis]


def resized(tensors: Sequence[Tensor], dimensions: Sequence[Dimension], size: int) -> list[Tensor]:
    """`tensors`, cut or repeated along `dimensions`. Their values stay ones the model takes."""
    tensors = list(tensors)
    for index, axis in dimensions:
        x = tensors[index]
        tensors[index] = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return tensors


def requested_axes(inputs: Inputs, dynamic_shapes: Any) -> list[Axis]:
    """`dynamic_shapes` is as for `torch.onnx.export`. None asks for a dynamic batch."""
    tensors = inputs.tensors
    batch = next((len(x) for x in tensors if x.ndim), 0)
    if dynamic_shapes is None:
        leading = [(i, 0) for i, x in enumerate(tensors) if x.ndim and len(x) == batch > 0]
        return [Axis(BATCH, leading)] if leading else []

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
            if x.shape[number] != axis.size(tensors) or not x.shape[number]:
                raise QonnxError(
                    f"Expected the axes named '{name}' to have one size, above 0, in the example."
                )
    return list(axes.values())


def _per_tensor(inputs: Inputs, dynamic_shapes: Any) -> list[Any]:
    if not isinstance(dynamic_shapes, Mapping):
        return _aligned(tuple(inputs.arguments.values()), dynamic_shapes, "dynamic_shapes")
    return _aligned(inputs.arguments, dynamic_shapes, "dynamic_shapes")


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

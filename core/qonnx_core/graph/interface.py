"""What a model takes and gives."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir


@dataclass(frozen=True)
class TensorInfo:
    """One input or output. A dynamic axis is its name, or None if it has none."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        axes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name}: {self.dtype or 'any'}[{', '.join(map(str, axes))}]"


def describe(value: ir.Value) -> TensorInfo:
    if not isinstance(value.type, ir.TensorType):
        return TensorInfo(str(value.name), None, None)
    shape = None
    if value.shape is not None:
        shape = tuple(n.value if isinstance(n, ir.SymbolicDim) else n for n in value.shape)
    return TensorInfo(str(value.name), value.type.dtype.numpy(), shape)


def describe_inputs(model: ir.Model) -> tuple[TensorInfo, ...]:
    return tuple(describe(value) for value in model.graph.inputs if not value.is_initializer())

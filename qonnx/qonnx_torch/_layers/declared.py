"""`declare_grid`: say what a quantizer computes, when its code cannot be traced."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError

Module = TypeVar("Module", bound=nn.Module)
RoundingName = Literal["half_even", "half_up", "half_away", "floor", "ceil"]

ATTRIBUTE = "_qonnx_declared_grid"
VERSION = 1

_ROUND: dict[str, Callable[[Tensor], Tensor]] = {
    "half_even": torch.round,
    "half_up": lambda x: (x + 0.5).floor(),
    "half_away": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def declare_grid(
    module: Module,
    *,
    scale: float | Tensor,
    qmin: int,
    qmax: int,
    offset: float | Tensor = 0.0,
    rounding: RoundingName = "half_even",
    axis: int = 1,
) -> Module:
    """Let export write `module`, whose code it cannot trace, as this uniform quantizer:

        y = clamp(rounding((x - offset) / scale), qmin, qmax) * scale + offset

    The module runs as before. Export compares it with the formula, and fails if they differ.

    Args:
        module: It takes one tensor, and returns it quantized.
        scale: A number, or a tensor with one for each channel. A tensor is read at export, so a
            parameter may go on training.
        qmin: The least integer.
        qmax: The greatest.
        offset: Like `scale`.
        rounding: "half_even", "half_up", "half_away", "floor" or "ceil".
        axis: The axis of the channels, if there is a number for each.

    Returns:
        `module`.
    """
    if not isinstance(module, nn.Module):
        raise QonnxError(
            f"Expected a torch.nn.Module, but got a {type(module).__name__}. Call the quantizer "
            "from the forward of a module of its own."
        )
    qmin = check_integer("qmin", qmin, -65535, 65535)
    qmax = check_integer("qmax", qmax, qmin + 1, qmin + 65535)
    axis = check_integer("axis", axis, -64, 64)
    if rounding not in get_args(RoundingName):
        raise QonnxError(f"Expected rounding to be one of {list(_ROUND)}, but got {rounding!r}.")
    grid = dict(scale=scale, offset=offset, qmin=qmin, qmax=qmax, rounding=rounding, axis=axis)  # noqa: C408
    for name, least in (("scale", 0.0), ("offset", -torch.inf)):
        if not isinstance(number := grid[name], Tensor | int | float) or not all(
            least < item < torch.inf for item in torch.as_tensor(number).flatten().tolist()
        ):
            raise QonnxError(
                f"Expected {name} to be a finite number{' above 0' * (least == 0)}, or a tensor "
                f"of them, but got {number!r}."
            )
    # Plain data, so that a pickled model does not depend on our classes.
    setattr(module, ATTRIBUTE, {"version": VERSION, **grid})
    return module


def parameters(grid: dict[str, Any], rank: int) -> tuple[Tensor, Tensor]:
    """The scale and the offset, shaped to broadcast against a tensor of this rank."""
    shape = -1, *[1] * (rank - 1 - grid["axis"] % max(rank, 1))
    scale, offset = (
        torch.as_tensor(grid[name], device="cpu").float() for name in ("scale", "offset")
    )
    return scale.reshape(shape if scale.numel() > 1 else ()), offset.reshape(
        shape if offset.numel() > 1 else ()
    )


def as_declared(grid: dict[str, Any], x: Tensor) -> Tensor:
    scale, offset = parameters(grid, x.ndim)
    whole = _ROUND[grid["rounding"]]((x - offset) / scale)
    return whole.clamp(grid["qmin"], grid["qmax"]) * scale + offset

"""What `quantize` needs to know about each torch function."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

from qonnx_torch._layers.functional import pact


class Kind(enum.Enum):
    CONV = enum.auto()
    LINEAR = enum.auto()
    STORED = enum.auto()  # has a weight, but no integer kernel
    NORM = enum.auto()  # folds into the layer before it
    CLAMP = enum.auto()  # folds into the quantizer after it
    INTEGER = enum.auto()  # runs on codes if there are quantizers on both sides
    KEEP = enum.auto()  # moves or picks values, so that they stay on their grid
    PACT = enum.auto()
    OTHER = enum.auto()


LAYERS = (Kind.CONV, Kind.LINEAR)
WITH_WEIGHT = (*LAYERS, Kind.STORED)

ELEMENTWISE = "add sub mul hardsigmoid hardswish leaky_relu sigmoid silu tanh"

_NAMES = {
    Kind.CONV: "conv1d conv2d conv3d",
    Kind.LINEAR: "linear addmm matmul mm",
    Kind.STORED: "embedding conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.NORM: "batch_norm",
    Kind.CLAMP: "relu relu6 hardtanh",
    Kind.INTEGER: (
        f"{ELEMENTWISE} cat concat mean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
        "adaptive_avg_pool2d adaptive_avg_pool3d"
    ),
    Kind.KEEP: (
        "max_pool1d max_pool2d max_pool3d flatten view reshape squeeze unsqueeze permute "
        "transpose contiguous clone dropout dropout1d dropout2d dropout3d getitem chunk split "
        "pixel_shuffle interpolate"
    ),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_OPERATORS = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "isub": "sub"}


def classify(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> tuple[str, Kind]:
    """One name for every spelling of an operator, and its kind."""
    if func is pact:
        return "pact", Kind.PACT
    name = getattr(func, "__name__", "").strip("_")
    name = _OPERATORS.get(name, name)
    if name == "interpolate" and not kwargs.get("mode", "nearest").startswith("nearest"):
        return name, Kind.OTHER
    return name, _KINDS.get(name, Kind.OTHER) if kwargs.get("out") is None else Kind.OTHER


def has_site(kind: Kind) -> bool:
    """Whether a quantizer can stand at such a call."""
    return kind not in (Kind.OTHER, Kind.KEEP, Kind.PACT)


def is_in_place(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    name = func.__name__
    by_name = name in ("__iadd__", "__isub__", "__imul__") or (
        name.endswith("_") and name[0] != "_"
    )
    return by_name or bool(kwargs.get("inplace"))

"""What `quantize` needs to know about each torch function."""

from collections.abc import Callable, Mapping
from typing import Any

from qonnx_core.graph.traits import TORCH_TO_ONNX
from qonnx_core.placement.graph import Kind, kind_of
from qonnx_torch._layers.functional import pact

_COMPUTING = {
    "Conv": "conv1d conv2d conv3d",
    "MatMul": "linear addmm matmul mm",
    "ConvTranspose": "conv_transpose1d conv_transpose2d conv_transpose3d",
    "Embedding": "embedding embedding_bag",
    "LSTM": "lstm",
    "GRU": "gru",
    "RNN": "rnn_tanh rnn_relu",
    "BatchNormalization": "batch_norm",
    "Clip": "relu6 hardtanh",
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "HardSigmoid": "hardsigmoid",
    "HardSwish": "hardswish",
    "LeakyRelu": "leaky_relu",
    "Sigmoid": "sigmoid",
    "Swish": "silu",
    "Tanh": "tanh",
    "Gelu": "gelu",
    "Softmax": "softmax",
    "Attention": "scaled_dot_product_attention",
    "ReduceMean": "mean",
    "AveragePool": " ".join(f"avg_pool{n}d adaptive_avg_pool{n}d" for n in (1, 2, 3)),
    "Resize": "interpolate",
    "Pad": "pad",
}
ONNX_OPERATORS = TORCH_TO_ONNX | {
    name: operator for operator, names in _COMPUTING.items() for name in names.split()
}
_KINDS = {name: kind_of(operator) for name, operator in ONNX_OPERATORS.items()}
_SPELLINGS = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "isub": "sub"}


def classify(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> tuple[str, Kind]:
    """One name for every spelling of a function, and its kind."""
    if func is pact:
        return "pact", Kind.QUANTIZER
    name = getattr(func, "__name__", "").strip("_")
    name = _SPELLINGS.get(name, name)
    if name == "interpolate" and not kwargs.get("mode", "nearest").startswith("nearest"):
        return name, Kind.OTHER
    if name == "pad" and (kwargs.get("mode", "constant") != "constant" or kwargs.get("value")):
        return name, Kind.OTHER
    # These write to the table, or give it a gradient that cannot pass a quantizer.
    if name.startswith("embedding") and (kwargs.get("max_norm") or kwargs.get("sparse")):
        return name, Kind.OTHER
    return name, _KINDS.get(name, Kind.OTHER) if kwargs.get("out") is None else Kind.OTHER


def has_site(kind: Kind) -> bool:
    """Whether a quantizer can stand at such a call."""
    return kind not in (Kind.OTHER, Kind.MOVE, Kind.QUANTIZER)

"""Run a model that torch.ao has converted on float tensors, which can be traced.

Each quantized tensor is a float one with its `Format` in a side table. An operator runs twice:
PyTorch's own kernel tells the result's format, and a float reference computes the values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_core.errors import QonnxError
from qonnx_core.graph.traits import Trait, function_has_trait
from qonnx_torch._export.frontends import packing
from qonnx_torch._export.frontends.converted.averages import AVERAGES, average, find_origin
from qonnx_torch._export.frontends.converted.dynamic_references import dynamic_reference
from qonnx_torch._export.frontends.converted.float_references import (
    FloatReference,
    static_reference,
)
from qonnx_torch._export.frontends.converted.formats import Format
from qonnx_torch._export.frontends.converted.warning_log import GETS_FLOATS, NO_KERNEL, WarningLog
from qonnx_torch._support.torch_internals import (
    is_in_place,
    is_quantized,
    is_traced,
    like_the_example,
    operator_name,
    outside_the_trace,
)
from qonnx_torch._support.trees import any_traced, map_tensors, tensors_in

Function = Callable[..., Any]

_FAILED = object()
_QUERIES: dict[str, Callable[[Format], Any]] = {
    "is_quantized": lambda _: True,
    "is_floating_point": lambda _: False,
    "dtype": lambda format: format.dtype,
    "q_scale": lambda format: format.scale,
    "q_zero_point": lambda format: format.zero_point,
    "qscheme": lambda _: torch.per_tensor_affine,
}
_ABOUT_SHAPE = {"shape", "size", "sym_size", "dim", "ndim", "numel", "__len__", "device"}


class QuantizedTensors(TorchFunctionMode):
    def __init__(self, log: WarningLog | None = None) -> None:
        """Given `log`, it compares each float reference with PyTorch's kernel."""
        super().__init__()
        self._formats = WeakTensorKeyDictionary()
        self._log = log

    def stands_for_quantized(self, tensor: Tensor) -> bool:
        return tensor in self._formats

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name == "quantize_per_tensor":
            return self._quantize(*args, **kwargs)
        if name == "quantized_decomposed::quantize_per_tensor" and self._log:
            self._log.note_range(float(args[1]), int(args[2]))
        if (reference := dynamic_reference(name)) is not None:
            return self._on_floats(func, name, reference, args, kwargs)
        if name == "dequantize" and is_traced(args[0]):
            return args[0].float().clone()
        is_kernel = name.startswith("quantized::") and "pack" not in name
        if not is_kernel and not any(t in self._formats for t in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if name in _ABOUT_SHAPE:
            return func(*args, **kwargs)
        if name in _QUERIES:
            return _QUERIES[name](self._formats[args[0]])
        if name == "dequantize":
            return map_tensors(Tensor.clone, args[0])
        if name == "int_repr":
            return self._formats[args[0]].codes(args[0])
        if name in ("type_as", "to") and args[0] not in self._formats:
            self._warn(NO_KERNEL, name)
            return args[0].float()
        reference = (
            static_reference(name) if is_kernel else Tensor.reshape if name == "view" else func
        )
        if reference is None:
            raise QonnxError(
                f"The operator {name} has no ONNX form here. Leave that module in float, with a "
                "qconfig of None."
            )
        return self._on_quantized(func, name, reference, args, kwargs)

    def _quantize(self, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
        if any_traced((scale, zero_point)):
            raise QonnxError(
                "quantize_per_tensor gets a scale that is computed from the inputs. Calibrate it, "
                "or use a dynamic module."
            )
        format = Format(float(scale), int(zero_point), dtype)
        if self._log and input.any():
            self._log.note_range(format.scale, format.zero_point)
        result = format.snap(input)
        self._formats[result] = format
        return result

    def _on_floats(
        self, func: Function, name: str, reference: FloatReference, args: Any, kwargs: Any
    ) -> Any:
        result = reference(*args, **kwargs)
        if self._log:
            ours = result
            if name in ("quantized_lstm", "quantized_gru"):
                # Over many steps, one rounding tie would move everything after it.
                if packing.is_packed_call(args[1:]):
                    args = args[0][: int(args[1][:2].sum())], args[1][:2], *args[2:]
                else:
                    args = args[0][:, :2] if args[8] else args[0][:2], *args[1:]
                ours = reference(*args, **kwargs)
            real = func(*args, **kwargs)
            for pair in zip(tree_leaves(real), tree_leaves(ours), strict=True):
                self._log.compare_floats(name, *pair)
        return result

    def _on_quantized(
        self, func: Function, name: str, reference: FloatReference, args: Any, kwargs: Any
    ) -> Any:
        source = next(filter(None, map(self._formats.get, tensors_in((args, kwargs)))), None)
        with outside_the_trace():
            operands, options = tree_map(self._for_the_kernel, (list(args), kwargs))
            gets_floats = _replace_floats(name, operands)
            try:
                real = func(*operands, **options)
            except (RuntimeError, TypeError):
                if name.startswith("quantized::"):
                    raise
                real = _FAILED
        if real is _FAILED:
            self._warn(NO_KERNEL, name)
            if is_in_place(func):
                self._formats.pop(args[0], None)
            return reference(*args, **kwargs)

        if name != "quantized::prelu":
            args, kwargs = map_tensors(_dequantized, (args, kwargs))
        if source and name.startswith("quantized::add"):
            args = (*(_in_whole_steps(arg, source.scale) for arg in args[:2]), *args[2:])
        keeps_codes = function_has_trait(name, Trait.SELECTS) or name in ("relu", "relu_")
        is_rounded = keeps_codes or name in AVERAGES
        if source and name in AVERAGES and not kwargs.get("mode", "").startswith("nearest"):
            origin = find_origin(source, func, operands, options)
            result = average(args[0], source, origin, lambda x: reference(x, *args[1:], **kwargs))
        else:
            result = reference(*args, **kwargs)
        if name == "__setitem__":
            real, result = operands[0], args[0]

        def settle(real: Any, y: Any) -> Any:
            """Round the reference's result to the format of the kernel's."""
            if not isinstance(real, Tensor) or not is_quantized(real):
                return y.clone() if isinstance(y, Tensor) and y in self._formats else y
            with outside_the_trace():
                format = Format.of(real)
            if not is_rounded or format != source:
                y = y.copy_(format.snap(y)) if y is args[0] else format.snap(y)
            self._formats[y] = format
            if gets_floats:
                self._warn(GETS_FLOATS, name)
            elif self._log:
                self._log.check_kernel(name, func, reference, operands, real, y)
            return y

        kernel_results = iter(tree_leaves(real))
        return tree_map(lambda y: settle(next(kernel_results), y), result)

    def _for_the_kernel(self, value: Any) -> Any:
        """A copy that it may write to. In a trace it holds zeros, which give the same format."""
        if not isinstance(value, Tensor):
            return like_the_example(value)
        format, value = self._formats.get(value), like_the_example(value)
        return format.quantize(value) if format else value.clone()

    def _warn(self, text: str, operator: str) -> None:
        if self._log:
            self._log.add(text, operator)


def _replace_floats(name: str, operands: list[Any]) -> bool:
    """Where a kernel needs codes but gets floats, any will do to learn its result's format."""
    if not name.startswith("quantized::"):
        return False
    count = 2 if name.endswith(("add", "add_relu", "mul", "mul_relu")) else 1
    found = not all(x.is_quantized for x in tensors_in(operands[:count]))
    anything = Format(1.0, 0, torch.quint8)
    operands[:count] = map_tensors(
        lambda x: x if x.is_quantized else anything.quantize(x), operands[:count]
    )
    return found


def _dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if is_quantized(tensor) else tensor


def _in_whole_steps(operand: Any, scale: float) -> Any:
    """PyTorch rounds a number before it adds it to codes."""
    return operand if isinstance(operand, Tensor) else round(operand / scale) * scale

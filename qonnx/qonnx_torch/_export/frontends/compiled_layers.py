"""The frontend for a library's operator that multiplies by packed weights in compiled code.

Such a kernel cannot be traced. But if it is linear in its input, the identity matrix reads out its
weights, and a float product can take its place.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qonnx_core.text import listed
from qonnx_torch._export.frontends.base import Context, Frontend, Outputs
from qonnx_torch._support.dispatcher import library_operator, python_kernel
from qonnx_torch._support.torch_internals import is_traced, operator_name, outside_the_trace, writes
from qonnx_torch._support.trees import any_traced, map_tensors, tensors_in

_PACKED = (torch.uint8, torch.int8, torch.int16, torch.int32)
_IN_PYTORCH = ("_weight_int4pack_mm_for_cpu",)
_RAW_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")
# A kernel that computes in bfloat16 stays within this share of its largest result.
_TOLERANCE = 2.0**-6
_FLOAT_NOISE = 1e-5

# A weight and a bias.
Layer = tuple[Tensor, Tensor | None]


class CompiledLayers(Frontend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_compiled: dict[Any, bool] = {}
        # By the operator and the contents of its other arguments.
        self._layers: dict[tuple[Any, str], Layer | None] = {}
        self._errors: dict[str, float] = {}

    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        with _Intercept(self._product):
            outputs = forward()
        if check and self._errors:
            self.context.warnings.append(
                f"A compiled kernel multiplies in lower precision in {listed(list(self._errors))}. "
                "The file multiplies by the same weights in float32, which differs by up to "
                f"{max(self._errors.values()):.2%} of the largest result."
            )
        return outputs

    def _product(self, operator: Any, args: tuple[Any, ...], kwargs: Any) -> Tensor | None:
        x, *rest = args
        packed = sum(t.nbytes for t in tensors_in(rest) if t.dtype in _PACKED)
        if not packed or not isinstance(x, Tensor) or not x.is_floating_point():
            return None
        if not 1 <= x.ndim <= 3 or any_traced((rest, kwargs)):
            return None
        with outside_the_trace():
            if operator not in self._is_compiled and not is_traced(x):
                self._is_compiled[operator] = _is_compiled(operator, x, rest, kwargs)
            if not self._is_compiled.get(operator):
                return None
            key = operator, repr(map_tensors(_digest, (rest, kwargs)))
            if key not in self._layers and not is_traced(x):
                self._layers[key] = self._read_out(operator, x, rest, kwargs, 8 * packed)
        layer = self._layers.get(key)
        return None if layer is None else F.linear(x.float(), *layer).to(x.dtype)

    def _read_out(
        self, operator: Any, x: Tensor, rest: list[Any], kwargs: Any, bits: int
    ) -> Layer | None:
        """None if the operator is no linear layer. Its packed operands hold this many bits."""
        # Compiled code may trust its shapes, so it gets other rows only if it looks like a layer.
        y = operator(x.clone(), *rest, **kwargs)
        if not isinstance(y, Tensor) or y.ndim != x.ndim or y.shape[:-1] != x.shape[:-1]:
            return None
        if bits < x.shape[-1] * y.shape[-1]:
            return None

        def run(rows: Tensor) -> Tensor:
            inputs = rows.to(x.dtype)[None] if x.ndim == 3 else rows.to(x.dtype)
            return operator(inputs, *rest, **kwargs).float().reshape(len(rows), -1)

        width = x.shape[-1]
        noise = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
        try:
            bias = run(torch.zeros(1, width))[0]
            columns = [run(F.one_hot(part, width)) for part in torch.arange(width).split(512)]
            weight, error = (torch.cat(columns) - bias).T.contiguous(), 0.0
            # Large rows reveal a kernel that also clips its input.
            for rows in (x.reshape(-1, width).float(), noise, 64 * noise):
                real = run(rows)
                difference = (F.linear(rows, weight, bias) - real).abs().max()
                error = max(float(difference / real.abs().max().clamp(min=1e-30)), error)
        except (RuntimeError, ValueError, IndexError, AttributeError, AssertionError):
            return None
        if not error <= _TOLERANCE:
            return None
        if error > _FLOAT_NOISE:
            self._errors[f"{self.context.scope.module} ({operator_name(operator)})"] = error
        return weight, bias if bias.any() else None


def _is_compiled(operator: Any, x: Tensor, rest: list[Any], kwargs: Any) -> bool:
    if operator_name(operator) in _IN_PYTORCH or (kernel := python_kernel(operator)) is None:
        return True
    with _Watch() as watch:
        kernel(x.clone(), *rest, **kwargs)
    return watch.saw_raw_memory


def _digest(tensor: Tensor) -> Any:
    data = tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return tensor.dtype, tensor.shape, hashlib.sha256(data.numpy().data).digest()


class _Intercept(TorchFunctionMode):
    def __init__(self, product: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # PyTorch's own quantized operators have frontends of their own.
        if args and not (name := operator_name(func)).startswith(("quantized", "_quantized")):
            operator = func if name in _IN_PYTORCH else library_operator(func, args, kwargs)
            if (
                operator
                and not writes(operator)
                and (result := self._product(operator, args, kwargs)) is not None
            ):
                return result
        return func(*args, **kwargs)


class _Watch(TorchFunctionMode):
    saw_raw_memory = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.saw_raw_memory |= operator_name(func) in _RAW_MEMORY
        return func(*args, **(kwargs or {}))

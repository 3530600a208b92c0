"""A model's nested arguments and results, as the flat lists of named tensors that ONNX has."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from qonnx_core.errors import QonnxError, brief
from qonnx_torch._export.frontends.converted.formats import Format
from qonnx_torch._support.conventions import is_cache
from qonnx_torch._support.example_inputs import Arguments, example_inputs, took_a_mapping
from qonnx_torch._support.trees import as_dicts, in_classes_of


class Inputs:
    """Example arguments. The tensors among them become inputs; the rest become constants."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        args, kwargs = as_arguments(model, args, kwargs)
        self.signature = inspect.signature(model.forward)
        self.arguments = by_name(self.signature, args, kwargs)
        self._take(args, kwargs)
        self.names = [
            _identifier("_".join(str(key) for key in path))
            for path, leaf in tree_flatten_with_path(as_dicts(self.arguments))[0]
            if isinstance(leaf, Tensor)
        ]

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.first_result: Any = None
        self._call = args, kwargs
        self._leaves, self._structure = tree_flatten(as_dicts(self._call))
        if any(isinstance(leaf, np.ndarray) for leaf in self._leaves):
            raise QonnxError(
                "Expected tensors as example inputs, but got a NumPy array. Convert it with "
                "torch.from_numpy."
            )
        self.given = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.tensors = list(map(_as_the_file_takes_it, self.given))
        self._formats = [Format.of(x) if x.is_quantized else None for x in self.given]
        self._is_half = [x.dtype == torch.float16 for x in self.given]
        if not self.tensors:
            raise QonnxError("Expected at least one tensor among the example inputs, as in (x,).")

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's outputs by name, with `tensors` in place of the example's."""
        clones = map(_as_the_model_takes_it, tensors, self._formats, self._is_half)
        leaves = [next(clones) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = in_classes_of(self._call, tree_unflatten(leaves, self._structure))
        outputs = self._outputs(model, args, kwargs)
        if not outputs:
            raise QonnxError(f"Expected {type(model).__name__} to return at least one tensor.")
        if any(self._is_half):
            return {k: y.half() if y.dtype == torch.float32 else y for k, y in outputs.items()}
        return outputs

    def _outputs(self, model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
        result = model(*args, **kwargs)
        self.first_result = result if self.first_result is None else self.first_result
        return flatten_result(result)


def as_arguments(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if not isinstance(kwargs, Mapping | None):
        raise QonnxError(f"Expected kwargs to be a dict, not a {type(kwargs).__name__}.")
    if args is None and not kwargs:
        return example_inputs(model)
    if isinstance(args, Mapping) and _are_keywords(model, {**args, **(kwargs or {})}):
        return (), {**args, **(kwargs or {})}
    return () if args is None else args if isinstance(args, tuple) else (args,), dict(kwargs or {})


def _are_keywords(model: nn.Module, batch: Mapping[Any, Any]) -> bool:
    """As `quantize` takes a batch. A mapping that cannot be that is the model's first argument."""
    if took_a_mapping(model):
        return False
    try:
        inspect.signature(model.forward).bind(**batch)
    except TypeError:
        return False
    return True


def named_arguments(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return by_name(inspect.signature(model.forward), *as_arguments(model, args, kwargs))


def has_cache(args: Any, kwargs: Any) -> bool:
    values = kwargs.values() if isinstance(kwargs, Mapping) else ()
    return any(map(is_cache, (*result_parts(args), *values)))


def _as_the_file_takes_it(x: Tensor) -> Tensor:
    # NumPy has neither of these types.
    x = x.dequantize() if x.is_quantized else x.float() if x.dtype == torch.bfloat16 else x
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _as_the_model_takes_it(x: Tensor, format: Format | None, is_half: bool) -> Tensor:
    """Always a copy, since a model may write to its inputs."""
    return format.quantize(x) if format else x.float() if is_half else x.clone()


def by_name(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise QonnxError(
            f"Expected example inputs for forward{signature}, but they do "
            f"not fit ({brief(error)}). Pass them as a tuple, such as (x,), and keywords as kwargs."
        ) from error
    named = {}
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            named.update({f"{name}_{index}": item for index, item in enumerate(value)})
        elif len(named) < len(args):
            named[name] = value
    return named | kwargs


def result_parts(result: Any) -> list[Any]:
    return list(
        result.values()
        if isinstance(result, Mapping)
        else result
        if isinstance(result, tuple | list)
        else []
    )


def flatten_result(result: Any, name: str = "") -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {_identifier(name) or "output": result}
    if result is None or is_cache(result):
        return {}
    if isinstance(result, Mapping):
        items = list(result.items())
    elif dataclasses.is_dataclass(result):
        items = [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    elif isinstance(result, tuple | list):
        items = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        raise QonnxError(
            f"The model returns a {type(result).__name__}{f' as {name}' if name else ''}, but ONNX "
            "outputs are tensors. Wrap it in a module that returns tensors only."
        )
    outputs: dict[str, Tensor] = {}
    for key, item in items:
        stem = name or ("" if isinstance(key, str) else "output")
        for found, tensor in flatten_result(item, f"{stem}_{key}" if stem else key).items():
            while found in outputs:
                found += "_"
            outputs[found] = tensor
    return outputs


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"\w+", text.replace("]_[", " ").replace("]_.", " ")))

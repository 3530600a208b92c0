"""`as_deployed`."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qonnx_core.errors import QonnxError
from qonnx_torch._deployed.module import Graph
from qonnx_torch._export.capture.reference import Exportable, Reference, plain_settings
from qonnx_torch._export.capture.signature import by_name
from qonnx_torch._export.pipeline import check, translate_and_lower
from qonnx_torch._export.settings import Settings
from qonnx_torch._support.conventions import is_cache
from qonnx_torch._support.exclusive import one_thread_at_a_time
from qonnx_torch._support.trees import as_dicts


def as_deployed(
    model: Exportable,
    args: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> nn.Module:
    """A module that computes, in torch, what the exported file does in onnxruntime.

    It is called as `model` is, and is for evaluation only. The arguments are those of
    `export_quantized`. Its `.inexact` names the operators whose last bits can differ from
    onnxruntime's, and a warning does too.
    """
    with plain_settings():
        reference = Reference(model, args, kwargs)
    draft = translate_and_lower(reference, Settings(dynamic_shapes=dynamic_shapes))
    with one_thread_at_a_time():
        check(draft)
    deployed = _Deployed(Graph(draft.model), reference)
    if deployed.inexact:
        warnings.warn(
            f"The last bits of {', '.join(deployed.inexact)} can differ from onnxruntime's, and "
            "move a few codes after them.",
            stacklevel=2,
        )
    return deployed.eval()


class _Deployed(nn.Module):
    def __init__(self, graph: Graph, reference: Reference) -> None:
        super().__init__()
        self.graph, self.inexact = graph, tuple(sorted(graph.inexact))
        inputs = reference.inputs
        self._signature, self._names = inputs.signature, list(inputs.arguments)
        self._types = [(x.dtype, x.ndim) for x in inputs.tensors]
        self._template = inputs.first_result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self._signature, args, kwargs)
        tensors = [
            x
            for name in self._names
            for x in tree_leaves(as_dicts(given.get(name)))
            if isinstance(x, Tensor)
        ]
        if set(given) != set(self._names) or [(x.dtype, x.ndim) for x in tensors] != self._types:
            raise QonnxError(
                f"Expected the arguments {self._names}, with the example's types and ranks."
            )
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            return _like(self._template, iter(self.graph(*tensors)))


def _like(template: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(template, Tensor):
        return next(tensors)
    if isinstance(template, Mapping):
        items = {key: _like(item, tensors) for key, item in template.items()}
        return type(template)(**items) if dataclasses.is_dataclass(template) else items
    if dataclasses.is_dataclass(template) and not isinstance(template, type):
        fields = {
            f.name: _like(getattr(template, f.name), tensors) for f in dataclasses.fields(template)
        }
        return dataclasses.replace(template, **fields)
    if isinstance(template, tuple | list):
        parts = [_like(item, tensors) for item in template]
        return type(template)(*parts) if hasattr(template, "_fields") else type(template)(parts)
    return None if is_cache(template) else template

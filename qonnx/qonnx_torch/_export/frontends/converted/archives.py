"""Run a converted model's TorchScript graph from Python, where its calls can be seen.

Such an archive cannot be loaded into its Python class: its `state_dict()` lacks the packed weights.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._support.torch_internals import has_packed_weights, keyword_arguments

# TorchScript numbers the element types in this order.
_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "qint8 quint8 qint32 bfloat16"
)
# Sizes stay Python numbers throughout, so that they can be symbolic.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), lambda items: items),
    **dict.fromkeys(("prim::NumToTensor", "prim::unchecked_cast"), lambda x: x),
    "prim::Uninitialized": lambda: None,
    "prim::TupleIndex": operator.getitem,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::Int": lambda x: int(x) if isinstance(x, Tensor | float) else x,
    "aten::Float": float,
    "aten::len": len,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::dim": Tensor.dim,
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
_ON_SIZES = {f"aten::{name}": getattr(operator, name) for name in _ARITHMETIC}
_ON_SIZES["aten::floor_divide"] = operator.floordiv


def is_converted_archive(model: object) -> bool:
    return isinstance(model, torch.jit.ScriptModule) and has_packed_weights(model)


class Archive(nn.Module):
    def __init__(self, archive: Any) -> None:
        super().__init__()
        graph = archive.inlined_graph
        # In a function, since export's copy of a module would refuse TorchScript.
        self._run = lambda *inputs: _run_block(graph, [archive, *inputs], {})[0]

    def forward(self, *inputs: Any) -> Any:
        return self._run(*inputs)


def _run_block(block: Any, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((value.unique() for value in block.inputs()), inputs, strict=True))
    for node in block.nodes():
        names = [value.unique() for value in node.outputs()]
        result = _run_node(node, [values[value.unique()] for value in node.inputs()], values)
        is_several = len(names) != 1 or node.kind().endswith(("Unpack", "::If", "::Loop"))
        values.update(zip(names, (result or ()) if is_several else [result], strict=True))
    return [values[value.unique()] for value in block.outputs()]


def _run_node(node: Any, args: list[Any], values: dict[int, Any]) -> Any:
    kind = node.kind()
    if kind == "prim::Constant":
        return node.output().toIValue()
    if kind == "prim::GetAttr":
        # Export runs every model in eval mode.
        return False if node.s("name") == "training" else getattr(args[0], node.s("name"))
    if kind == "prim::If":
        return _run_block(list(node.blocks())[0 if args[0] else 1], [], values)
    if kind == "prim::Loop":
        (most, goes_on, *carried), turn = args, 0
        while goes_on and turn < most:
            goes_on, *carried = _run_block(next(node.blocks()), [turn, *carried], values)
            turn += 1
        return carried
    if kind in _IN_PYTHON:
        return _IN_PYTHON[kind](*args)
    if kind in _ON_SIZES and not isinstance(args[0], Tensor) and not getattr(args[1], "ndim", 0):
        # A trace holds a constant term as a tensor.
        return _ON_SIZES[kind](args[0], args[1].item() if isinstance(args[1], Tensor) else args[1])
    namespace, name = kind.split("::")
    if namespace == "prim":
        raise QonnxError(
            f"The archive uses {kind}, which export does not follow. Pass the Python module that "
            "convert returned, or an archive from torch.jit.trace."
        )
    positional, keywords = [], {}
    for (key, is_keyword), arg in zip(keyword_arguments(node.schema()), args, strict=False):
        arg = getattr(torch, _DTYPES.split()[arg]) if key == "dtype" and arg is not None else arg
        if is_keyword:
            keywords[key] = arg
        else:
            positional.append(arg)
    return getattr(getattr(torch.ops, namespace), name)(*positional, **keywords)

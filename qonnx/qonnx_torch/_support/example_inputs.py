"""Remember what a model's inputs look like, without keeping any of the user's data."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_map, tree_map_only, tree_map_with_path

from qonnx_core.errors import QonnxError
from qonnx_torch._support.conventions import IGNORED_LABEL, has_encoder

_ATTRIBUTE = "_qonnx_inputs"
_TENSOR = "qonnx tensor"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def describe_inputs(call: Arguments) -> Any:
    """As plain data, or None if an argument is no such thing."""
    known = Tensor | bool | int | float | str | None
    is_plain = all(isinstance(leaf, known) for leaf in tree_leaves(call))
    return tree_map_only(Tensor, _describe, call) if is_plain else None


def remember_inputs(
    model: nn.Module, described: Any, calls: Sequence[Mapping[str, tuple[int, ...]]]
) -> None:
    """`calls` has the shape of each tensor, by its place among the arguments.

    Each axis that varied gets a number. Tensors share one if they always had the same size there.
    """
    groups: dict[Any, int] = {}

    def with_axes(path: Any, leaf: Any) -> Any:
        if not _is_description(leaf):
            return leaf
        rank, seen = len(leaf[_TENSOR]), [call.get(keystr(path), ()) for call in calls]
        histories = zip(*(shape for shape in seen if len(shape) == rank), strict=True)
        varied = [
            groups.setdefault((axis, sizes), len(groups)) if len(set(sizes)) > 1 else None
            for axis, sizes in enumerate(histories)
        ]
        return leaf | {"varied": varied}

    vars(model)[_ATTRIBUTE] = tree_map_with_path(with_axes, described, is_leaf=_is_description)


def varied_axes(model: nn.Module) -> list[list[int | None]]:
    """For each tensor of `example_inputs`, those numbers. Empty if calibration did not say."""
    leaves = tree_leaves(_described(model), _is_description)
    return [leaf.get("varied", []) for leaf in leaves if _is_description(leaf)]


def remembered_inputs(model: nn.Module) -> Any:
    """As plain data."""
    return vars(model).get(_ATTRIBUTE)


def took_a_mapping(model: nn.Module) -> bool:
    """Whether one was its first argument in calibration."""
    args = [] if (described := remembered_inputs(model)) is None else described[0]
    return bool(args) and isinstance(args[0], dict) and not _is_description(args[0])


def check_inputs(described: Any) -> None:
    """Raise what reading it would, if a stored description is malformed."""
    args, kwargs = ([], {}) if described is None else described
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise ValueError("its inputs are no arguments and keywords")
    for leaf in filter(_is_description, tree_leaves(described, _is_description)):
        _draw(leaf | {_TENSOR: []}, torch.Generator())
        sizes, groups = leaf[_TENSOR], leaf.get("varied", [])
        numbers = [*sizes, *(group or 0 for group in groups)]
        if not all(type(n) is int and n >= 0 for n in numbers) or len(groups) > len(sizes):
            raise ValueError("the shape of an input is malformed")


def restore_inputs(model: nn.Module, described: Any) -> None:
    if described is not None:
        vars(model)[_ATTRIBUTE] = tuple(described[0]), described[1]


def example_inputs(model: nn.Module) -> Arguments:
    """Seeded inputs of the shape that the model says it takes."""
    generator = torch.Generator().manual_seed(0)
    if (described := _described(model)) is not None:
        return tree_map(
            lambda leaf: _draw(leaf, generator) if _is_description(leaf) else leaf,
            described,
            is_leaf=_is_description,
        )
    # Lightning, transformers and timm, in that order.
    for name in ("example_input_array", "dummy_inputs"):
        if isinstance(example := getattr(model, name, None), Mapping):
            return (), dict(example)
        if example is not None:
            return example if isinstance(example, tuple) else (example,), {}
    config = getattr(model, "pretrained_cfg", None)
    if isinstance(config, Mapping) and config.get("input_size"):
        return (torch.randn(2, *config["input_size"], generator=generator),), {}
    raise QonnxError(
        f"{type(model).__name__} does not say what its inputs are. Pass an example of them, as in "
        "export_quantized(model, (x,), 'model.onnx')."
    )


def _described(model: nn.Module) -> Any:
    """An encoder-decoder makes its decoder's input from the labels, which a file does not get."""
    described = remembered_inputs(model)
    if described is None or not has_encoder(model) or "labels" not in (kwargs := described[1]):
        return described
    return described[0], kwargs | {
        "decoder_input_ids": kwargs.get("decoder_input_ids") or kwargs["labels"]
    }


def _describe(x: Tensor) -> dict[str, Any]:
    finite = x[x.isfinite()].double()
    bounds = [float(bound) for bound in finite.aminmax()] if finite.numel() else [0.0, 0.0]
    return {_TENSOR: list(x.shape), "dtype": str(x.dtype)[6:], "bounds": bounds}


def _is_description(node: Any) -> bool:
    return isinstance(node, dict) and _TENSOR in node


def _draw(description: dict[str, Any], generator: torch.Generator) -> Tensor:
    shape, (low, high) = description[_TENSOR], description["bounds"]
    dtype = getattr(torch, description["dtype"])
    if dtype.is_floating_point:
        return (low + (high - low) * torch.rand(shape, generator=generator)).to(dtype)
    if low == IGNORED_LABEL:
        low, high = 0, max(high, 0)
    return torch.randint(int(low), int(high) + 1, shape, generator=generator).to(dtype)

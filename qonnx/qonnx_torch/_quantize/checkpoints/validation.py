"""Check stored recipes before a model takes them, so that damage does not surface in training."""

import functools
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

from qonnx_torch._quantize.checkpoints import state

_fields = functools.cache(get_type_hints)
_MOST_BITS = 16


def check_recipes(recipes: Any) -> None:
    """Raise a ValueError that names the first entry of another type, or that points nowhere."""
    _check_type(recipes, dict[str, state.Recipe], "modules")
    for path, recipe in recipes.items():
        for problem in _problems(path, recipe, recipes):
            raise ValueError(f"in the module '{path}', {problem}")


def _problems(path: str, recipe: state.Recipe, recipes: dict[str, state.Recipe]) -> list[str]:
    named: list[tuple[Any, list[str]]] = [
        ("layers" if part == "layer" else "activations", [path, str(name)])
        for steps in recipe["sites"].values()
        for part, name in steps.items()
    ]
    problems = []
    for name, layer in recipe["layers"].items():
        sides = (*layer["sources"], *layer["results"])
        named += [("activations", side) for side in sides if isinstance(side, list)]
        named += [("layers", layer["tied_to"])] if "tied_to" in layer else []
        if layer["weight_bits"] not in range(_MOST_BITS + 1):
            problems.append(f"{name} has {layer['weight_bits']} bits")
        least_group = int(layer.get("is_blockwise", False))
        if (
            layer.get("group_size", 0) < least_group
            or not 0 <= layer["dynamic_top"] < 2**_MOST_BITS
        ):
            problems.append(f"a size or a code of {name} is out of range")
    for name, activation in recipe["activations"].items():
        named += [("activations", activation["addend"])] if "addend" in activation else []
        if not 1 <= activation["bits"] <= _MOST_BITS:
            problems.append(f"{name} has {activation['bits']} bits")
        if len(activation.get("live_range", (0, 0))) != 2:
            problems.append(f"the range of {name} is no pair")
    for kind, address in named:
        owner: Any = recipes.get(address[0]) if len(address) == 2 else None
        if owner is None or address[1] not in owner[kind]:
            problems.append(f"{address} is not among the {kind}")
    return problems


def _check_type(value: Any, kind: Any, place: str) -> None:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is UnionType:
        kind = next((k for k in arguments if type(value) is (get_origin(k) or k)), arguments[0])
        return _check_type(value, kind, place)
    if origin is Literal:
        fits = value in arguments
    else:
        stored = (dict,) if is_typeddict(kind) else (int, float) if kind is float else (origin,)
        fits = type(value) in stored
    if not fits:
        raise ValueError(f"{place} cannot be {value!r:.40}")
    if is_typeddict(kind):
        if missing := kind.__required_keys__ - value.keys():
            raise ValueError(f"{place} lacks {min(missing)}")
        for key in _fields(kind).keys() & value.keys():
            _check_type(value[key], _fields(kind)[key], f"{place}.{key}")
    elif origin in (dict, list):
        for key, item in value.items() if origin is dict else enumerate(value):
            _check_type(item, arguments[-1], f"{place}[{key!r}]")

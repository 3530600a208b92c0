"""Put the formula of each declared quantizer in its place, once the two are seen to agree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._layers.declared import ATTRIBUTE, VERSION, as_declared, parameters
from qonnx_torch._support.copying import describe_module

# Another order of the same arithmetic moves a value by this share of its distance from the offset.
_NOISE = 2.0**-20


class Declared(Frontend):
    def prepare(self) -> None:
        self.context.declared += _adopt_declarations(self.context.model, self.context.run_example)


def _adopt_declarations(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """Edit `model`, and return the paths of the declared modules. `run` calls it on the example."""
    declared = {path: m for path, m in model.named_modules() if ATTRIBUTE in vars(m)}
    examples: dict[str, list[Tensor]] = {path: [] for path in declared}
    originals = {path: module.forward for path, module in declared.items()}

    def watched(path: str, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            raise QonnxError(
                "A module with a declared grid takes one tensor. Wrap it in one that does."
            )
        examples[path].append(args[0].clone())
        return originals[path](*args)

    for path, module in declared.items():
        module.forward = partial(watched, path)
    if declared:
        run()
    for path, module in declared.items():
        grid, name = getattr(module, ATTRIBUTE), describe_module(path, module)
        if grid["version"] > VERSION:
            raise QonnxError(
                f"A newer release declared the grid of {name}. Upgrade qonnx-toolchain."
            )
        for x in examples[path]:
            _compare(name, originals[path], grid, x)
        module.forward = partial(as_declared, grid)
    return list(declared)


def _compare(
    name: str, forward: Callable[[Tensor], Tensor], grid: dict[str, Any], example: Tensor
) -> None:
    scale, offset = parameters(grid, example.ndim)
    for numbers in (scale, offset):
        if numbers.ndim and (example.ndim == 0 or len(numbers) != example.shape[-numbers.ndim]):
            raise QonnxError(
                f"{name} is declared with {len(numbers)} channels on axis {grid['axis']}, "
                f"but it gets a tensor of shape {list(example.shape)}. Correct its declare_grid."
            )
    for x in (example, *(steps * scale + offset for steps in _sweep(grid, example))):
        actual, blur = forward(x.clone()), _NOISE * (x.abs() + offset.abs())
        if not isinstance(actual, Tensor) or actual.shape != x.shape:
            raise QonnxError(
                f"{name} has a declared grid, so it must return a tensor like its input."
            )
        low, high = (as_declared(grid, x + sign * blur) for sign in (-1, 1))
        slack = 4 * _NOISE * (actual.abs() + offset.abs() + scale)
        wrong = ~(((actual - low).abs() <= slack) | ((actual - high).abs() <= slack))
        if wrong.any():
            raise QonnxError(
                f"{name} does not match its declared grid: for {x[wrong][0]:.7g} it gives "
                f"{actual[wrong][0]:.7g}, not {as_declared(grid, x)[wrong][0]:.7g}. Correct the "
                "arguments of its declare_grid."
            )


def _sweep(grid: dict[str, Any], example: Tensor) -> list[Tensor]:
    """Tensors shaped like the example, with values in and around the range, counted in steps."""
    low, high = grid["qmin"], grid["qmax"]
    steps = torch.cat(
        [torch.arange(low - 2, high + 2, 0.25) + 0.125, torch.tensor([low - 99.0, high + 99.0])]
    )
    size = max(example.numel(), 1)
    calls = min(-(-len(steps) // size), 1024)
    picks = torch.linspace(0, len(steps) - 1, calls * example.numel()).round().long()
    # Each channel gets values from the whole range.
    picks = picks[torch.randperm(len(picks), generator=torch.Generator().manual_seed(0))]
    return list(steps[picks].reshape(calls, *example.shape))

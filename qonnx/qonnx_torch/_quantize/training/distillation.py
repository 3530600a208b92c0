"""Train a quantized model to follow the float model that it came from."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._quantize.running import floats_in, in_eval_mode

# With it, the two terms are about equally large for a classifier at 2 bits.
_FEATURE_WEIGHT = 30


class Distiller:
    """Runs both models, and gives the quantized one's output and a loss for how far it strays.

    Args:
        student: The model that is trained. It may be a `DistributedDataParallel`.
        teacher: It runs in eval mode, without gradients.
        features: Names or globs of modules that both have, such as residual blocks. The loss has
            the squared errors of their results, relative to the teacher's.
        temperature: The loss has the KL divergence between the softmaxes of the first outputs,
            over their last axis and softened by this. With None it has their squared error, which
            suits outputs that are no logits.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        features: Sequence[str] = (),
        temperature: float | None = 4.0,
    ) -> None:
        if temperature is not None and not temperature > 0:
            raise QonnxError(f"Expected temperature to be positive or None, not {temperature!r}.")
        self._student, self._teacher, self._temperature = student, teacher, temperature
        is_wrapped = isinstance(student, nn.parallel.DistributedDataParallel)
        models = student.get_submodule("module" * is_wrapped), teacher
        ours, theirs = (dict(model.named_modules()) for model in models)
        self._pairs: dict[str, tuple[nn.Module, nn.Module]] = {}
        for glob in [features] if isinstance(features, str) else features:
            if not (names := [x for x in ours if x in theirs and fnmatchcase(x, glob)]):
                raise QonnxError(f"The two models share no module {glob!r}. See named_modules().")
            self._pairs |= {name: (ours[name], theirs[name]) for name in names}

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        with torch.no_grad(), in_eval_mode(self._teacher):
            wanted, wanted_features = self._run(self._teacher, 1, args, kwargs)
        output, features = self._run(self._student, 0, args, kwargs)
        ours, theirs = (_first_float(each) for each in (output, wanted))
        if (softness := self._temperature) is None:
            loss = _FEATURE_WEIGHT * _relative_error(ours, theirs)
        else:
            logs = [F.log_softmax(each / softness, -1) for each in (ours, theirs)]
            divergence = F.kl_div(logs[0], logs[1], reduction="none", log_target=True)
            loss = softness**2 * divergence.sum(-1).mean()
        errors = [_relative_error(*pair) for pair in zip(features, wanted_features, strict=True)]
        return output, loss + _FEATURE_WEIGHT * sum(errors) / max(len(errors), 1)

    def _run(
        self, model: nn.Module, side: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Tensor]]:
        features: list[Tensor] = []
        with ExitStack() as hooks:
            for pair in self._pairs.values():
                # A later step may overwrite the result.
                hook = pair[side].register_forward_hook(
                    lambda _module, _args, y: features.append(_first_float(y).clone())
                )
                hooks.enter_context(hook)
            return model(*args, **kwargs), features


def _first_float(output: Any) -> Tensor:
    """A model of `transformers` puts its own loss first, if it is given labels."""
    if (found := next((y for y in floats_in(output).values() if y.ndim), None)) is None:
        raise QonnxError(f"Expected a float tensor to distill in the {type(output).__name__}.")
    return found.float()


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    return F.mse_loss(ours, theirs) / theirs.square().mean().clamp(min=1e-12)

"""The ways in which PyTorch's own results vary: with the mode, and with the order of its sums."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_core.parity.compare import largest_error
from qonnx_core.parity.report import Cause, LayerParity, Verdict
from qonnx_torch._export.capture.reference import Exportable, Reference
from qonnx_torch._support.torch_internals import unwrapped
from qonnx_torch._support.trees import tensors_in


def training_rows(model: Exportable, reference: Reference) -> list[LayerParity]:
    """A row for the first module whose training mode changes its result, if there is one."""
    if not isinstance(model, nn.Module):
        return []
    own = dict(reference.model.named_modules())
    training = [
        own[p]
        for p, module in unwrapped(model).named_modules()
        if getattr(module, "training", False) and p in own
    ]
    if not training:
        return []
    expected, saved = _results(reference), [(b, b.clone()) for b in reference.model.buffers()]
    try:
        for module in training:
            module.training = True
        actual = _results(reference)
    finally:
        reference.model.eval()
        for buffer, contents in saved:
            buffer.copy_(contents)
    first = next((a[0] for a, b in zip(actual, expected, strict=False) if a != b), None)
    if first is None and len(actual) == len(expected):
        return []
    name = first or type(reference.model).__name__
    return [LayerParity(name, "module", Verdict.FAIL, Cause.TRAINING)]


def _results(reference: Reference) -> list[tuple[str, list[float]]]:
    """A fingerprint of each module's result, in the order in which they end."""
    results = []

    def note(path: str, module: nn.Module, args: Any, result: Any) -> None:
        tensors = [y for y in tensors_in(result) if type(y) is Tensor]
        results.append((path, [float(y.float().abs().nansum()) for y in tensors]))

    # In training mode it may even fail, as BatchNorm does on one value.
    with ExitStack() as hooks, suppress(QonnxError):
        for path, module in reference.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, path)))
        reference.run(reference.inputs.tensors)
    return results


def own_noise(reference: Reference) -> float | None:
    """How far the outputs move when PyTorch runs its layers without oneDNN."""
    with suppress(QonnxError), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        outputs = reference.run(reference.inputs.tensors), reference.outputs
        return largest_error(*([y.numpy() for y in side.values()] for side in outputs))
    return None

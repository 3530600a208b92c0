"""The end that every example shares: export, check on unseen inputs, and run."""

from typing import Any

from torch import Tensor, nn

from qonnx_runtime import Session
from qonnx_torch import export_quantized, validate_parity


def ship(
    model: nn.Module,
    example: tuple[Tensor, ...],
    unseen: tuple[Tensor, ...],
    **options: Any,
) -> Session:
    result = export_quantized(model, example, **options)
    print(report := validate_parity(model, result.model, unseen))
    if not report.ok:
        raise SystemExit(1)
    return Session(result.model)

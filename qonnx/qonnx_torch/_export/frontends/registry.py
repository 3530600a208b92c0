"""All frontends, and the one object through which capture uses them."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from qonnx_core.errors import QonnxError
from qonnx_torch._export.frontends.base import Context, Frontend, Outputs
from qonnx_torch._export.frontends.compiled_layers import CompiledLayers
from qonnx_torch._export.frontends.converted.frontend import Converted
from qonnx_torch._export.frontends.declared import Declared
from qonnx_torch._export.frontends.export_flags import ExportFlags
from qonnx_torch._export.frontends.half_precision import HalfPrecision
from qonnx_torch._export.frontends.prepared.frontend import Prepared
from qonnx_torch._export.frontends.pt2e import Pt2e
from qonnx_torch._export.frontends.recurrent import Recurrent
from qonnx_torch._export.frontends.scaled_products import ScaledProducts
from qonnx_torch._export.frontends.subclass_outputs import SubclassOutputs
from qonnx_torch._export.frontends.torchao import Torchao
from qonnx_torch._export.frontends.torchvision import Torchvision
from qonnx_torch._export.frontends.unsupported import Unsupported

T = TypeVar("T")

# They prepare in this order. Observers are frozen first, since the others may run the model.
FRONTENDS: list[type[Frontend]] = [
    Prepared,
    HalfPrecision,
    Declared,
    SubclassOutputs,
    CompiledLayers,
    Converted,
    Pt2e,
    Torchao,
    ScaledProducts,
    ExportFlags,
    Unsupported,
    Recurrent,
    Torchvision,
]


class Frontends:
    def __init__(self, context: Context) -> None:
        self._all = [kind(context) for kind in FRONTENDS]
        self.decompositions = {k: v for f in self._all for k, v in f.decompositions().items()}
        self.weight_parameters = {k: v for f in self._all for k, v in f.weight_parameters().items()}

    def prepare(self) -> None:
        for frontend in self._all:
            frontend.prepare()

    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        for frontend in self._all:
            forward = partial(frontend.call, forward, check)
        return forward()

    def explain(self, error: Exception) -> str | None:
        return next(filter(None, (frontend.explain(error) for frontend in self._all)), None)

    def best_attempt(self, attempt: Callable[[], T], fixed_sizes: Callable[[T], int]) -> T:
        """Repeat an export while a frontend knows another way. The first error counts."""
        results: list[T] = []
        errors: list[QonnxError] = []
        while True:
            try:
                results.append(attempt())
                if not fixed_sizes(results[-1]):
                    return results[-1]
            except QonnxError as error:
                errors.append(error)
            if not any(frontend.try_another_way(not results) for frontend in self._all):
                break
        if not results:
            raise errors[0]
        return min(results, key=fixed_sizes)

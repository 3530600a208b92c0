"""All frontends, and the one object through which capture uses them."""

from collections.abc import Callable
from functools import partial

from qonnx_torch._export.frontends.base import Context, Frontend, Outputs
from qonnx_torch._export.frontends.converted.frontend import Converted
from qonnx_torch._export.frontends.declared import Declared
from qonnx_torch._export.frontends.half_precision import HalfPrecision
from qonnx_torch._export.frontends.prepared.frontend import Prepared
from qonnx_torch._export.frontends.pt2e import Pt2e
from qonnx_torch._export.frontends.torchao import Torchao

# They prepare in this order. Observers are frozen first, since the others may run the model.
FRONTENDS: list[type[Frontend]] = [
    Prepared,
    HalfPrecision,
    Declared,
    Converted,
    Pt2e,
    Torchao,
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

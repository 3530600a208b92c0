"""The ways in which parity runs a graph."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target
from qonnx_runtime._backends.cuda.provider import gpu_of
from qonnx_runtime._session.session import Session
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session, run_by_name

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Runners:
    device: str = "cpu"
    target: Target = DEFAULT
    # Judge what a CPU with VNNI gives, also on one without.
    assume_vnni: bool = False
    # Open each session anew for each run, so that only one holds the weights at a time.
    frugal: bool = False

    @property
    def judges_plain_onnxruntime(self) -> bool:
        return (
            gpu_of(self.device) is None
            and self.target.is_optimized_by_onnxruntime()
            and not self.assume_vnni
        )

    def judged(self, model: ir.Model) -> Runner:
        if self.judges_plain_onnxruntime:
            return self._kept(lambda: partial(run_by_name, open_session(model)))
        is_foreign = not self.target.is_optimized_by_onnxruntime() and gpu_of(self.device) is None
        return self.as_written(model) if is_foreign else self.ours(model)

    def as_written(self, model: ir.Model) -> Runner:
        return self._kept(
            lambda: partial(
                run_by_name, open_session(model, graph_optimization_level=NO_OPTIMIZATION)
            )
        )

    def ours(self, model: ir.Model) -> Runner:
        def opened() -> Runner:
            with warnings.catch_warnings():
                # The report has its own word on saturation.
                warnings.filterwarnings("ignore", "Plain onnxruntime can saturate")
                session = Session(model, device=self.device)
            names = [info.name for info in session.outputs]
            return lambda feeds: dict(zip(names, session.run(feeds), strict=True))

        return self._kept(opened)

    def _kept(self, opened: Callable[[], Runner]) -> Runner:
        return (lambda feeds: opened()(feeds)) if self.frugal else opened()

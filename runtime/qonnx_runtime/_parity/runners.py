"""The ways in which parity runs a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target
from qonnx_runtime._backends.cuda.provider import gpu_of
from qonnx_runtime._session.opening import open_model
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session, run_by_name, thrifty

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Runners:
    device: str = "cpu"
    target: Target = DEFAULT
    # Judge what a CPU with VNNI gives, also on one without.
    assume_vnni: bool = False
    # Otherwise each run opens its own: only one holds the weights, and seeded noise repeats.
    keeps_sessions: bool = True
    # Otherwise the file is judged as a Session with that option runs it.
    same_bits: bool = True

    @property
    def judges_plain_onnxruntime(self) -> bool:
        return (
            gpu_of(self.device) is None
            and self.target.is_optimized_by_onnxruntime
            and not self.assume_vnni
            and self.same_bits
        )

    def judged(self, model: ir.Model) -> Runner:
        if self.judges_plain_onnxruntime:
            return self._kept(lambda: partial(run_by_name, open_session(model, thrifty())))
        is_foreign = not self.target.is_optimized_by_onnxruntime and gpu_of(self.device) is None
        return self.as_written(model) if is_foreign and self.same_bits else self.ours(model)

    def as_written(self, model: ir.Model) -> Runner:
        return self._kept(
            lambda: partial(
                run_by_name,
                open_session(model, thrifty(), graph_optimization_level=NO_OPTIMIZATION),
            )
        )

    def ours(self, model: ir.Model) -> Runner:
        # The report has its own word on what Session warns of.
        opened = partial(open_model, model, self.device, same_bits=self.same_bits)
        return self._kept(lambda: partial(run_by_name, opened(options=thrifty()).session))

    def _kept(self, opened: Callable[[], Runner]) -> Runner:
        return opened() if self.keeps_sessions else lambda feeds: opened()(feeds)

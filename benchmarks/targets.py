"""Print each measurement beside its target, and exit with 1 if any is missed."""

import onnxruntime as ort
import torch

from qonnx_models.measure import cpu_name


class Targets:
    def __init__(self) -> None:
        self._missed = False
        print(f"{cpu_name()}, onnxruntime {ort.__version__}, torch {torch.__version__}")

    def at_least(self, label: str, value: float, target: float) -> None:
        self._report(label, value, f">= {target:g}", value >= target)

    def at_most(self, label: str, value: float, target: float) -> None:
        self._report(label, value, f"<= {target:g}", value <= target)

    def note(self, label: str, value: float) -> None:
        print(f"{label:68} {value:7.4g}", flush=True)

    def finish(self) -> None:
        raise SystemExit(int(self._missed))

    def _report(self, label: str, value: float, target: str, met: bool) -> None:
        self._missed |= not met
        print(f"{label:68} {value:7.4g}  {'met' if met else 'MISSED'}: {target}", flush=True)

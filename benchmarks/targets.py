"""Print each measurement beside its target, and exit with 1 if any is missed."""


def _this_machine() -> str:
    # Here, since the GPU's benchmark runs without these.
    import onnxruntime as ort
    import torch

    from qonnx_models.measure import cpu_name

    return f"{cpu_name()}, onnxruntime {ort.__version__}, torch {torch.__version__}"


class Targets:
    def __init__(self, machine: str | None = None) -> None:
        self._missed = False
        print(machine or _this_machine())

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

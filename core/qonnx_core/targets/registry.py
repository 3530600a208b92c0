"""The targets by name. A new one needs its file, and an entry here."""

from collections.abc import Sequence

from qonnx_core.errors import QonnxError
from qonnx_core.targets.cuda import Cuda
from qonnx_core.targets.onnxruntime import AnyCpu, Arm, Vnni
from qonnx_core.targets.openvino import OpenVino, OpenVinoVnni
from qonnx_core.targets.qnn import Qnn
from qonnx_core.targets.qonnx import Qonnx
from qonnx_core.targets.target import Target
from qonnx_core.targets.tensorrt import TensorRt

DEFAULT: Target = AnyCpu()
TARGETS = {
    target.name: target
    for target in (
        DEFAULT,
        Vnni(),
        Arm(),
        Cuda(),
        OpenVino(),
        OpenVinoVnni(),
        TensorRt(),
        Qnn(),
        Qonnx(),
    )
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise QonnxError(f"Expected target to be one of {', '.join(TARGETS)}, not {name!r}.")
    return TARGETS[name]


def target_of_file(name: str) -> Target:
    """The one that a file's metadata names. Another runtime's rules would say nothing about it."""
    if name not in TARGETS:
        raise QonnxError(
            f"The file was written for the target {name[:40]!r}, which this release does not know. "
            f"Upgrade qonnx-toolchain, or export it for one of {', '.join(TARGETS)}."
        )
    return TARGETS[name]


def strictest(names: str | Sequence[str]) -> Target:
    """What `quantize` must keep to, for one model to serve them all."""
    listed = names if isinstance(names, list | tuple) and names else [names]
    return _AllOf([target_named(name) for name in listed])


class _AllOf(Target):
    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self.name = " and ".join(target.name for target in targets)
        for need in ("needs_symmetric_codes", "needs_a_zero_weight", "rounds_every_result"):
            setattr(self, need, any(getattr(target, need) for target in targets))
        for skill in ("takes_two_bytes", "rounds_as_it_runs", "multiplies_in_blocks"):
            setattr(self, skill, all(getattr(target, skill) for target in targets))

    def needs_reduced_range(self, is_precise: bool = False) -> bool:
        return any(target.needs_reduced_range(is_precise) for target in self._targets)

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        for target in self._targets:
            target.require_layer(weight_bits, input_bits, is_dynamic, has_fixed_range)

    def require_activation(self, description: str, bits: int, signed: bool) -> None:
        for target in self._targets:
            target.require_activation(description, bits, signed)

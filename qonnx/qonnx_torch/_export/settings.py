"""The options that shape an exported graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qonnx_runtime import QonnxError
from qonnx_runtime._targets import DEFAULT, Target
from qonnx_torch._validation import check_integer

_OLDEST_OPSET, _NEWEST_OPSET, _FIRST_WITH_4_BITS = 17, 23, 21
_ALWAYS = "Leave it out: export always does that."
# For options of `torch.onnx.export`.
_REMEDIES = {
    "dynamic_axes": 'Use dynamic_shapes, such as {"x": {0: "batch", 2: "height"}}.',
    "training": "Leave it out: a model is exported as it runs in eval mode.",
    "custom_translation_table": "Leave it out: quantizers need no translation of their own.",
    **dict.fromkeys(
        ("dynamo", "export_params", "do_constant_folding", "optimize", "verify"), _ALWAYS
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    dynamic_shapes: Any = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    target: Target = DEFAULT
    opset_version: int | None = None
    inline_functions: bool = False
    pack_weights: bool = False
    strict: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        can_pack = self.opset >= _FIRST_WITH_4_BITS and not self.target.symmetric
        if self.pack_weights and not can_pack:
            raise QonnxError(
                f"pack_weights needs opset {_FIRST_WITH_4_BITS} or newer, and a target other "
                "than TensorRT. Leave it out."
            )

    @property
    def opset(self) -> int:
        if self.opset_version is None:
            return self.target.opset
        return check_integer("opset_version", self.opset_version, _OLDEST_OPSET, _NEWEST_OPSET)


class _UnknownOption(QonnxError, TypeError):
    """Python itself raises a TypeError for one."""


def refuse_options(unknown: Mapping[str, object]) -> None:
    for name in unknown:
        remedy = _REMEDIES.get(name, "See help(export_quantized).")
        raise _UnknownOption(f"export_quantized has no option '{name}'. {remedy}")

"""The options that shape an exported graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError
from qonnx_core.lowering.opsets import FIRST_OPSET_WITH_4_BITS
from qonnx_core.lowering.pipeline import LoweringOptions
from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target
from qonnx_torch._export.capture.axes import Axis

_OLDEST_OPSET, _NEWEST_OPSET = 17, 23
_OWN_METADATA = "qonnx_"
_ALWAYS = "Leave it out: export always does that."
# For options of `torch.onnx.export`.
_REMEDIES = {
    "dynamic_axes": 'Use dynamic_shapes, such as {"x": {0: "batch", 2: "height"}}.',
    "training": "Leave it out: a model is exported as it runs in eval mode.",
    "custom_translation_table": "Leave it out: quantizers need no translation of their own.",
    **dict.fromkeys(("do_constant_folding", "optimize", "verify"), _ALWAYS),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    dynamic_shapes: Any = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    target: Target = DEFAULT
    opset_version: int | None = None
    inline_functions: bool = False
    pack_weights: bool | None = None
    strict: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        can_pack = self.opset >= FIRST_OPSET_WITH_4_BITS and self.target.reads_packed_weights
        if self.pack_weights and not can_pack:
            raise QonnxError(
                f"pack_weights needs opset {FIRST_OPSET_WITH_4_BITS} or newer, and a target that "
                "reads packed weights. Leave it out."
            )

    @property
    def opset(self) -> int:
        if self.opset_version is None:
            return self.target.default_opset
        return check_integer("opset_version", self.opset_version, _OLDEST_OPSET, _NEWEST_OPSET)

    @property
    def lowering(self) -> LoweringOptions:
        return LoweringOptions(
            writer=self.target,
            opset=self.opset,
            exact=self.exact,
            pack_weights=self.pack_weights,
            inline_functions=self.inline_functions,
        )

    def allowed_axes(self, axes: list[Axis]) -> list[Axis]:
        if not self.target.needs_fixed_shapes:
            return axes
        if any(axis.required or axis.is_for_cache for axis in axes):
            raise QonnxError(
                f"{self.target.name} needs fixed shapes. Leave dynamic_shapes and the cache out, "
                "and export a file for each size."
            )
        return []

    def require_recognized(self, kept_in_float: Sequence[object]) -> None:
        if self.strict and kept_in_float:
            places = "\n".join(f"  {kept}" for kept in kept_in_float)
            raise QonnxError(f"strict=True, but these quantizers cannot become QDQ:\n{places}")


def metadata_entries(metadata: object) -> dict[str, str]:
    """ONNX stores only text. Ultralytics, for one, reads a dict of names back from its `str`."""
    if not isinstance(metadata, Mapping | None):
        raise QonnxError(f"Expected metadata to be a dict, not a {type(metadata).__name__}.")
    entries = {key: str(value) for key, value in (metadata or {}).items()}
    for key, value in entries.items():
        if not isinstance(key, str) or key.startswith(_OWN_METADATA):
            raise QonnxError(
                f"Expected each key of metadata to be a string that does not start with "
                f"'{_OWN_METADATA}', as our own do, but got {key!r}. Rename it, or leave it out."
            )
        try:
            (key + value).encode()
        except UnicodeError as error:
            raise QonnxError(f"The metadata {key!r} is no valid Unicode. Replace it.") from error
    return entries


class _UnknownOption(QonnxError, TypeError):
    """Python itself raises a TypeError for one."""


def refuse_options(unknown: Mapping[str, object]) -> None:
    for name in unknown:
        remedy = _REMEDIES.get(name, "See help(export_quantized).")
        raise _UnknownOption(f"export_quantized has no option '{name}'. {remedy}")


def require_defaults(**options: object) -> None:
    """For options of `torch.onnx.export` that are True by default, and can only be so here."""
    for name, value in options.items():
        if value is not True:
            raise _UnknownOption(f"export_quantized takes only {name}=True. {_ALWAYS}")

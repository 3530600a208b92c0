"""The frontend that refuses, at their line, operators whose translation is known to be invalid."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from qonnx_core.errors import QonnxError
from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._support.module_scope import current_line


class Unsupported(Frontend):
    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        return {"istft": self._refuse_istft}

    def _refuse_istft(self, *_: Any, **__: Any) -> NoReturn:
        line = current_line()
        raise QonnxError(
            f"{self.context.scope.module} calls torch.istft{line and f', at {line}'}, and ONNX has "
            "no inverse STFT. Return torch.view_as_real of the spectrogram instead, and invert it "
            "after the file has run."
        )

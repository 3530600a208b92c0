"""onnxruntime's own session class, on our kernels."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from qonnx_core.errors import QonnxError, UnsoundModel, warn
from qonnx_runtime._session.opening import Opened, open_model
from qonnx_runtime._stock import Providers, StockSession

_create_stock = StockSession._create_inference_session
# What a session remembers of how it was asked for, so that it can open the model again.
_REQUEST = (
    *("_model_path", "_model_bytes", "_sess_options_initial"),
    *("_enable_fallback", "_read_config_from_model"),
)


class InferenceSession(ort.InferenceSession):
    """An `onnxruntime.InferenceSession` that hands the nodes where we win to our kernels.

    It has the same arguments, methods and errors, and gives the same bits.

    Args:
        same_bits: As for `Session`.

    Attributes:
        kernels: For each node that runs on one of our kernels, that kernel's name.
    """

    kernels: dict[str, str]

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        same_bits: bool = True,
        **kwargs: Any,
    ) -> None:
        self._same_bits = _checked(same_bits)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def _create_inference_session(self, *args: Any) -> None:
        _create(self, *args, same_bits=self._same_bits)


def patch_onnxruntime(*, same_bits: bool = True) -> None:
    """From now on, each new `onnxruntime.InferenceSession` in this process runs on our kernels.

    That holds for libraries that were imported before, too. `same_bits` is as for `Session`.
    """
    ours = functools.partialmethod(_create, same_bits=_checked(same_bits))
    ort.InferenceSession._create_inference_session = ours


def unpatch_onnxruntime() -> None:
    """Undo `patch_onnxruntime`. Sessions that are open stay as they are."""
    ort.InferenceSession._create_inference_session = _create_stock


def _checked(same_bits: object) -> bool:
    if not isinstance(same_bits, bool):
        raise QonnxError(f"Expected same_bits to be True or False, not {same_bits!r}.")
    return same_bits


def _create(
    session: ort.InferenceSession,
    providers: Providers | None,
    provider_options: Sequence[dict[Any, Any]] | None,
    disabled_optimizers: Sequence[str] | None = None,
    *,
    same_bits: bool,
) -> None:
    """onnxruntime calls this from its constructor, from `set_providers`, and to fall back."""
    session.kernels, opened = {}, None
    # With either, a plain session would run another graph than the one that we rewrite.
    if not disabled_optimizers and not session._read_config_from_model:
        opened = _opened(session, providers, provider_options, same_bits)
    if opened is None:
        return _create_stock(session, providers, provider_options, disabled_optimizers)
    given = session._sess_options
    vars(session).update({k: v for k, v in vars(opened.session).items() if k not in _REQUEST})
    # Libraries open other models with these. Ours would leave those unoptimized.
    session._sess_options, session.kernels = given or ort.SessionOptions(), opened.kernels
    for message in opened.warnings:
        warn(message, stacklevel=3)


def _opened(
    session: ort.InferenceSession,
    providers: Providers | None,
    provider_options: Sequence[dict[Any, Any]] | None,
    same_bits: bool,
) -> Opened | None:
    """None leaves the model to onnxruntime, which then runs it or raises its own error."""
    available = ort.get_available_providers()
    # This warns of any provider that is not installed, which onnxruntime then skips.
    pairs = zip(
        *check_and_normalize_provider_args(providers, provider_options, available), strict=True
    )
    usable = [(name, options) for name, options in pairs if name in available]
    source = session._model_path or session._model_bytes
    try:
        return open_model(
            source, options=session._sess_options, providers=usable, same_bits=same_bits
        )
    except UnsoundModel as error:
        warn(f"This model runs on stock onnxruntime, without our kernels. {error}", stacklevel=4)
    except QonnxError:
        pass
    return None

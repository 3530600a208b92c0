"""The toolchain's exceptions and warnings."""

import warnings

from qonnx_core.text import printable

# What reading data of the wrong structure raises.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class QonnxError(Exception):
    """A refusal. Its message gives the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep_lines=True)


class UnreadableModel(QonnxError):
    """We cannot load the file, though onnxruntime may."""


class UnsoundModel(QonnxError):
    """The file loads, but its numbers would mean nothing."""


def brief(error: BaseException, limit: int = 400) -> str:
    """The start of another library's message, which may go on to dump a whole graph."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"


def warn(message: str, stacklevel: int = 2) -> None:
    """`warnings.warn`, for a message that may hold names from a model."""
    warnings.warn(printable(message, keep_lines=True), stacklevel=stacklevel + 1)

"""The one exception that the toolchain raises."""

# What reading data of the wrong structure raises.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class QonnxError(Exception):
    """A refusal. Its message gives the cause and the remedy."""


def brief(error: BaseException, limit: int = 400) -> str:
    """The start of another library's message, which may go on to dump a whole graph."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"

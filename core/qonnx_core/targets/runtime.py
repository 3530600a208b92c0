"""A target's own runtime, as the checks see it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

# From inputs by name to outputs in the file's order.
Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


class RuntimeFailure(Exception):
    """The runtime refuses a file, or fails as it runs it."""


class Runtime(NamedTuple):
    # With its version.
    name: str
    load: Callable[[ir.Model], Run]

"""Checks on the arguments of public functions."""

import numbers

from qonnx_core.errors import QonnxError


def check_integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= most:
            return number
    raise QonnxError(f"Expected {name} to be a whole number from {least} to {most}: {value!r}.")

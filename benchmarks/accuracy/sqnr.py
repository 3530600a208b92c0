"""SQNR by its plain definition, so that the product's own measure does not judge the product."""

import numpy as np


def sqnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """In dB."""
    return float(10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum()))

"""A node for one of our kernels, its expected result, and random inputs for it."""

from dataclasses import dataclass, field

import numpy as np

f32, u8 = np.float32, np.uint8
IDENTITY = np.arange(256, dtype=u8)
# Empty, below one vector, with tails, and several blocks of the thread pool.
SIZES = (0, 1, 7, 33, 97, 1000, 300_001)
SPECIAL = f32([np.nan, np.inf, -np.inf, 0.0, -0.0, 3, -3, 1e-45, 3e38, -3e38])


@dataclass
class Case:
    op: str
    inputs: list
    expected: np.ndarray | None = None
    attributes: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op}{[(str(x.dtype), x.shape) for x in self.inputs]} {self.attributes}"

    def check(self, actual):
        """Bit for bit, but one NaN is as good as another."""
        assert isinstance(actual, np.ndarray), f"{self}: {actual}"
        assert (actual.shape, actual.dtype) == (self.expected.shape, self.expected.dtype), self
        bits = f"u{actual.itemsize}"
        is_nan = (actual != actual) & (self.expected != self.expected)
        wrong = (actual.view(bits) != self.expected.view(bits)) & ~is_nan
        assert not wrong.any(), f"{self}: {wrong.sum()} of {wrong.size} differ"


def codes(random, *shape):
    return random.integers(0, 256, shape, u8)


def floats(random, dtype, *shape):
    x = 3 * random.standard_normal(shape, f32)
    x.flat[: len(SPECIAL)] = SPECIAL[: x.size]
    return x.astype(dtype)


def saturated(values):
    return np.asarray(np.rint(values).clip(0, 255), u8)

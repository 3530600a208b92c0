"""The signal-to-quantization-noise ratio (SQNR) of a model's outputs against float."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# The float outputs on one batch, by name.
Outputs = Mapping[str, np.ndarray]

# An 8-bit model with an output of fewer dB counts as ruined.
RUINED = 15
# Values this many times further below zero than the highest is from it are masks, such as -1e9.
_MASKED = 100
# The variance of fewer values says little.
_FEWEST_FOR_VARIANCE = 16
# An output's mean may raise its score by this many dB at most.
_CREDIT_FOR_MEAN = 5
# How a class of less probability fares is of no interest.
_LEAST_PROBABILITY = 1e-9


@dataclass
class OutputError:
    """Sums over the values of one output that are finite in float."""

    count: int = 0
    total: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    # How many became NaN or infinite.
    broken: int = 0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        counts = np.isfinite(expected)
        if counts.any():
            counts &= expected >= -_MASKED * max(abs(float(expected[counts].max())), 1)
        expected = expected[counts].astype(np.float64)
        errors = actual[counts] - expected
        errors = errors[np.isfinite(errors)]
        self.count += expected.size
        self.broken += expected.size - errors.size
        self.total += float(expected.sum())
        self.signal += float(expected @ expected)
        self.noise += float(errors @ errors)

    @property
    def sqnr(self) -> float:
        """In dB."""
        return self._decibels(self.signal)

    @property
    def centred_sqnr(self) -> float:
        """With the mean left out of the signal: 1013 +- 1 is lost at an error of 1."""
        spread = self.signal - self.total**2 / max(self.count, 1)
        is_telling = self.count >= _FEWEST_FOR_VARIANCE and spread > 1e-12 * self.signal
        return self._decibels(spread if is_telling else self.signal)

    @property
    def score(self) -> float:
        """The SQNR, unless a large mean flatters it."""
        return min(self.sqnr, self.centred_sqnr + _CREDIT_FOR_MEAN)

    def _decibels(self, signal: float) -> float:
        if self.broken or (self.noise and not signal):
            return -math.inf
        return 10 * math.log10(signal / self.noise) if self.noise else math.inf


def compare(actual: Sequence[Outputs], expected: Sequence[Outputs]) -> dict[str, OutputError]:
    """Outputs whose shapes differ, such as lists of detections, are left out."""
    errors: dict[str, OutputError] = {}
    for ours, theirs in zip(actual, expected, strict=True):
        for name, values in theirs.items():
            if name in ours and ours[name].shape == values.shape:
                errors.setdefault(name, OutputError()).add(ours[name], values)
    return {name: error for name, error in errors.items() if error.count}


def probabilities_in(batches: Sequence[Outputs]) -> set[str]:
    """The names of the outputs that a softmax gave."""
    names = {name for outputs in batches for name in outputs}
    return names - {name for each in batches for name, y in each.items() if not _sums_to_one(y)}


def with_logarithms(batches: Sequence[Outputs], names: Collection[str]) -> list[Outputs]:
    return [
        {n: np.log(y.clip(min=_LEAST_PROBABILITY)) if n in names else y for n, y in each.items()}
        for each in batches
    ]


def _sums_to_one(y: np.ndarray) -> bool:
    if y.ndim < 2 or not y.size or not y.min() >= 0:
        return False
    return any(y.shape[axis] > 1 and np.allclose(y.sum(axis), 1, atol=1e-3) for axis in (1, -1))


def badness(errors: Iterable[OutputError]) -> tuple[int, float]:
    """A key to sort by: first the count of NaN, then the noise as a share of the variance."""
    errors = list(errors)
    shares = (noise_share(error.centred_sqnr) for error in errors if not error.broken)
    return sum(error.broken for error in errors), sum(shares)


def noise_share(decibels: float) -> float:
    """Bounded, so that sums and ratios of it stay finite."""
    return 10 ** (-max(decibels, -60) / 10)


def worst_score(errors: Iterable[OutputError]) -> float:
    return min((error.score for error in errors), default=math.inf)

"""The signal-to-quantization-noise ratio (SQNR) of a model's outputs against float.

A plain ratio of sums hears only what is loudest. So each sample, and each part of an output such as
a detector's boxes and its scores, is judged on its own scale.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

# The outputs on one batch, by name. Those of integers are labels.
Outputs = Mapping[str, np.ndarray]

# An 8-bit model with an output of fewer dB counts as ruined.
RUINED, _RUINED_CLASSIFIER = 15, 8
# The latter holds for so many classes, and so many samples of which that share keeps its class.
_FEWEST_CLASSES, _FEWEST_SAMPLES, _KEPT_CLASSES = 100, 8, 0.8
# How a class of less probability fares is of no interest.
LEAST_PROBABILITY = 1e-9
# Values this many times further below zero than the highest is from it are masks, such as -1e9.
_MASKED = 100
# Slices of an output that differ in size by this factor, with none between, are separate parts.
_GAP = 8
# The power of fewer values says little, so smaller samples are judged together.
_FEWEST_VALUES = 8
# An output's mean may raise its score by this many dB at most.
_CREDIT_FOR_MEAN = 5
# Of a larger output, such as a language model's logits, only evenly spaced values are compared.
_MOST_COMPARED = 2**21


@dataclass(frozen=True)
class OutputError:
    """In dB, for the worst part of one output."""

    sqnr: float
    # What decisions go by. It is lower where a large mean flatters the SQNR: 1013 +- 1 is lost at
    # an error of 1. Probabilities hide any error near 0 and 1, so theirs is that of the logarithms.
    score: float
    # How many values became NaN or infinite.
    broken: int = 0
    # How many samples are ruined, and so much worse than the rest that they were left out.
    outliers: int = 0
    # For labels, the share that is as in float.
    agreement: float | None = None
    # Whether it is a row of scores for each sample, of which nearly all keep their top class.
    keeps_classes: bool = False

    @property
    def is_ruined(self) -> bool:
        """Most of a classifier's scores are for classes that are far behind, and may be noisier."""
        return self.score < (_RUINED_CLASSIFIER if self.keeps_classes else RUINED)


def compare(actual: Sequence[Outputs], expected: Sequence[Outputs]) -> dict[str, OutputError]:
    """Outputs whose shapes differ, such as lists of detections, are left out."""
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for ours, theirs in zip(actual, expected, strict=True):
        for name, y in theirs.items():
            if name in ours and ours[name].shape == y.shape and np.isfinite(y).any():
                pairs.setdefault(name, []).append((np.atleast_1d(ours[name]), np.atleast_1d(y)))
    return {name: _error(*zip(*found, strict=True)) for name, found in pairs.items()}


def worst_score(errors: Iterable[OutputError]) -> float:
    return min((error.score for error in errors), default=math.inf)


def thinned(y: np.ndarray) -> np.ndarray:
    """A copy that is small enough to keep."""
    places = [slice(None)] * y.ndim
    if y.size > _MOST_COMPARED:
        places[int(np.argmax(y.shape))] = slice(None, None, y.size // _MOST_COMPARED + 1 | 1)
    return np.array(y[tuple(places)])


def is_probability(y: np.ndarray) -> bool:
    """Whether a softmax gave it."""
    if y.ndim < 2 or not y.size or not y.min() >= 0:
        return False
    return any(y.shape[axis] > 1 and np.allclose(y.sum(axis), 1, atol=1e-3) for axis in (1, -1))


def noise_weights(y: np.ndarray) -> np.ndarray:
    """What to multiply errors in `y` by, so that their squares add up to a share of its power."""
    counted, weights = _counted(y), np.zeros(y.shape, np.float32)
    for part in _parts([np.where(counted, y, 0)]):
        values = y[own := counted & part].astype(np.float64)
        if values.any():
            weights[own] = ((values.var() or values[0] ** 2) * values.size) ** -0.5
    return weights


def squared_error(actual: Outputs, expected: Outputs) -> float:
    """On one batch, as a share of the power, and summed over the outputs and their parts."""
    total = 0.0
    for name, y in expected.items():
        if name not in actual or actual[name].shape != y.shape:
            continue
        a, b = (_logarithms(x) if is_probability(y) else x for x in (actual[name], y))
        counted = (weights := noise_weights(b)) > 0
        total += float(np.square((a[counted] - b[counted]) * weights[counted], dtype=float).sum())
    return total


def _logarithms(y: np.ndarray) -> np.ndarray:
    return np.log(y.clip(min=LEAST_PROBABILITY))


def _error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> OutputError:
    if expected[0].dtype.kind != "f":
        same = np.concatenate([(a == b).ravel() for a, b in zip(actual, expected, strict=True)])
        # Labels change about in proportion to the size of the noise before them.
        decibels = _decibels((1 - same.mean()) ** 2)
        return OutputError(decibels, decibels, agreement=float(same.mean()))
    counted = [_counted(y) for y in expected]
    if broken := sum(
        int((own & ~np.isfinite(y)).sum()) for own, y in zip(counted, actual, strict=True)
    ):
        return OutputError(-math.inf, -math.inf, broken)
    error = _error_of_floats(actual, expected, counted)
    if any(y.ndim != 2 or y.shape[1] < _FEWEST_CLASSES for y in expected):
        return error
    kept = np.concatenate(
        [a.argmax(1) == b.argmax(1) for a, b in zip(actual, expected, strict=True)]
    )
    return replace(
        error, keeps_classes=len(kept) >= _FEWEST_SAMPLES and float(kept.mean()) >= _KEPT_CLASSES
    )


def _error_of_floats(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], counted: Sequence[np.ndarray]
) -> OutputError:
    if all(map(is_probability, expected)):
        ours, theirs = (list(map(_logarithms, side)) for side in (actual, expected))
        score = _error_of_part(ours, theirs, counted).score
        return OutputError(_error_of_part(actual, expected, counted).sqnr, score)
    parts = _parts([np.where(own, y, 0) for own, y in zip(counted, expected, strict=True)])
    errors = [_error_of_part(actual, expected, [own & part for own in counted]) for part in parts]
    sqnr, outliers = min(each.sqnr for each in errors), max(each.outliers for each in errors)
    return OutputError(sqnr, worst_score(errors), outliers=outliers)


def _counted(y: np.ndarray) -> np.ndarray:
    counted = np.isfinite(y)
    return counted & (y >= -_MASKED * max(abs(float(y.max(where=counted, initial=-np.inf))), 1))


def _parts(batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A mask for each part, along the axis whose slices differ most sharply in size."""
    parts, widest, rank = [np.array(True)], float(_GAP), batches[0].ndim
    # In a map of probabilities, rows that stay near 0 are background, and no part of their own.
    if rank > 3 and all(((y >= 0) & (y <= 1)).all() for y in batches):
        return parts
    for axis in range(1, rank):
        if any(y.ndim != rank or y.shape[axis] != batches[0].shape[axis] for y in batches):
            continue
        others = tuple(each for each in range(rank) if each != axis)
        sizes = np.max([np.abs(y).max(others) for y in batches], axis=0)
        ordered = np.unique(sizes[sizes > 0]).astype(np.float64)
        gaps = ordered[1:] / ordered[:-1]
        # With a single value in each slice, gaps are chance.
        is_telling = sum(y.size for y in batches) >= _FEWEST_VALUES * len(sizes)
        if is_telling and gaps.max(initial=0) > widest:
            widest, labels = gaps.max(), np.searchsorted(ordered[:-1][gaps > _GAP], sizes)
            labels = labels.reshape(-1, *[1] * (rank - 1 - axis))
            parts = [labels == label for label in np.unique(labels)]
    return parts


def _error_of_part(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], masks: Sequence[np.ndarray]
) -> OutputError:
    samples = []
    for ours, theirs, mask in zip(actual, expected, masks, strict=True):
        a, b = (np.where(mask, y, 0).reshape(len(y), -1).astype(float) for y in (ours, theirs))
        sums = mask.reshape(len(mask), -1), b, np.square(b), np.square(a - b)
        samples.append(np.stack([each.sum(1) for each in sums], 1))
    rows = np.concatenate(samples)
    rows = rows[rows[:, 0] > 0]
    together = math.ceil(_FEWEST_VALUES / rows[:, 0].mean())
    starts = np.arange(max(len(rows) // together, 1)) * together
    count, total, signal, noise = np.add.reduceat(rows, starts).T
    mean = total.sum() / count.sum()
    spread = signal - 2 * mean * total + mean**2 * count
    is_telling = count.sum() >= 2 * _FEWEST_VALUES and spread.sum() > 1e-12 * signal.sum()
    sqnr, outliers = _on_own_scales(noise, signal, count)
    centred = _on_own_scales(noise, spread, count)[0] if is_telling else sqnr
    return OutputError(sqnr, min(sqnr, centred + _CREDIT_FOR_MEAN), outliers=outliers)


def _on_own_scales(noise: np.ndarray, signal: np.ndarray, count: np.ndarray) -> tuple[float, int]:
    """The mean share of noise in dB, and how many samples were left out of it."""
    powers = (signal / count)[signal > 0]
    if not powers.size:
        return -math.inf if noise.any() else math.inf, 0
    # The quietest quarter, such as silence, is judged on the scale of the next.
    shares = noise / np.maximum(signal, np.quantile(powers, 0.25, method="lower") * count)
    usual = np.quantile(shares, 0.9, method="higher")
    is_outlier = shares > max(_GAP**2 * usual, 10 ** (-RUINED / 10))
    return _decibels(shares[~is_outlier].mean()), int(is_outlier.sum())


def _decibels(share: float) -> float:
    return -10 * math.log10(share) if share else math.inf

"""Find the factor for each channel that leaves the least noise in some tensors and their readers.

A larger factor gives a channel finer steps, until it widens the whole tensor's range. It also makes
the weights that read the channel smaller, and so coarser. With a high norm in place of each
maximum, the sum of those noises is convex in the factors' logarithms, so an iteration finds them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_NORM, _ITERATIONS = 12, 40
# No factor is further from 1 than this.
_SPREAD = 2.0**10
# Quieter channels are taken to be as loud as one of these quantiles. A neuron that seldom fires
# is quiet in the data, and would be clipped later if it were scaled up.
_FLOORS = (0.02, 0.2, 0.5, 0.75, 0.9, 0.99)
# Gains are estimates, so each channel counts for at least this share of the average one.
_DOUBT = 0.3
# A range may be this many times wider than the peaks that are known.
_HEADROOM = 4
# A step that costs time or memory has to promise to lower the noise to this share.
WORTHWHILE = 0.8


class Tensor(NamedTuple):
    # As in `Peaks`.
    first: np.ndarray
    second: np.ndarray
    # What the square of a clipped peak adds to the mean square error of its channel.
    clipping_share: float
    max_code: int
    # For each channel, what an error of 1 in it adds to the noise.
    gains: np.ndarray


class Multiplier(NamedTuple):
    """What multiplies the tensors' channels, and is divided by the factors before it is rounded."""

    # The largest values, as [groups, outputs, channels of a group]. Each output has its own step.
    sizes: np.ndarray
    # Its noise is `step**2 * importance * sum(power * factors**2)`, summed over the outputs.
    importance: np.ndarray
    power: np.ndarray

    def noise(self, factors: np.ndarray) -> float:
        own = factors.reshape(len(self.sizes), 1, -1)
        inputs = (self.power.reshape(own.shape) * np.square(own)).sum(2, keepdims=True)
        steps = (self.sizes / own).max(2, keepdims=True)
        return float((np.square(steps) * self.importance * inputs).sum())


def best_factors(
    tensors: Sequence[Tensor], readers: Sequence[Multiplier], worthwhile: float = WORTHWHILE
) -> tuple[np.ndarray, np.ndarray | None]:
    """The factors and, unless they are all 1, the peaks that new data is expected to bring.

    Each floor is tried on the second peaks, so that the first ones can stand for new data.
    """
    ones = np.ones(len(tensors[0].gains))
    peaks = np.array([[tensor.second, tensor.first] for tensor in tensors], np.float64)
    floors = np.quantile(peaks[:, 1].max(1), _FLOORS, axis=1)[:, :, None, None]
    # A quiet channel may grow towards whichever side the tensor as a whole does.
    sides = peaks[:, 1].max(2, keepdims=True)
    floors = floors * sides / sides.max(1, keepdims=True).clip(min=2.0**-100)

    def noise(factors: np.ndarray) -> float:
        of_weights = sum(reader.noise(factors) for reader in readers)
        return of_weights + sum(_on_new_data(tensor, factors) for tensor in tensors)

    # Inputs with bits to spare would get factors for the weights' sake, which seldom pay.
    of_weights = sum(reader.noise(ones) for reader in readers)
    if min(x.max_code for x in tensors) > 255 and of_weights > WORTHWHILE * noise(ones):
        return ones.astype(np.float32), None
    tried = _solve(np.maximum(peaks[:, 0], floors), tensors, readers)
    noises = list(map(noise, tried))
    best = int(np.argmin(noises))
    if not noises[best] < worthwhile * noise(ones):
        return ones.astype(np.float32), None
    (factors,) = _solve(np.maximum(peaks[:, 1], floors[best])[None], tensors, readers)
    # Each channel will overshoot the range by as much as it did in the trial.
    second, first = (peaks * tried[best]).swapaxes(0, 1)
    overshoots = (first / second.max(2, keepdims=True).clip(min=2.0**-100)).clip(max=_HEADROOM)
    expected = overshoots * (peaks[:, 1] * factors).max(2, keepdims=True) / factors
    return factors.astype(np.float32), expected.astype(np.float32)


def _solve(
    peaks: np.ndarray, tensors: Sequence[Tensor], readers: Sequence[Multiplier]
) -> np.ndarray:
    """From several sets of peaks, [sets, tensors, 2, channels], to the factors for each."""
    largest = peaks.max(3, keepdims=True)
    powers = (peaks / largest.clip(min=2.0**-100)) ** _NORM
    gains = np.array([tensor.gains / (12 * tensor.max_code**2) for tensor in tensors])
    squares = np.square(peaks.sum(2)).clip(min=2.0**-200)
    gains = gains + _DOUBT * (gains * squares).mean(2, keepdims=True) / squares
    sizes = [reader.sizes.max(2, keepdims=True).clip(min=2.0**-100) for reader in readers]
    weight_powers = [(x.sizes / size) ** _NORM for x, size in zip(readers, sizes, strict=True)]
    factors = np.ones((len(peaks), peaks.shape[3]))
    for _ in range(_ITERATIONS):
        # The parts of the noise's gradient that grow with a factor, and that fall with it.
        shares = powers * (raised := factors**_NORM)[:, None, None]
        totals = shares.sum(3, keepdims=True).clip(min=2.0**-900)
        bounds = largest * totals ** (1 / _NORM)
        spans, own = bounds.sum(2), gains / np.square(factors)[:, None]
        growing = (spans * own.sum(2, keepdims=True) * (bounds / totals * shares).sum(2)).sum(1)
        falling = (np.square(spans) * own).sum(1)
        for reader, size, weights in zip(readers, sizes, weight_powers, strict=True):
            grouped = factors.T.reshape(len(size), -1, len(factors))
            inputs = reader.power.reshape(len(size), -1, 1) * np.square(grouped)
            totals = (weights @ (inverse := 1 / raised.T.reshape(grouped.shape))).clip(
                min=2.0**-900
            )
            steps = reader.importance * np.square(size) * totals ** (2 / _NORM)
            pulls = inverse * (weights.swapaxes(1, 2) @ (steps / totals))
            growing += (inputs * steps.sum(1, keepdims=True)).reshape(-1, len(factors)).T
            falling += (inputs.sum(1, keepdims=True) * pulls).reshape(-1, len(factors)).T
        ratios = (falling + 2.0**-300) / (growing + 2.0**-300)
        factors *= ratios.clip(2.0**-_NORM, 2.0**_NORM) ** (1 / (_NORM + 2))
        factors = (factors / np.median(factors, 1, keepdims=True)).clip(1 / _SPREAD, _SPREAD)
    return factors


def _on_new_data(tensor: Tensor, factors: np.ndarray) -> float:
    """The noise of rounding and of clipping, with the best range from the second peaks up."""
    bounds = (tensor.second * factors).max(1, keepdims=True)
    ranges = bounds * np.geomspace(1, _HEADROOM, 9)[:, None, None] / factors
    rounding = np.square(ranges.sum(1) / tensor.max_code) / 12
    clipping = np.square((tensor.first - ranges).clip(min=0)).sum(1) * tensor.clipping_share
    return float(((rounding + clipping) @ tensor.gains).min())

"""Fit one kind of levels to a matrix whose every row is one block, with a scale of its own."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from qonnx_core.scheme.elements import E2M1, E4M3, E5M2, Element
from qonnx_torch._export.recognize.weights.lattice import find_lattice
from qonnx_torch._export.recognize.weights.precision import FLOAT32, TOLERANCE, Precision

# Bounds the memory for temporary arrays.
_AT_ONCE = 2**18
_SMALL_INTEGERS = Element("int5", np.arange(-15, 16, dtype=np.float32))


class Fit(NamedTuple):
    """A level is `element.values[code] * scale`, `(code - zero_point) * scale`, or else
    `code * scale + offset`."""

    codes: np.ndarray
    scale: np.ndarray
    element: Element | None = None
    zero_point: np.ndarray | None = None
    offset: np.ndarray | None = None


Fitter = Callable[[np.ndarray, Precision], Fit | None]


def fit_element(
    element: Element, tops: np.ndarray, blocks: np.ndarray, precision: Precision
) -> Fit | None:
    """`tops` are the values of `element` that a block's largest magnitude may stand for."""
    codes, scale = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), np.float32)
    rows = max(1, _AT_ONCE // blocks.shape[1])
    # The first block alone rules out most weights.
    for part in np.split(np.arange(len(blocks)), range(1, len(blocks), rows)):
        for top in tops:
            fits, found, scales = _fit_with_top(element, top, blocks[part], precision)
            codes[part[fits]], scale[part[fits]] = found[fits], scales[fits]
            if not (part := part[~fits]).size:
                break
        else:
            return None
    return Fit(codes, scale, element)


def _fit_with_top(
    element: Element, top: np.float32, blocks: np.ndarray, precision: Precision
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each block whether it fits, its codes and its scale."""
    largest = np.abs(blocks).max(axis=1)
    guess = np.where(largest > 0, largest / top, np.float32(1))
    codes = element.nearest(blocks / guess[:, None])
    levels, (low, high) = element.values[codes], precision.origins(blocks)
    # Each value allows a range of scales, and the block fits if the ranges overlap.
    with np.errstate(all="ignore"):
        ends = low / levels, high / levels
        least = np.where(levels != 0, np.minimum(*ends), 0).max(axis=1)
        most = np.where(levels != 0, np.maximum(*ends), np.inf).min(axis=1)
    fits = (least <= most) & ((levels != 0) | ((low <= 0) & (high >= 0))).all(axis=1)
    if precision == FLOAT32:
        return fits, codes, _closest_scale(guess, levels, blocks)
    return fits, codes, np.where(largest > 0, (least + most) / 2, guess)


def _closest_scale(guess: np.ndarray, levels: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Of `guess` and its two neighbours in float32, the one that gives the most exact values."""
    scales = np.stack([guess, np.nextafter(guess, 0), np.nextafter(guess, np.inf)])
    misses = (levels[:, :256] * scales[:, :, None] != blocks[:, :256]).sum(axis=2)
    return scales[misses.argmin(axis=0), np.arange(len(blocks))]


def fit_small_integers(blocks: np.ndarray, precision: Precision) -> Fit | None:
    # The coarsest spacing first, which needs the fewest codes.
    fit = fit_element(_SMALL_INTEGERS, _SMALL_INTEGERS.values[16:], blocks, precision)
    if fit is None:
        return None
    fit = _with_zero_points(fit.codes.astype(np.int16) - 15, fit.scale)
    return fit if fit and fit.codes.max() < 16 else None


def fit_bytes(blocks: np.ndarray, precision: Precision) -> Fit | None:
    if precision != FLOAT32 or (lattice := find_lattice(blocks, 255, True, TOLERANCE)) is None:
        return None
    levels = lattice.index[:, :256].astype(np.float32)
    return _with_zero_points(
        lattice.index, _closest_scale(lattice.step.astype(np.float32), levels, blocks)
    )


def _with_zero_points(whole: np.ndarray, scale: np.ndarray) -> Fit | None:
    zero_point = -whole.min(axis=1).clip(max=0)
    # Symmetric weights keep their one zero point, which more runtimes take.
    for middle in (8, 128):
        if -middle <= whole.min() and whole.max() < middle:
            if middle == 8 or (whole.max(axis=1) + zero_point).max() > 15:
                zero_point = np.full_like(zero_point, middle)
            break
    codes = whole + zero_point[:, None]
    return Fit(codes.astype(np.uint8), scale, zero_point=zero_point) if codes.max() < 256 else None


def fit_with_offsets(most: int, blocks: np.ndarray, precision: Precision) -> Fit | None:
    """For a zero point that is no whole number, as HQQ has."""
    if precision != FLOAT32 or (lattice := find_lattice(blocks, most, False, TOLERANCE)) is None:
        return None
    scale, offset = lattice.step.astype(np.float32), lattice.origin.astype(np.float32)
    return Fit(lattice.index.astype(np.uint8), scale, offset=offset)


def fit_codebook(most: int, blocks: np.ndarray, precision: Precision) -> Fit | None:
    """One table of up to `most` values, scaled by each block's largest magnitude, as in NF4."""
    scale = np.abs(blocks).max(axis=1) if len(blocks) > 1 else np.ones(1, np.float32)
    scale = np.where(scale > 0, scale, np.float32(1))
    gap = TOLERANCE if precision == FLOAT32 else 2 * _spacing_at_one(precision)
    sample = blocks[: 1 + 4096 // blocks.shape[1], :4096]
    for rows in (sample, blocks):
        shares, counts = np.unique(rows / scale[: len(rows), None], return_counts=True)
        starts = np.flatnonzero(np.r_[True, np.diff(shares) > gap * np.abs(shares[1:])])
        if len(starts) > most:
            return None
    codes = (np.searchsorted(shares[starts], blocks / scale[:, None], "right") - 1).astype(np.uint8)
    if precision == FLOAT32:
        clusters = zip(np.split(shares, starts[1:]), np.split(counts, starts[1:]), strict=True)
        table = np.array([values[times.argmax()] for values, times in clusters])
    else:
        # Each entry lies where the ranges that its values allow overlap.
        least, greatest = np.full(len(starts), -np.inf), np.full(len(starts), np.inf)
        low, high = precision.origins(blocks)
        np.maximum.at(least, codes.ravel(), (low / scale[:, None]).ravel())
        np.minimum.at(greatest, codes.ravel(), (high / scale[:, None]).ravel())
        if (least > greatest).any():
            return None
        table = ((least + greatest) / 2).astype(np.float32)
    return Fit(codes, scale, Element(f"codebook of {len(table)}", table))


def _spacing_at_one(precision: Precision) -> float:
    return 2 * float(precision.origins(np.ones((1, 1), np.float32))[1].item() - 1)


def _float_fitter(element: Element, count: int) -> Fitter:
    return partial(fit_element, element, element.values[::-1][:count])


# By the bits of a code. Powers of two move between a float type's values and its scale, so its
# largest value with each mantissa covers all cases.
FITTERS: dict[int, list[Fitter]] = {
    4: [
        fit_small_integers,
        partial(fit_with_offsets, 15),
        _float_fitter(E2M1, 2),
        partial(fit_codebook, 16),
    ],
    8: [
        _float_fitter(E4M3, 8),
        _float_fitter(E5M2, 4),
        fit_bytes,
        partial(fit_with_offsets, 255),
        partial(fit_codebook, 256),
    ],
}

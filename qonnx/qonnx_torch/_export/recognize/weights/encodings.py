"""From its values, recover a weight that is quantized in blocks, to FP8 or to a codebook."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.scheme import decoding as forms
from qonnx_core.scheme.decoding import Decoding, Stored
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_torch._export.recognize.weights.block_fits import FITTERS, Fit
from qonnx_torch._export.recognize.weights.layouts import Layout, layouts
from qonnx_torch._export.recognize.weights.precision import FLOAT32, Precision, is_close

# Fewer values than this fit some grid by chance.
_LEAST_SIZE = 64
_SAMPLE = 512


class Encoding(NamedTuple):
    decoding: Decoding
    description: str
    # Whether its levels are those of a DQ: evenly spaced, or FP8.
    is_uniform: bool


def repeats_values(weight: np.ndarray) -> bool:
    """A quick test that float weights fail: in a block of codes, some magnitudes repeat."""
    is_narrow = len(Precision.candidates(weight)) > 1
    for array in (
        weight,
        weight.swapaxes(-1, -2),
        weight.swapaxes(0, 1),
        np.moveaxis(weight, 1, -1),
    ):
        start = np.abs(array.flat[: 8 * _SAMPLE])
        start = start[start != 0][:_SAMPLE]
        if is_narrow:
            # 16-bit floats repeat by chance too, but only 2% do so among their 16 neighbours.
            windows = np.sort(start[: len(start) // 16 * 16].reshape(-1, 16))
            if np.count_nonzero(np.diff(windows) == 0) > max(0.06 * windows.size, 4):
                return True
        elif len(start) - len(np.unique(start)) >= 4:
            return True
    return False


def recover_encoding(
    weight: np.ndarray, sizes: Sequence[int] = (), indices: Sequence[np.ndarray] = ()
) -> Encoding | None:
    """`sizes` and `indices` are hints for `layouts`."""
    if weight.size < _LEAST_SIZE or not np.isfinite(weight).all() or not np.ptp(weight):
        return None
    candidates = list(product(FITTERS, layouts(weight.shape, sizes, indices)))
    candidates.sort(key=lambda pair: pair[0] * weight.size + 32 * pair[1].scales)
    # Transposing a large weight for each candidate would take longer than the search.
    starts: dict[Layout, np.ndarray] = {}
    precisions = Precision.candidates(weight)
    for bits, layout in candidates:
        if layout not in starts:
            starts[layout] = _first_blocks(weight, layout)
        for precision in precisions:
            for fitter in FITTERS[bits]:
                if fitter(starts[layout], precision) is None:
                    continue
                matrix = layout.matrix(weight)
                fit = fitter(
                    forms.padded(matrix, layout.block).reshape(-1, layout.block), precision
                )
                if fit is None or (
                    fit.element
                    and not fit.element.dtype
                    and not 2 <= len(fit.element.values) <= weight.size // 8
                ):
                    continue
                found = _encoding(fit, layout, precision)
                if is_worth_storing(found.decoding, weight):
                    return found
    return recover_palettes(weight)


def _first_blocks(weight: np.ndarray, layout: Layout) -> np.ndarray:
    """Enough to refute most layouts."""
    count = min(weight.size, layout.width * (1 + _SAMPLE // layout.width))
    if layout.scales == 1:
        return weight.flat[: 8 * _SAMPLE][None]
    rows = weight.transpose(layout.axes).flat[:count].reshape(-1, layout.width)
    rows = rows if layout.order is None else rows[:, layout.order]
    return forms.padded(rows, layout.block).reshape(-1, layout.block)


def is_worth_storing(decoding: Decoding, weight: np.ndarray) -> bool:
    is_small = forms.stored_bytes(decoding) < weight.nbytes / 2
    return is_small and is_close(forms.evaluate(decoding), weight)


def to_the_last_bit(encoding: Encoding, weight: np.ndarray) -> Encoding:
    """With the model's own rounding errors added. They are a few ulp, which 16 bits mostly hold."""
    if not (rest := weight - forms.evaluate(encoding.decoding)).any():
        return encoding
    narrow = rest.astype(ir.DataType.BFLOAT16.numpy())
    stored = forms.cast(Stored("rest", narrow)) if (narrow == rest).all() else Stored("rest", rest)
    return encoding._replace(decoding=forms.step("Add", encoding.decoding, stored))


def recover_palettes(weight: np.ndarray) -> Encoding | None:
    """A table for each output channel, as k-means for each row gives."""
    rows = weight.reshape(len(weight), -1)
    tables = []
    for row in rows:
        tables.append(np.unique(row))
        if len(tables[-1]) > min(256, len(row) // 4):
            return None
    width = max(map(len, tables))
    codes = np.stack([np.searchsorted(table, row) for table, row in zip(tables, rows, strict=True)])
    table = Stored("table", np.stack([np.pad(each, (0, width - len(each))) for each in tables]))
    indices = forms.cast(forms.stored_codes(codes, width - 1), ir.DataType.INT32)
    decoding = forms.reshaped(forms.step("GatherElements", table, indices, axis=1), weight.shape)
    if width < 2 or not is_worth_storing(decoding, weight):
        return None
    return Encoding(decoding, f"a codebook of {width} for each channel", False)


def _encoding(fit: Fit, layout: Layout, precision: Precision) -> Encoding:
    rows = fit.codes.size // (-(-layout.width // layout.block) * layout.block)
    codes = fit.codes.reshape(rows, -1)[:, : layout.width]
    block = layout.block if layout.block < layout.width else 0

    def shaped(numbers: np.ndarray) -> np.ndarray:
        return numbers.reshape((rows, -1) if block else (rows,) if rows > 1 else ())

    scale = shaped(fit.scale)
    zero_point = None if fit.zero_point is None else shaped(fit.zero_point)
    offset = 0 * scale if fit.offset is None else shaped(fit.offset)
    if zero_point is not None:
        offset = -zero_point * scale
    axis = 1 if block else 0 if rows > 1 else None
    max_code = max(int(codes.max()), 0 if zero_point is None else int(zero_point.max()))
    grid = Grid(
        scale,
        offset,
        Rounding.HALF_EVEN,
        0,
        max_code,
        scale,
        offset,
        axis,
        block,
        zero_point,
        fit.element,
    )
    if axis is None or (
        not block and rows == layout.shape[0] and layout.axes == tuple(sorted(layout.axes))
    ):
        decoding = forms.of_grid(grid, codes.reshape(layout.shape))
    else:
        decoding = layout.restored(forms.of_grid(grid, codes))
    if precision != FLOAT32:
        # After a DQ, which it does not fold, onnxruntime would drop the two Casts.
        decoding = forms.rounded_to(forms.without_dequantize(decoding), precision.dtype)

    kind = fit.element.name if fit.element else "uint4" if max_code < 16 else "uint8"
    scope = "" if axis is None else f" in blocks of {layout.block}"
    if axis == 0 and rows in layout.shape:
        scope = " for each channel"
    order = "" if layout.order is None else ", reordered"
    is_uniform = fit.element is None or fit.element.dtype is not None
    return Encoding(decoding, kind + scope + order, is_uniform)

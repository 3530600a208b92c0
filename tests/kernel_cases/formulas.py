"""Cases for the float steps between integer layers."""

import itertools
import math

import numpy as np

from kernel_cases.case import Case, codes, f32, floats, u8
from kernel_cases.transformers import Near

DEQUANTIZE, ADD, SUB, MUL, DIV, MAX, MIN, ROUND, LEAKY, *_, RAMP, SIGMOID, GELU, TANH_GELU = range(
    15
)
NUMBER, A, B = -1, 16, 17
# Each pair broadcasts in its own way: whole, by a short or a long period, by planes, or both ways.
SHAPES = (
    ((0, 3), (3,)),
    ((), ()),
    ((7,), (7,)),
    ((2, 23, 19, 24), (24,)),
    ((3, 5, 9, 11), (5, 1, 1)),
    ((2, 13, 17, 40), (2, 1, 1, 40)),
    ((5, 4100), (4100,)),
    ((37, 1, 3), (1, 530, 1)),
    ((1, 1), (3, 600)),
)


def _formula(steps, x_codes, x_floats, expected, kind=Case, **options):
    """A step is its kind, its target, its operands and its two numbers."""
    inputs = [f32([step[4:] for step in steps]), *[x_codes] * 8, *x_floats]
    attributes = {"steps": [n for step in steps for n in step[:4]], "step": 0.05, "zero": 90}
    op = "FormulaToCodes" if expected.dtype == u8 else "Formula"
    return kind(op, inputs, np.asarray(expected), attributes, **options)


def formula_cases(random):
    steps = [
        (DEQUANTIZE, 0, 0, NUMBER, 120, 0.03),
        (MUL, 1, 0, A, 0, 0),
        (SUB, 1, NUMBER, 1, 0.7, 0),
        (LEAKY, 2, 1, NUMBER, 0.1, 0),
        (DIV, 3, B, NUMBER, 0.3, 0),
        (ROUND, 3, 3, NUMBER, -7, 9),
        (ADD, 0, 2, 3, 0, 0),
        (MAX, 0, 0, NUMBER, -4, 0),
        (MIN, 0, 0, NUMBER, 6, 0),
    ]
    for own, other in (*SHAPES, *(pair[::-1] for pair in SHAPES)):
        x, a, b = (
            codes(random, *own),
            *(f32(floats(random, f32, math.prod(s)).reshape(s)) for s in (other, own)),
        )
        y = f32(0.7) - (f32(x) - 120) * f32(0.03) * a
        whole = np.rint(np.nan_to_num(b / f32(0.3), nan=-7)).clip(-7, 9) + f32(0)
        y = f32(np.where(y >= 0, y, y * f32(0.1)) + whole).clip(f32(-4), f32(6))
        yield _formula(steps, x, (a, b), y)
        rounded = (np.rint(np.nan_to_num(y / f32(0.05), nan=-999)) + 90).clip(0, 255).astype(u8)
        yield _formula(steps, x, (a, b), rounded)
    x = np.linspace(-100, 100, 2999, dtype=f32) * np.abs(np.linspace(-1, 1, 2999, dtype=f32))
    real, erf = x.astype(float), np.vectorize(math.erf)
    for kind, y in {
        RAMP: (real * 0.25 + 0.5).clip(0, 1),
        SIGMOID: 1 / (1 + np.exp(-0.25 * real)),
        GELU: real / 2 * (1 + erf(real / 2**0.5)),
        TANH_GELU: real / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (real + 0.044715 * real**3))),
    }.items():
        step = kind, 5, A, NUMBER, 0.25, 0.5
        yield _formula([step], codes(random, 1), [x], f32(y), Near, error=1e-6)


def reduction_cases(random):
    functions = np.sum, np.mean, lambda x, *axes, **keep: np.sqrt(np.sum(x * x, *axes, **keep))
    places = ((2, 33, 7, 45), 1, 2), ((50, 2, 64), 1, 1), ((3, 5), 0, 1), ((0, 4, 9), 1, 1)
    for (kind, function), (shape, first, count) in itertools.product(enumerate(functions), places):
        # Small whole numbers have one sum in any order.
        x, keeps = f32(random.integers(-9, 9, shape)), int(random.integers(2))
        y = function(x, tuple(range(first, first + count)), keepdims=bool(keeps))
        attributes = {"first": first, "count": count, "kind": kind, "keepdims": keeps}
        yield Case("ReduceAxes", [x], y, attributes)
    for shape, groups in (((2, 12, 5, 7), 3), ((1, 40, 1100), 1), ((3, 9, 1, 1), 3)):
        x, gain = 1000 + random.standard_normal(shape, f32), f32(random.uniform(1, 2, groups))
        deviation = np.sqrt(x.reshape(len(x), groups, -1).astype(float).var(-1) + 0.5)
        scale = f32(gain / deviation).repeat(shape[1] // groups, 1)
        scale = scale.reshape(*shape[:2], *[1] * len(shape[2:]))
        for is_last in (0, 1):
            given, y = (np.moveaxis(a, 1, -1).copy() if is_last else a for a in (x, scale))
            attributes = {"epsilon": 0.5, "channels_last": is_last}
            yield Near("GroupMoments", [given, gain, gain], y, attributes, 2e-6)


def pad_cases(random):
    for shape, pads in (
        ((2, 5, 7, 19), [1, 0, 2, 3]),
        ((1, 0, 3, 4), [1] * 4),
        ((0, 2, 2, 3), [1] * 4),
    ):
        x, fill = codes(random, *shape), codes(random, shape[3])
        y = np.empty(
            (shape[0], shape[1] + sum(pads[::2]), shape[2] + sum(pads[1::2]), shape[3]), u8
        )
        y[:] = fill
        y[:, pads[0] : pads[0] + shape[1], pads[1] : pads[1] + shape[2]] = x
        yield Case("PadPixels", [x, fill], y, {"pads": pads})

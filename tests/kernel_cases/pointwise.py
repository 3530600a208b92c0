"""Cases for the kernels that work on each value alone."""

import itertools

import numpy as np

from kernel_cases.case import IDENTITY, SIZES, Case, codes, f32, floats, saturated, u8


def activation_cases(random):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    inputs = [floats(random, dtype, size) for dtype in (f32, np.float16) for size in SIZES]
    for x in (*inputs, every_half):
        gate = (x.astype(f32) + 3).clip(0, 6)
        yield Case("HardSigmoid", [x], (gate / 6).astype(x.dtype))
        yield Case("HardSwish", [x], (x.astype(f32) * gate / 6).astype(x.dtype))


def pact_cases(random):
    layouts = [((size,), -1, 1) for size in SIZES]
    layouts += [
        ((5, 3, 37), 1, 3),
        ((999, 19), -1, 19),
        ((0, 3, 5), 1, 3),
        ((7, 2, 3), -2, 2),
        ((3, 5, 9001), 1, 5),
    ]
    for dtype, (shape, axis, channels) in itertools.product((f32, np.float16), layouts):
        x = floats(random, dtype, *shape)
        parameters = list(
            random.uniform([[-1], [0.01], [0.01], [-1]], 0.3, (4, channels)).astype(f32)
        )
        low, step, scale, offset = (p.reshape(-1, *[1] * (~axis % x.ndim)) for p in parameters)
        attributes = {"axis": axis, "half": float(random.choice([0, 0.5])), "top": 200.0}
        steps = (x.astype(f32) - low) / step + f32(attributes["half"])
        k = np.floor(np.nan_to_num(steps).clip(0, 200))
        yield Case("PactCodes", [x, *parameters[:2]], k.astype(u8), attributes)
        levels = ((k - 7) * scale + offset).astype(dtype)
        yield Case("Pact", [x, *parameters], levels, {**attributes, "zero": 7.0})


def table_cases(random):
    for size, table in itertools.product(
        SIZES, (codes(random, 256), IDENTITY, IDENTITY.clip(9, 180))
    ):
        x = codes(random, size)
        yield Case("Table", [x, table], table[x])
    yield Case("Table", [x.view(np.int8), table.view(np.int8)], table[x].view(np.int8))
    # AVX2 has special ways for ramps, and for tables with constant ends.
    x, line = codes(random, 40_001), np.arange(256)
    for _ in range(40):
        first, last = sorted(random.integers(0, 256, 2))
        ramp = random.uniform(-3, 3) * (line - random.integers(256)) + 128
        bumpy = np.rint(ramp + (line == random.integers(256)) * random.integers(3)).clip(0, 255)
        for table in (bumpy.astype(u8), codes(random, 256)[line.clip(first, last)]):
            yield Case("Table", [x, table], table[x])


def quantize_cases(random):
    ties = f32(np.arange(-300, 300) + 0.5) * f32(0.03)
    for x in (ties, *(floats(random, f32, size) for size in SIZES)):
        table, steps = codes(random, 256), np.nan_to_num(np.rint(x / f32(0.03)) + 77)
        yield Case(
            "QuantizeCodes", [x, table], table[saturated(steps)], {"scale": 0.03, "zero": 77}
        )


def feature_cases(random):
    for shape in ((1,), (0, 16), (3, 5, 37), (70, 768), (2, 20_001)):
        x, table = floats(random, f32, *shape), codes(random, 256)
        factors = random.uniform(-2, 2, shape[-1]).astype(f32)
        k = saturated(np.nan_to_num(np.rint(x * factors / f32(0.03)) + 77))
        yield Case("ScaledCodes", [x, factors, table], table[k], {"step": 0.03, "zero": 77})
    for x in (floats(random, f32, size) for size in SIZES):
        yield Case("NanToZero", [x], np.where(np.isnan(x), f32(0), x))

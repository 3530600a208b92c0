"""Cases for sums and products of codes."""

import numpy as np

from kernel_cases.case import IDENTITY, SIZES, Case, codes, f32, saturated


def grids(random, step):
    scales = random.uniform(0.02, 0.05, 3).astype(f32) * f32([1, 1, 2])
    attributes = {f"{step}_{side}_scale": float(s) for side, s in zip("aby", scales, strict=True)}
    return attributes | {f"{step}_{side}_zero": int(random.integers(40, 200)) for side in "aby"}


def _read(attributes, step, sides):
    return (
        [f32(attributes[f"{step}_{side}_{role}"]) for side in sides] for role in ("scale", "zero")
    )


def _fma(a, b, c):
    return f32(np.longdouble(a) * np.longdouble(b) + np.longdouble(c))


def multiplied(a, b, attributes):
    (sa, sb, sy), (za, zb, zy) = _read(attributes, "mul", "aby")
    return saturated((a.astype(f32) - za) * (b.astype(f32) - zb) * (sa * sb / sy) + zy)


def added(a, b, attributes):
    pairs = list(zip(a.shape[::-1], b.shape[::-1], strict=False)) or [((1, *a.shape)[-1], 1)]
    swaps = next((pair for pair in pairs if pair != (1, 1)), (1, 1))[0] == 1
    (sa, sb, sy), (za, zb, zy) = _read(attributes, "add", "bay" if swaps else "aby")
    a, b = (b, a) if swaps else (a, b)
    return saturated(_fma(a, sa / sy, _fma(b, sb / sy, zy - _fma(sa / sy, za, sb / sy * zb))))


BROADCASTS = [
    *(((size,),) * 3 for size in SIZES),
    ((), (), ()),
    ((2, 9, 11, 72), (2, 1, 1, 72), (2, 1, 1, 72)),
    ((2, 1, 1, 5), (2, 40, 50, 5), (1, 1, 1, 5)),
    ((2, 5, 7, 7), (2, 5, 1, 1), (5, 1, 1)),
    ((2, 3, 1, 1), (2, 3, 37, 41), (2, 3, 1, 1)),
    ((2, 1), (2, 60_001), ()),
    ((3, 5000), (5000,), (3, 1)),
    ((3, 1, 5, 1, 17), (4, 1, 2, 1), (3, 4, 1, 1, 17)),
    ((0, 4, 3), (4, 1), (3,)),
    ((5, 1), (1,), (5, 33)),
]


def arithmetic_cases(random):
    for shapes in BROADCASTS:
        a, b, c, gate, table = (codes(random, *shape) for shape in (*shapes, (256,), (256,)))
        mul, add, second = grids(random, "mul"), grids(random, "add"), int(random.integers(2))
        product, total = multiplied(a, b, mul), added(a, b, add)
        yield Case("IntegerMul", [a, b, IDENTITY], product, mul)
        yield Case("IntegerAdd", [a, b, table], np.asarray(table[total]), add)
        result = added(c, product, add) if second else added(product, c, add)
        attributes = mul | add | {"product_second": second}
        yield Case("IntegerMulAdd", [a, b, c, table], np.asarray(table[result]), attributes)
        result = multiplied(total, np.asarray(gate[c]), mul)
        yield Case("IntegerAddMul", [a, b, c, gate, table], np.asarray(table[result]), mul | add)

"""Nodes for the kernels of transformers, each with its result from plain NumPy."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from kernel_cases.case import Case, codes, f32, u8

f64 = np.float64
GRID = {"step": 0.03, "zero": 77, "low": 3, "high": 240}


@dataclass
class Near(Case):
    """For float sums in another order. `expected` is from float64, and `error` is absolute."""

    error: float = 0.0

    def check(self, actual):
        assert isinstance(actual, np.ndarray), f"{self}: {actual}"
        assert (actual.shape, actual.dtype) == (self.expected.shape, self.expected.dtype), self
        np.testing.assert_allclose(f64(actual), self.expected, 0, self.error, err_msg=str(self))


def _steps(y, factors):
    return y * factors / f32(GRID["step"])


def _codes(steps):
    return (np.rint(steps) + GRID["zero"]).clip(GRID["low"], GRID["high"]).astype(u8)


def _one_result(width, activation=0):
    return {"results": 1, "widths": [width], "activation": activation}


def _linear(random, x, weights, x_zero, has_zero_points=False):
    """The kernel's inputs, its sums, and its floats."""
    width = weights.shape[1]
    w_zero = random.integers(-128, 128, width, np.int32) * has_zero_points
    offset = random.integers(-9000, 9000, width, np.int32)
    sums = (f64(x) - x_zero) @ (f64(weights) - w_zero) + offset
    sums = sums.astype(np.int64).astype(np.int32)
    scale = f32(
        random.uniform(1, 4, width) / np.sqrt(1 + (f64(sums) ** 2).sum() / (sums.size or 1))
    )
    bias, factors = random.standard_normal((2, width), f32)
    inputs = [x, weights, bias, factors, scale, w_zero, offset, np.array(x_zero, u8), f32([0.7])]
    return inputs, sums, sums.astype(f32) * (scale * f32(0.7)) + bias


def _rows(random, kind, shape):
    """Codes and their zero point. Without VNNI, each kind takes another way through the kernel."""
    zero = int(random.integers(60, 200))
    if kind == "uniform":
        return codes(random, *shape), zero
    if kind == "extreme":
        return np.full(shape, 255 * (zero % 2), u8), 255 * (1 - zero % 2)
    spread = (
        random.standard_normal(shape) * 9 if kind == "normal" else random.standard_cauchy(shape)
    )
    return (zero + spread).clip(0, 255).astype(u8), zero


def linear_cases(random):
    shapes = [((1,), 1), ((1, 300), 130), ((2, 5, 37), 64), ((31, 256), 71), ((0, 16), 8)]
    shapes += [((rows, 70), 17) for rows in range(2, 8)] + [((301, 24), 9)]
    kinds = ("uniform", "normal", "outliers", "extreme")
    for index, ((shape, width), kind) in enumerate(itertools.product(shapes, kinds)):
        x, zero = _rows(random, kind, shape)
        limit = (128, 64, 8)[index % 3]
        weights = random.integers(-limit, limit, (shape[-1], width), np.int8)
        # The worst channels for a 16-bit sum.
        weights[:, 0], weights[:, -1] = limit - 1, -limit
        inputs, sums, y = _linear(random, x, weights, zero, index % 5 == 0)
        residual, plain = random.standard_normal(y.shape, f32), _one_result(width)
        yield Case("LinearToSums", inputs, sums, plain)
        yield Case("Linear", [*inputs, residual], y + residual, plain)
        result = _codes(_steps(np.maximum(y, 0), inputs[3]))
        yield Case("LinearToCodes", inputs, result, _one_result(width, 1) | GRID)
    # This sum wraps round in int32.
    inputs, sums, _ = _linear(
        random, np.full((2, 70_000), 255, u8), np.full((70_000, 1), 127, np.int8), 0
    )
    yield Case("LinearToSums", inputs, sums, _one_result(1))

    inputs, _, y = _linear(random, codes(random, 50, 40), codes(random, 40, 90).view(np.int8), 99)
    y = f64(y)
    by_tanh = np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))
    for activation, sign in ((2, np.vectorize(math.erf)(y / np.sqrt(2))), (3, by_tanh)):
        yield Near("Linear", inputs, f32(y * (1 + sign) / 2), _one_result(90, activation), 1e-6)


def _nibbles(stored):
    halves = stored.reshape(-1, 2, 4, stored.shape[1])
    return (halves[:, 0] + 16 * halves[:, 1]).reshape(-1, stored.shape[1])


def grouped_cases(random):
    layouts = [(1, 8, 3), (37, 8, 5), (36, 16, 70), (256, 32, 64), (300, 304, 17), (264, 24, 130)]
    for (depth, group, width), bits, rows, in_order in itertools.product(
        layouts, (4, 8), (0, 1, 2, 13), (0, 1, 2)
    ):
        groups, x = -(-depth // group), random.standard_normal((rows, depth), f32)
        stored, zero = (codes(random, count, width) >> 8 - bits for count in (depth, groups))
        scale = f32(random.uniform(1, 2, (groups, width)) / 2**bits / np.sqrt(depth))
        each = np.arange(depth) // group
        weights = (f32(stored) - zero[each]) * scale[each]
        if bits == 4:
            stored = _nibbles(np.pad(stored, ((0, -depth % 8), (0, 0))))
        bias, start = random.standard_normal((2, width), f32)
        residual = random.standard_normal((rows, width), f32)
        inputs = [x, stored, bias, np.ones(width, f32), scale, zero, start, residual]
        attributes = {"depth": depth, "group": group, "bits": bits, "in_order": in_order}
        if in_order == 1 and depth % 4:
            continue
        y = f32(f64(x) @ weights + start + bias + residual)
        yield Near("GroupedLinear", inputs, y, attributes | _one_result(width), 5e-6)


def block_product_cases(random):
    layouts = [(1, 16, 3), (37, 16, 70), (96, 32, 64), (300, 64, 17), (256, 256, 130)]
    kinds = itertools.product(layouts, (4, 8), ((0,), (1,), (2, 1), (1, 29)))
    for index, ((depth, block, width), bits, rows) in enumerate(kinds):
        has_zeros, is_gated, blocks = index % 3 == 0, index % 5 == 0, -(-depth // block)
        # Each value lies on a level, so no rounding error can move its code.
        levels = random.integers(-127, 128, (*rows, blocks, block)) | 127 * (index % 7 == 0)
        levels[..., 0] = 127
        x = f32(levels.clip(-127) * random.uniform(0, 0.02, (*rows, blocks, 1)))
        x = x.reshape(*rows, blocks * block)[..., :depth].copy()
        stored = codes(random, blocks * block, width) >> 8 - bits
        # The worst channel for a 16-bit sum.
        stored[:, 0] = 2**bits - 1
        zero = codes(random, blocks, width) >> 8 - bits if has_zeros else np.zeros((1, width), u8)
        scale = f32(random.uniform(1, 2, (blocks, width)) / 2**bits / np.sqrt(depth))
        each = np.arange(depth) // block
        middle = zero[each] if has_zeros else 2 ** (bits - 1)
        weights = (f64(stored[:depth]) - middle) * scale[each]
        bias, residual = (random.standard_normal(s, f32) for s in (width, (*rows, width)))
        y = f32(x @ weights + bias + residual)
        gate = f32(random.uniform(0.5, 6, x.shape) * random.choice([-1, 1], x.shape))
        first, gated = (gate, f32(x * (1 + np.exp(-f64(gate))) / gate)) if is_gated else (x, x)
        packed = _nibbles(stored) if bits == 4 else stored
        inputs = [first, packed, bias, np.ones(width, f32), scale, zero, gated, residual]
        attributes = {"depth": depth, "block": block, "bits": bits}
        attributes |= {"has_zeros": int(has_zeros), "is_gated": int(is_gated)}
        yield Near("BlockLinear", inputs, y, attributes | _one_result(width), 2e-5)


def plain_block_cases(random):
    """To the bit, which is the same on every device. There is no gate and no residual."""
    layouts = [(37, 16, 70), (96, 32, 3), (300, 64, 130), (520, 256, 17)]
    for (depth, block, width), bits, rows in itertools.product(layouts, (4, 8), (1, 11)):
        blocks, run = -(-depth // block), min(block, 32)
        x = random.standard_normal((rows, depth), f32)
        x[1:4, -1] = f32([np.nan, np.inf, 1e30])[: rows - 1]
        parts = np.pad(x, [(0, 0), (0, blocks * block - depth)]).reshape(rows, blocks, block)
        peaks = np.nanmax(abs(parts), -1, keepdims=True)
        levels = np.rint(parts * (f32(127) / peaks)).reshape(rows, -1)
        stored, zero = (codes(random, n, width) >> 8 - bits for n in (blocks * block, blocks))
        scale, bias = (
            random.standard_normal((blocks, width), f32),
            random.standard_normal(width, f32),
        )
        y = np.zeros((rows, width), f32)
        for k in range(0, depth, run):
            sums = f64(levels[:, k : k + run]) @ (f64(stored[k : k + run]) - zero[k // block])
            y = f32(sums * (scale[k // block] * (peaks[:, k // block] / f32(127))) + y)
        packed = _nibbles(stored) if bits == 4 else stored
        attributes = {"depth": depth, "block": block, "bits": bits, "has_zeros": 1}
        inputs = [x, packed, bias, np.ones(width, f32), scale, zero, x]
        yield Case("BlockLinear", inputs, y + bias, attributes | _one_result(width))


def normalize_cases(random):
    shapes, forms = ((1,), (0, 9), (2, 3, 37), (70, 768)), ((0, 0), (1, 0), (1, 1))
    for shape, (centred, in_order) in itertools.product(shapes, forms):
        x = random.standard_normal(shape, f32) + 3
        gain, bias, factors = random.standard_normal((3, shape[-1]), f32)
        rest = f64(x) - centred * f64(x).mean(-1, keepdims=True)
        y = rest / np.sqrt((rest**2).mean(-1, keepdims=True) + 1e-3) * gain + bias
        inputs, attributes = [x, gain, bias, factors], {"epsilon": 1e-3, "centred": centred, **GRID}
        attributes["in_order"] = in_order
        yield Near("Normalize", inputs, f32(y), attributes, 2e-5 if in_order else 5e-6)
        # Each value lies on a level, so no rounding error can move its code.
        levels = random.integers(-90, 190, shape[-1])
        if x.ndim == 3:
            first = y[0, 0]
            inputs = [x[:1, :1], gain, bias, f32(levels * GRID["step"] / first)]
            yield Case("NormalizeToCodes", inputs, _codes(levels)[None, None], attributes)


def attention_cases(random):
    sizes = [(1, 1, 1, 1), (1, 130, 64, 64), (3, 5, 7, 70), (4, 17, 5, 3), (29, 70, 32, 80)]
    sizes += [(300, 9, 8, 8), (0, 4, 8, 8)]
    orders = [[0, 1, 2, 3], [0, 2, 1, 3], [2, 0, 1, 3]]
    for index, ((queries, keys, depth, width), repeats) in enumerate(
        itertools.product(sizes, (1, 3))
    ):
        q = random.standard_normal((2, 2 * repeats, queries, depth), f32)
        k, v = (random.standard_normal((2, 2, keys, last), f32) for last in (depth, width))
        scores = f64(q) @ k.repeat(repeats, 1).swapaxes(2, 3) * 0.25
        shapes = [(), (queries, keys), (2, 1, 1, keys), (2 * repeats, queries, 1), scores.shape]
        mask = random.standard_normal(shapes[index % 5], f32)
        mask[mask < -0.7] = -np.inf
        masks = [mask] * bool(mask.ndim)
        if mask.ndim and index % 3:
            hidden = random.integers(2, size=(2, 1, 1, keys)).astype(f32)
            k = np.where(hidden.swapaxes(2, 3), f32(np.nan), k)
            scores, masks = np.where(hidden, 0, scores), [mask, hidden]
        added = scores + mask if mask.ndim else scores
        p = np.exp(added - added.max(-1, keepdims=True))
        p, guarded = p / p.sum(-1, keepdims=True), index % 2
        y = f32((np.nan_to_num(p) if guarded else p) @ v.repeat(repeats, 1))
        axes = {f"{name}_axes": orders[random.integers(3)] for name in "qkvy"}
        *inputs, y = (
            np.ascontiguousarray(x.transpose(np.argsort(order)))
            for x, order in zip((q, k, v, y), axes.values(), strict=True)
        )
        attributes = axes | {"repeats": repeats, "scale": 0.25, "nan_to_zero": guarded}
        yield Near("Attention", inputs + masks, y, attributes, 5e-6)


def integer_attention_cases(random):
    """Its weights have 15 bits. Equal scores and extreme values give the largest sums."""
    sizes = [(1, 1, 1, 1), (3, 5, 7, 70), (29, 70, 32, 80), (50, 9, 301, 3), (2, 777, 8, 8)]
    for index, (queries, keys, depth, width) in enumerate([*sizes, sizes[-1]]):
        q, k = codes(random, 2, 4, queries, depth), codes(random, 2, 2, keys, depth)
        v, mask = codes(random, 2, 2, keys, width), random.standard_normal((queries, keys), f32)
        zeros, scale = dict(zip("qkv", (3, 250, 0), strict=True)), 1e-4 / depth**0.5
        if index == len(sizes):
            k[:], v[:], mask[:] = 0, 255, 0
        mask[:, 1::3] = -np.inf if index % 2 == 0 else mask[:, 1::3]
        real = [f64(x) - zeros[name] for name, x in zip("qkv", (q, k, v), strict=True)]
        scores = real[0] @ real[1].repeat(2, 1).swapaxes(2, 3) * scale + mask
        p = np.exp(scores - scores.max(-1, keepdims=True))
        y = f32(p / p.sum(-1, keepdims=True) @ real[2].repeat(2, 1) / 256)
        attributes = {f"{name}_axes": [0, 1, 2, 3] for name in "qkvy"}
        attributes |= {f"{name}_zero": zero for name, zero in zeros.items()}
        attributes |= {"q_scale": 0.5, "k_scale": 2.0, "v_scale": 1 / 256}
        attributes |= {"repeats": 2, "scale": float(scale), "nan_to_zero": 0}
        yield Near("IntegerAttention", [q, k, v, mask], y, attributes, 1e-4)


def _turned(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def cached_attention_cases(random):
    """A cache of zeros holds keys and values of zeros."""
    sizes = [(0, 1, 2, 1), (63, 2, 64, 64), (5, 29, 6, 70), (100, 70, 32, 3), (0, 0, 8, 8)]
    for (past, new, depth, width), repeats, kind in itertools.product(sizes, (1, 3), range(3)):
        q = random.standard_normal((2, 2 * repeats, new, depth), f32)
        k, v = (random.standard_normal((2, 2, new, last), f32) for last in (depth, width))
        angles = random.uniform(0, 7, (2, 1, new, depth // 2))
        cos, sin = (f32(np.tile(f(angles), 2)) for f in (np.cos, np.sin))
        turns = (new + kind) % 2
        turned_q, turned_k = (_turned(x, cos, sin) if turns else x for x in (q, k))
        keys, values = (
            np.pad(_as_cached(x, kind), ((0, 0), (0, 0), (past, 0), (0, 0))).repeat(repeats, 1)
            for x in (turned_k, v)
        )
        is_later = np.arange(past + new) > np.arange(past, past + new)[:, None]
        mask = np.where(is_later, f32(-np.inf), random.standard_normal(is_later.shape, f32))
        gain = random.standard_normal((2, 1, new, 1), f32)
        p = np.exp(f64(turned_q) @ keys.swapaxes(2, 3) * 0.25 + mask)
        y = f32(p / p.sum(-1, keepdims=True) @ values * gain)
        *inputs, y = (
            x.swapaxes(1, 2).reshape(2, new, x.shape[1] * x.shape[3]) for x in (q, k, v, y)
        )
        chunk = 64 * ((depth + width + -width % 16) * (4 >> kind) + 8)
        inputs += [np.zeros((2, 3, (past + new + 63) // 64, chunk), u8), np.int64([past])]
        inputs += [mask, np.zeros(1, f32), gain, *[cos, sin] * turns]
        attributes = {"heads": 2, "repeats": repeats, "depth": depth, "value_depth": width}
        attributes |= {"slot": 1, "cache_type": kind, "scale": 0.25}
        yield Near("CachedAttention", inputs, y, attributes, 1e-5)


def _as_cached(x, kind):
    scale = np.abs(x).max(-1, keepdims=True) / f32(127)
    return (x, f32(np.float16(x)), np.rint(x / scale) * scale)[kind]


def rotary_cases(random):
    for shapes in (
        ((2,), (), (1,)),
        ((2, 3, 5, 8), (2, 1, 5, 8), (5, 8)),
        ((1, 7, 1, 6), (3, 1, 2, 1), (2, 6)),
        ((900, 64), (900, 64), (64,)),
        ((0, 4), (4,), (4,)),
    ):
        x, cos, sin = (random.standard_normal(shape, f32) for shape in shapes)
        yield Case("Rotary", [x, cos, sin], _turned(x, cos, sin))


def recurrence_cases(random):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    sizes = (5, 1, 1, 37), (3, 6, 2, 64), (2, 2, 1, 1), (0, 2, 2, 9)
    for gates, (length, batch, directions, width) in itertools.product((3, 4), sizes):
        x = random.standard_normal((length, batch, directions, gates * width), f32)
        weights = random.integers(-128, 128, (directions, width, gates * width), np.int8)
        scale, x_bias, h_bias = f32(random.uniform(0.5, 1, (3, directions, gates * width)))
        scale, first = (
            scale / f32(300),
            2 * random.standard_normal((2, directions, batch, width), f32),
        )
        y, reverse = np.empty((length, directions, batch, width), f32), int(width == 37)
        for way in range(directions):
            h, c = f64(first[:, way])
            for time in range(length)[:: -1 if way or reverse else 1]:
                a = np.split(f64(x[time, :, way]) + x_bias[way], gates, -1)
                b = np.split(h @ weights[way] * scale[way] + h_bias[way], gates, -1)
                if gates == 4:
                    c = sigmoid(a[2] + b[2]) * c + sigmoid(a[0] + b[0]) * np.tanh(a[3] + b[3])
                    h = sigmoid(a[1] + b[1]) * np.tanh(c)
                else:
                    new = np.tanh(a[2] + sigmoid(a[1] + b[1]) * b[2])
                    h = new + sigmoid(a[0] + b[0]) * (h - new)
                y[time, way] = h
        x = x.reshape(length, batch, directions * gates * width)
        inputs = [x, weights, scale, x_bias, h_bias, *first]
        yield Near("Recurrence", inputs, y, {"gates": gates, "reverse": reverse}, 3e-5)


TRANSFORMER = (
    recurrence_cases,
    *(linear_cases, grouped_cases, block_product_cases, normalize_cases),
    *(attention_cases, integer_attention_cases, cached_attention_cases, rotary_cases),
)

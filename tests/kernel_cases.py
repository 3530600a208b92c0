"""Nodes for our kernels, each with its result from plain NumPy. Every path is held to these."""

import itertools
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


def grids(random, step):
    scales = random.uniform(0.02, 0.05, 3).astype(f32) * f32([1, 1, 2])
    attributes = {f"{step}_{side}_scale": float(s) for side, s in zip("aby", scales, strict=True)}
    return attributes | {f"{step}_{side}_zero": int(random.integers(40, 200)) for side in "aby"}


def _read(attributes, step, sides):
    return (
        [f32(attributes[f"{step}_{side}_{role}"]) for side in sides] for role in ("scale", "zero")
    )


def _rounded(values):
    return np.asarray(np.rint(values).clip(0, 255), u8)


def _fma(a, b, c):
    return f32(np.longdouble(a) * np.longdouble(b) + np.longdouble(c))


def multiplied(a, b, attributes):
    (sa, sb, sy), (za, zb, zy) = _read(attributes, "mul", "aby")
    return _rounded((a.astype(f32) - za) * (b.astype(f32) - zb) * (sa * sb / sy) + zy)


def added(a, b, attributes):
    pairs = list(zip(a.shape[::-1], b.shape[::-1], strict=False)) or [((1, *a.shape)[-1], 1)]
    swaps = next((pair for pair in pairs if pair != (1, 1)), (1, 1))[0] == 1
    (sa, sb, sy), (za, zb, zy) = _read(attributes, "add", "bay" if swaps else "aby")
    a, b = (b, a) if swaps else (a, b)
    return _rounded(_fma(a, sa / sy, _fma(b, sb / sy, zy - _fma(sa / sy, za, sb / sy * zb))))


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


def convolved(x, weights, a):
    """Integer sums, with the channels last."""
    x, weights = x.astype(np.int64) - a["x_zero"], weights.astype(np.int64) - a["w_zero"]
    axes, strides, dilations = x.ndim - 2, np.array(a["strides"]), np.array(a["dilations"])
    spans, sizes = (np.array(weights.shape[2:]) - 1) * dilations + 1, np.array(x.shape[1:-1])
    before, after = np.reshape(a["pads"], (2, axes))
    if a["same_padding"]:
        total = ((-(-sizes // strides) - 1) * strides + spans - sizes).clip(min=0)
        before = total // 2 if a["same_padding"] == 1 else total - total // 2
        after = total - before
    x = np.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    counts, sums = (sizes + before + after - spans) // strides + 1, 0
    for tap in np.ndindex(weights.shape[2:]):
        starts = tap * dilations
        window = x[(slice(None), *map(slice, starts, starts + (counts - 1) * strides + 1, strides))]
        w = weights[(..., *tap)]
        if w.shape == (a["group"], 1):
            sums = sums + window * w[:, 0]
        else:  # Doubles are exact here, and their products are much quicker.
            groups = zip(np.split(window, a["group"], -1), np.split(w, a["group"]), strict=True)
            products = [np.tensordot(u * 1.0, v * 1.0, (-1, -1)) for u, v in groups]
            sums = sums + np.concatenate(products, -1).astype(np.int64)
    return sums


def convolution(
    random, shape, outputs, kernel, stride=1, dilation=1, pads=None, to_floats=False, **options
):
    """`outputs` of None makes it depthwise."""
    axes, channels = len(shape) - 2, shape[-1]
    kernel = np.broadcast_to(kernel, axes)
    x = codes(random, *shape) >> options.pop("spare_bits", 0)
    limit, group = options.pop("largest_weight", 128), options.pop("group", 1)
    size = (channels, 1, *kernel) if outputs is None else (outputs, channels // group, *kernel)
    weights = random.integers(-limit, limit, size, np.int8)
    x, weights = options.pop("x", x), options.pop("weights", weights)
    clamp = options.pop("clamp", None)
    attributes = {
        "group": channels if outputs is None else group,
        "strides": np.broadcast_to(stride, axes).tolist(),
        "dilations": np.broadcast_to(dilation, axes).tolist(),
        "pads": pads or (kernel // 2 * dilation).tolist() * 2,
        "x_zero": int(random.integers(x.max(initial=1) + 1 if x.size < 2 else 128)),
        **{"w_zero": 0, "same_padding": 0, "channels_first": 0, **options},
    }
    sums = convolved(x, weights, attributes)
    x = np.ascontiguousarray(np.moveaxis(x, -1, 1)) if attributes["channels_first"] else x
    scale = (
        random.uniform(30, 90, size[0]) / np.sqrt(1 + (sums**2).sum() / max(sums.size, 1))
    ).astype(f32)
    if to_floats:
        bias = random.standard_normal(size[0], f32)
        expected = np.moveaxis(sums.astype(f32) * scale + bias, -1, 1)
        return Case(
            "IntegerConvToFloat",
            [x, weights, scale, bias],
            np.ascontiguousarray(expected),
            attributes,
        )
    # One channel overflows int32 as it is rounded.
    scale[1::7] *= f32(1e9) * random.choice([1, -1])
    bias, table = random.integers(-9000, 9000, size[0], np.int32), codes(random, 256)
    table = table if clamp is None else IDENTITY.clip(*clamp)
    result = (np.rint((sums + bias).astype(f32) * scale) + 99).clip(0, 255).astype(u8)
    return Case(
        "IntegerConv", [x, weights, scale, bias, table], table[result], attributes | {"y_zero": 99}
    )


def depthwise_cases(random):
    for kernel, stride, channels in itertools.product((3, 5, 7), (1, 2), (2, 15, 16, 37)):
        yield convolution(random, (2, 11, 19, channels), None, kernel, stride)
    yield convolution(random, (1, 45, 40, 72), None, 3)
    yield convolution(random, (1, 7, 7, 961), None, 5)
    yield convolution(random, (0, 7, 7, 8), None, 3)
    yield convolution(random, (1, 1, 1, 3), None, 7)
    yield convolution(random, (2, 301, 21), None, 31)
    yield convolution(random, (1, 9, 9, 20), None, 3, w_zero=-77)


def depthwise_window_cases(random):
    """Arm's kernels treat the edges, a stride of 2 and whole vectors of channels each apart."""
    for index in range(48):
        kernel = 3 if index % 2 else random.integers(1, 7, 2)
        shape = 1, *random.integers(11, 17, 2), random.choice([16, 35])
        stride, dilation = random.integers(1, 4, 2), random.choice([1, 1, 2], 2)
        pads = random.integers(0, 5, 4).tolist()
        yield convolution(random, shape, None, kernel, stride, dilation, pads, clamp=(60, 140))


def dense_cases(random):
    for inputs, outputs in itertools.product((1, 3, 16, 41), (1, 16, 24, 40, 64, 137)):
        yield convolution(random, (2, 5, 7, inputs), outputs, 1)
    for kernel, stride, channels in ((3, 2, 3), (7, 2, 3), (3, 1, 1), (3, 1, 6)):
        yield convolution(random, (2, 37, 70, channels), 16, kernel, stride, channels_first=1)
    for options in ({"spare_bits": 1}, {"largest_weight": 64}, {"w_zero": 100}, {}):
        yield convolution(random, (1, 30, 31, 12), 70, 3, **options)
    yield convolution(random, (1, 7, 7, 320), 700, 1)
    yield convolution(random, (3, 50, 41, 8), 20, 1)
    yield convolution(random, (0, 7, 7, 8), 8, 3)
    for channels_first, kernel in itertools.product((0, 1), (1, 3)):
        yield convolution(
            random, (2, 23, 19, 12), 71, kernel, to_floats=True, channels_first=channels_first
        )


def grouped_cases(random):
    for inputs, outputs, group in (
        (32, 32, 2),
        (48, 24, 3),
        (6, 12, 6),
        (40, 4, 4),
        (160, 160, 10),
    ):
        for kernel, stride in ((3, 1), (3, 2), (1, 1)):
            yield convolution(random, (2, 13, 14, inputs), outputs, kernel, stride, group=group)
    yield convolution(random, (1, 50, 12), 18, 5, dilation=2, group=3, w_zero=-9)
    yield convolution(random, (1, 9, 9, 4), 8, 3, group=2, channels_first=1)


def narrow_cases(random):
    """Few bits let a kernel sum in 16 bits, or use Winograd's transform on bytes."""
    shapes = (((2, 14, 14, 64), 64), ((1, 7, 9, 130), 70), ((1, 29, 31, 32), 24))
    for (shape, outputs), limit, spare in itertools.product(shapes, (2, 8, 16, 128), (0, 2, 4)):
        yield convolution(random, shape, outputs, 3, largest_weight=limit, spare_bits=spare)
    for kernel, stride, limit in itertools.product((1, 3), (1, 2), (8, 16, 32, 64)):
        yield convolution(random, (1, 12, 12, 96), 48, kernel, stride, largest_weight=limit)
    for kernel, largest in itertools.product((1, 3), (2, 8, 32)):
        factors = random.integers(1, 128 // largest + 1, (70, 1, 1, 1))
        weights = np.int8(factors * random.integers(-largest, largest, (70, 64, kernel, kernel)))
        weights[3] = 0
        yield convolution(random, (1, 14, 14, 64), 70, kernel, spare_bits=4, weights=weights)
    # The largest values that each transform and each partial sum can meet.
    board = np.indices((12, 12)) // np.array([1, 2, 2, 1, 1, 1]).reshape(3, 2, 1, 1)
    for top, weight, kernel in itertools.product((15, 63, 255), (-128, -16, -8, 7, 127), (1, 3)):
        images = np.concatenate([board.sum(1) % 2, np.ones((1, 12, 12))])
        x = np.repeat(top * images[..., None], 160, -1).astype(u8)
        weights = np.full((16, 160, kernel, kernel), weight, np.int8)
        weights[::2, :, ::2] = -max(weight, -127)
        weights[:, 0] = 1  # No common factor.
        yield convolution(random, x.shape, 16, kernel, x=x, weights=weights)


def block_cases(random):
    """A block is its layers, one after the other. It ignores the inputs that it has no use for."""
    for shape, stride in (((1, 70, 45, 16), 1), ((2, 33, 60, 9), 2), ((1, 1, 1, 24), 1)):
        layers = [convolution(random, shape, 40, 1)]
        for outputs, kernel, step in ((None, 5, stride), (19, 1, 1)):
            x = layers[-1].expected
            layers.append(convolution(random, x.shape, outputs, kernel, step, x=x))
        attributes = {"layers": 3, "gated": 0, "adds": 0, "averages": 0}
        inputs = [layers[0].inputs[0], *[codes(random, 256)] * 5]
        for index, layer in enumerate(layers):
            attributes |= {f"{index}_{name}": value for name, value in layer.attributes.items()}
            inputs += layer.inputs[1:]
        yield Case("IntegerBlock", inputs, layers[-1].expected, attributes)


def layout_cases(random):
    for (rows, columns), channels in itertools.product(((1, 1), (2, 3)), (1, 5, 70)):
        sizes, x = {"rows": rows, "columns": columns}, codes(random, 2, 9, 7, 6 * channels)
        to_pixels = x.reshape(2, 9, 7, rows, columns, -1).swapaxes(2, 3)
        to_planes = x.reshape(2, 9, 7, -1, rows, columns).transpose(0, 3, 1, 4, 2, 5)
        results = (
            x.repeat(rows, 1).repeat(columns, 2),
            to_pixels.reshape(2, 9 * rows, 7 * columns, -1),
            to_planes.reshape(2, -1, 9 * rows, 7 * columns),
        )
        for mode, expected in enumerate(results):
            yield Case("SpreadPixels", [x], expected, sizes | {"mode": mode})
    for count, has_lines in itertools.product((1, 3, 29, 100), (0, 1)):
        images, tables = [codes(random, 3, 31, count) for _ in range(2)], codes(random, 2, 256)
        zipped = np.arange(2 * count).reshape(2, -1).T.ravel()
        sources = np.r_[zipped, -8, -8, np.arange(count), random.integers(2 * count, size=5)]
        joined = np.concatenate([t[x] for t, x in zip(tables, images, strict=True)], -1)
        expected = np.where(sources < 0, 7, joined[..., sources.clip(0)])
        # With so few bits, the line is exact.
        slopes, offsets = f32(random.integers(-99, 99, (2, has_lines * len(sources))) / [[32], [1]])
        if has_lines:
            expected = np.rint(expected * slopes + offsets).clip(3, 250)
        attributes = {"input_channels": [count] * 2, "output_channels": [len(sources)]}
        attributes |= {"sources": sources.tolist(), "least": 3, "most": 250}
        yield Case("GatherChannels", [tables, slopes, offsets, *images], u8(expected), attributes)


def odd_convolution_cases(random):
    for index in range(90):
        axes = 1 + (index % 5 > 0)
        kernel, stride, dilation = (random.integers(1, top, axes) for top in (6, 4, 3))
        shape = (
            2,
            *((kernel - 1) * dilation + random.integers(1, 12, axes)),
            random.integers(2, 35),
        )
        outputs = None if index % 3 == 0 else int(random.integers(1, 70))
        pads, same = random.integers(0, 6, 2 * axes).tolist(), int(random.choice([0, 0, 1, 2]))
        yield convolution(
            random,
            shape,
            outputs,
            kernel,
            stride,
            dilation,
            pads,
            index % 3 == 1,
            same_padding=same,
        )


def wide_weight_cases(random):
    """Less their zero point, these need 9 bits. The last sum wraps round in int32."""
    for w_zero, inputs in ((-128, 16), (127, 24), (1, 70)):
        yield convolution(random, (1, 9, 17, inputs), 65, 3, w_zero=w_zero)
    x, weights = np.full((2, 70_000), 255, u8), np.full((70_000, 1), 127, np.int8)
    expected = np.full((2, 1), 255 * 127 * 70_000 - 2**32, f32)
    inputs = [x, weights, f32([1]), np.int32([0]), f32([0])]
    yield Case("IntegerMatMulToFloat", inputs, expected, {"x_zero": 0, "w_zero": 0})


def residual_cases(random):
    layers = [
        ((2, 9, 9, 32), 72, 3),
        ((1, 5, 31, 24), 19, 1),
        ((2, 7, 7, 21), None, 3),
        ((1, 1, 1, 8), 1, 1),
        ((0, 3, 3, 8), 8, 1),
    ]
    for layer, first in itertools.product(layers, (0, 1)):
        case, add = convolution(random, *layer), grids(random, "add")
        residual, table = codes(random, *case.expected.shape), codes(random, 256)
        terms = (residual, case.expected) if first else (case.expected, residual)
        attributes = case.attributes | add | {"residual_first": first}
        inputs = [*case.inputs, residual, table]
        yield Case("IntegerConvAdd", inputs, table[added(*terms, add)], attributes)


def matmul_cases(random):
    shapes = [((1,), 1), ((3, 64), 10), ((2, 70, 200), 130), ((129, 37), 64), ((0, 16), 8)]
    for (shape, outputs), w_zero in itertools.product(shapes, (0, 9)):
        x, weights = codes(random, *shape), codes(random, shape[-1], outputs).view(np.int8)
        bias = random.integers(-9000, 9000, outputs, np.int32)
        scale = f32(random.uniform(0.5, 2, outputs) / 100 / np.sqrt(shape[-1]))
        real = ((x.astype(np.int64) - 120) @ (weights.astype(np.int64) - w_zero) + bias).astype(f32)
        inputs, zeros = [x, weights, scale, bias], {"x_zero": 120, "w_zero": w_zero}
        for table in (IDENTITY, codes(random, 256)):
            expected = table[_rounded(np.rint(real * scale) + 99)]
            yield Case("IntegerMatMul", [*inputs, table], expected, zeros | {"y_zero": 99})
        shift = random.standard_normal(outputs, f32)
        yield Case("IntegerMatMulToFloat", [*inputs, shift], real * scale + shift, zeros)


def _window_taps(x, a):
    """Each tap of every window, row by row, with NaN outside the image."""
    places = []
    for axis, size in enumerate(x.shape[1:3]):
        kernel, stride, step = (a[name][axis] for name in ("kernel_shape", "strides", "dilations"))
        before, after = a["pads"][axis::2]
        room = before + size + after - (kernel - 1) * step - 1
        starts = np.arange(0, room + (stride if a["ceil_mode"] else 1), stride) - before
        taps = starts[starts < size] + step * np.arange(kernel)[:, None]
        places.append(np.where((taps >= 0) & (taps < size), taps, size))
    x = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=np.nan)
    return np.stack([x[:, rows][:, :, columns] for rows, columns in itertools.product(*places)])


def pooling_cases(random):
    sx, sy = f32(0.037), f32(0.021)
    average = {"x_scale": float(sx), "x_zero": 120, "y_scale": float(sy), "y_zero": 101}
    for index in range(24):
        kernel, stride = random.integers(1, 4, (2, 2))
        x = codes(random, 2, *random.integers(5, 14, 2), [3, 8, 21, 64][index % 4])
        window = {
            "kernel_shape": kernel.tolist(),
            "strides": stride.tolist(),
            "dilations": random.integers(1, 3, 2).tolist(),
            "pads": random.integers(np.tile(kernel, 2)).tolist(),
            "same_padding": 0,
            "ceil_mode": index // 4 % 2,
        }
        largest = np.nan_to_num(_window_taps(x.astype(f32), window)).max(0)
        yield Case("IntegerMaxPool", [x], largest.astype(u8), window)
        window = window | {"dilations": [1, 1], "count_include_pad": index % 3 % 2}
        taps = _window_taps((x.astype(f32) - 120) * sx, window)
        count = f32(len(taps) if window["count_include_pad"] else (taps == taps).sum(0))
        mean = np.nancumsum(taps, 0)[-1] / count
        yield Case("IntegerAveragePool", [x], _rounded(mean / sy + 101), window | average)
    for shape in ((1, 1, 1, 1), (3, 7, 5, 67), (1, 30, 40, 32), (0, 3, 3, 4)):
        x = codes(random, *shape)
        sums = (x.astype(np.int64) - 120).sum((1, 2), keepdims=True).astype(f32)
        expected = _rounded(np.rint(sums * (sx / (sy * f32(shape[1] * shape[2])))) + 101)
        yield Case("IntegerGlobalAveragePool", [x], expected, average)
        whole = window | {"kernel_shape": list(shape[1:3]), "pads": [0] * 4}
        yield Case("IntegerAveragePool", [x], expected, whole | average)


def quantize_cases(random):
    ties = f32(np.arange(-300, 300) + 0.5) * f32(0.03)
    for x in (ties, *(floats(random, f32, size) for size in SIZES)):
        table, steps = codes(random, 256), np.nan_to_num(np.rint(x / f32(0.03)) + 77)
        yield Case("QuantizeCodes", [x, table], table[_rounded(steps)], {"scale": 0.03, "zero": 77})


def mean_cases(random):
    for shape in ((1, 1, 1, 1), (2, 7, 5, 67), (1, 30, 40, 200), (0, 3, 3, 4)):
        x = codes(random, *shape)
        real = (x.astype(f32) - 77).reshape(shape[0], shape[1] * shape[2], shape[3]) * f32(0.037)
        mean = real.cumsum(1)[:, -1:, None] / f32(real.shape[1])
        yield Case("ImageMean", [x], mean, {"zero": 77, "scale": 0.037})


def transformer_cases(random):
    for shape in ((1,), (0, 16), (3, 5, 37), (70, 768), (2, 20_001)):
        x, table = floats(random, f32, *shape), codes(random, 256)
        factors = random.uniform(-2, 2, shape[-1]).astype(f32)
        k = _rounded(np.nan_to_num(np.rint(x * factors / f32(0.03)) + 77))
        yield Case("ScaledCodes", [x, factors, table], table[k], {"step": 0.03, "zero": 77})
    for x in (floats(random, f32, size) for size in SIZES):
        yield Case("NanToZero", [x], np.where(np.isnan(x), f32(0), x))


POINTWISE = (activation_cases, pact_cases, table_cases, arithmetic_cases, quantize_cases)
DENSE = (dense_cases, odd_convolution_cases, wide_weight_cases, residual_cases, matmul_cases)
ON_CUDA = (*POINTWISE, depthwise_cases, *DENSE, pooling_cases, mean_cases)
_ON_CPU = (depthwise_window_cases, grouped_cases, narrow_cases, block_cases)
ALL = (*ON_CUDA, *_ON_CPU, layout_cases, transformer_cases)


def cases_of(*families):
    with np.errstate(all="ignore"):
        return [case for family in families for case in family(np.random.default_rng(0))]


def mutated(cases, count):
    """Nodes with one attribute or shape spoiled. Each may be refused, but must not crash."""
    random, small = np.random.default_rng(0), [c for c in cases if c.inputs[0].size < 3000]
    numbers = [-(2**63), -1, 0, 1, 2, 3, 255, 256, 2**31, 2**63 - 1]
    for index in random.integers(len(small), size=count):
        case = small[index]
        inputs, attributes = list(case.inputs), dict(case.attributes)
        name = random.choice([*attributes, None, None])
        if name is None:
            place = random.integers(len(inputs))
            shape = list(inputs[place].shape) or [1]
            shape[random.integers(len(shape))] = random.choice([0, 1, 2, 5])
            shape = [shape, shape, shape[1:], [1, *shape]][random.integers(4)]
            inputs[place] = np.resize(inputs[place], shape)
        elif isinstance(old := attributes.pop(name), float):
            attributes[name] = float(random.choice(SPECIAL))
        elif isinstance(old, list):
            attributes[name] = [int(random.choice(numbers)), *old[random.integers(3) :]]
        elif random.integers(8):
            attributes[name] = int(random.choice(numbers))
        yield Case(case.op, inputs, None, attributes)

"""Cases for convolutions, and for the matrix products that share their kernels."""

import itertools

import numpy as np

from kernel_cases.arithmetic import added, grids
from kernel_cases.case import IDENTITY, Case, codes, f32, saturated, u8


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


def tile_cases(random):
    """For the GPU's tiles: parts of one and several, and depths that leave a slice idle."""
    yield convolution(random, (1, 6, 7, 48), 128, 3)
    yield convolution(random, (2, 9, 9, 24), 100, 1, to_floats=True)
    yield convolution(random, (1, 12, 13, 16), 250, 1, w_zero=100)
    yield convolution(random, (1, 1, 1, 840), 70, 1, to_floats=True)
    yield convolution(random, (1, 15, 17, 3), 65, 7, 2, channels_first=1)
    yield convolution(random, (1, 5, 5, 256), 33, 1)
    yield convolution(random, (1, 6, 5, 96), 192, 3, group=4)
    yield on_words(random, random.integers(0, 2**16, (1, 5, 5, 24), np.uint16), 50, 3)
    yield from itertools.islice(residual_cases(random), 2)
    yield from itertools.islice(matmul_cases(random), 4)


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
    yield convolution(random, (1, 5, 6, 70), None, 3, to_floats=True, channels_first=1)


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


def low_bit_cases(random):
    """Weights of up to four levels on codes of two bits are looked up, and not multiplied."""

    def case(levels, shape, outputs, kernel, largest=3, x=None, **options):
        factors = random.integers(-40, 41, (outputs, 1, 1, 1))
        size = outputs, shape[-1], kernel, kernel
        weights = np.int8(factors * random.choice(levels, size))
        x = random.integers(0, largest + 1, shape, u8) if x is None else x
        options |= {"x": x, "weights": weights, "x_zero": int(random.integers(largest + 1))}
        return convolution(random, shape, outputs, kernel, **options)

    for levels in ((-1, 1), (0, 1), (-1, 0, 1), (-2, -1, 0, 1), (-3, -1, 1, 3)):
        yield case(levels, (2, 7, 9, 64), 64, 3, largest=2)
        yield case(levels, (1, 6, 5, 132), 203, 1)
        yield case(levels, (1, 13, 11, 36), 128, 3, stride=2, to_floats=True)
        yield case(levels, (1, 9, 9, 64), 60, 3, dilation=2, pads=[0, 1, 3, 0])
    yield case((-1, 1), (1, 1, 1, 512), 300, 1)
    yield case((-1, 1), (1, 7, 7, 64), 64, 3, largest=4)
    # Each byte's sum reaches its limit, and then the sum of the bytes does.
    for top, channels in itertools.product((0, 2, 3), (124, 1700, 1800)):
        x = np.full((1, 3, 3, channels), top, u8)
        yield case((1,), x.shape, 64, 3, largest=top, x=x)


def block_of(random, layers):
    """A block is its layers, one after the other. It ignores the inputs that it has no use for."""
    attributes = {"layers": len(layers), "gated": 0, "adds": 0, "averages": 0}
    inputs = [layers[0].inputs[0], *[codes(random, 256)] * 5]
    for index, layer in enumerate(layers):
        attributes |= {f"{index}_{name}": value for name, value in layer.attributes.items()}
        inputs += layer.inputs[1:]
    return Case("IntegerBlock", inputs, layers[-1].expected, attributes)


def block_cases(random):
    for shape, stride in (((1, 70, 45, 16), 1), ((2, 33, 60, 9), 2), ((1, 1, 1, 24), 1)):
        layers = [convolution(random, shape, 40, 1)]
        for outputs, kernel, step in ((None, 5, stride), (19, 1, 1)):
            x = layers[-1].expected
            layers.append(convolution(random, x.shape, outputs, kernel, step, x=x))
        yield block_of(random, layers)


def channel_table_cases(random):
    """The tables decide, whether their hints are right, wrong in some channels, or nonsense."""
    functions = (
        lambda x: x * (x / 6 + 0.5).clip(0, 1),
        lambda x: x / (1 + np.exp(-x)),
        np.positive,
        np.sin,
    )
    layers = (
        ((2, 9, 7, 8), 37, 1),
        ((1, 40, 33, 3), None, 3),
        ((1, 1, 1, 8), 200, 1),
        ((1, 3, 3, 4), 1, 1),
    )
    for function, layer, spoils in itertools.product(functions, layers, (False, True)):
        case = convolution(random, *layer, clamp=(0, 255))
        channels = case.expected.shape[-1]
        slope, gain = f32(random.uniform(0.01, 0.1, channels)), f32(random.uniform(5, 60, channels))
        real = function((IDENTITY - f32(99)) * slope[:, None]) * gain[:, None]
        tables = (np.rint(real) + 17).clip(3, 180).astype(u8)
        if spoils:
            tables[::9, 100] += 1
            slope[1::16], gain[2::16] = np.nan, -np.inf
        hints = [each[:, None].view(u8) for each in (slope, gain)]
        rows = np.hstack([tables, *hints, np.tile(u8([99, 17]), (channels, 1))])
        expected = tables[np.arange(channels), case.expected]
        yield Case("IntegerConv", [*case.inputs[:4], rows], expected, case.attributes)


def float_pixel_cases(random):
    for shape, outputs, kernel in (
        ((2, 23, 19, 12), 71, 1),
        ((1, 14, 14, 64), 40, 3),
        ((2, 9, 5), 3, 3),
    ):
        case = convolution(random, shape, outputs, kernel, to_floats=True)
        expected = np.ascontiguousarray(np.moveaxis(case.expected, 1, -1))
        yield Case("IntegerConvToFloatPixels", case.inputs, expected, case.attributes)


STEPS = (
    *(np.multiply, np.divide, np.add, np.maximum, np.minimum),
    lambda x, _: (x + 3).clip(0, 6) / f32(6),
    lambda x, _: x * (x + 3).clip(0, 6) / f32(6),
    lambda x, _: x * (x + 3).clip(0, 6),
)


def on_words(random, words, outputs, kernel, **options):
    """A layer with a float result on 16-bit codes."""
    zero = int(random.choice([0, 777, 40_000, 65_535]))
    case = convolution(
        random, words.shape, outputs, kernel, x=words, x_zero=zero, to_floats=True, **options
    )
    inputs = [words.view(u8), *case.inputs[1:]]
    return Case(case.op, inputs, case.expected, case.attributes | {"takes_words": 1})


def with_steps(random, case, kinds, gives_words=False):
    """From a layer with a float result, one that gives codes."""
    x, weights, scale, bias = case.inputs
    y, numbers = np.moveaxis(case.expected, 1, -1), []
    for kind in kinds:
        low, high = {1: (0.5, 2), 3: (-90, 0), 4: (20, 90)}.get(kind, (-2, 2))
        numbers.append(f32(random.uniform(low, high, len(weights))))
        y = STEPS[kind](y, numbers[-1])
    gain, zero, table = (400, 30_000, IDENTITY) if gives_words else (2, 99, codes(random, 256))
    numbers.append(np.full(len(weights), gain, f32))
    result = np.rint(y * f32(gain)) + zero
    expected = (
        np.ascontiguousarray(result.clip(0, 65_535), np.uint16).view(u8)
        if gives_words
        else table[result.clip(0, 255).astype(u8)]
    )
    own = {"has_steps": 1, "steps": [*kinds, 0], "y_zero": zero, "gives_words": int(gives_words)}
    inputs = [x, weights, np.stack([scale, bias, *numbers]), np.zeros(0, np.int32), table]
    return Case("IntegerConv", inputs, np.ascontiguousarray(expected), case.attributes | own)


def float_step_cases(random):
    layers = (
        ((2, 23, 19, 12), 71, 1),
        ((1, 14, 14, 64), 40, 3),
        ((2, 31, 40, 37), None, 3),
        ((1, 7, 7, 300), None, 5, 2, 2),
        ((2, 50, 9), None, 4),
    )
    for layer, gives_words in itertools.product(layers, (False, True)):
        yield (case := convolution(random, *layer, to_floats=True))
        kinds = random.choice(len(STEPS), random.integers(8)).tolist()
        yield with_steps(random, case, kinds, gives_words)


def word_cases(random):
    for shape, outputs, kernel in (((2, 23, 19, 13), 71, 1), ((1, 14, 14, 40), 40, 3)):
        words = random.integers(0, 2**16, shape, np.uint16)
        yield Case("WordBytes", [words], words.view(u8), {})
        yield (case := on_words(random, words, outputs, kernel))
        yield with_steps(random, case, [3, 6])


def word_block_cases(random):
    for shape in ((1, 70, 45, 16), (2, 5, 5, 9)):
        layers = [convolution(random, shape, 40, 1)]
        x = layers[0].expected
        middle = convolution(random, x.shape, None, 3, 2, x=x, to_floats=True)
        layers.append(with_steps(random, middle, [6], gives_words=True))
        last = on_words(random, layers[1].expected.view(np.uint16), 19, 1)
        yield block_of(random, [*layers, with_steps(random, last, [2])])


def frame_cases(random):
    for kernel, stride, dilation, pads in ((3, 1, 1, [1, 1]), (2, 2, 3, [0, 4]), (1, 2, 1, [0, 0])):
        x = codes(random, 2, 7, 3, 4, 6)
        padded = np.pad(x, [(0, 0), pads, *[(0, 0)] * 3], constant_values=9)
        starts = np.arange(0, len(padded[0]) - (kernel - 1) * dilation, stride)
        taps = [padded[:, starts + tap * dilation] for tap in range(kernel)]
        steps = {"kernel_shape": [kernel], "strides": [stride], "dilations": [dilation]}
        attributes = steps | {"pads": pads, "same_padding": 0, "zero": 9}
        for inputs, own in (([x], {}), ([x, u8([9])], {"zero": 0, "group": 3})):
            groups = [tap.reshape(-1, 6 // own.get("group", 1)) for tap in taps]
            expected = np.concatenate(groups, -1).reshape(-1, 3, 4, 6 * kernel)
            yield Case("StackFrames", inputs, expected, attributes | own)


def float_depthwise_cases(random):
    """On small whole numbers, whose sums are exact in any order."""
    for channels, kernel, stride, dilation in itertools.product((3, 115), (3, 4), (1, 2), (1, 2)):
        pads = random.integers(0, 9, 4).tolist()
        case = convolution(
            random, (2, 8, 11, channels), None, kernel, stride, dilation, pads, x_zero=0
        )
        x, weights, _, bias, _ = case.inputs
        names = "strides", "dilations", "pads", "same_padding"
        inputs = [f32(x), np.ascontiguousarray(f32(weights[:, 0]).transpose(1, 2, 0)), f32(bias)]
        expected = f32(convolved(x, weights, case.attributes) + bias)
        yield Case("FloatDepthwise", inputs, expected, {n: case.attributes[n] for n in names})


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
            expected = table[saturated(np.rint(real * scale) + 99)]
            yield Case("IntegerMatMul", [*inputs, table], expected, zeros | {"y_zero": 99})
        shift = random.standard_normal(outputs, f32)
        yield Case("IntegerMatMulToFloat", [*inputs, shift], real * scale + shift, zeros)

"""Cases for the kernels that pool, average or move pixels and channels."""

import itertools

import numpy as np

from kernel_cases.case import Case, codes, f32, saturated, u8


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
        yield Case("IntegerAveragePool", [x], saturated(mean / sy + 101), window | average)
    # One row is less than a stride short of the kernel, and less than two.
    x, small = codes(random, 2, 1, 6, 21), window | {"pads": [0] * 4, "ceil_mode": 0}
    small |= {"kernel_shape": [2, 2], "strides": [2, 2]}
    largest = x.reshape(2, 1, 3, 2, 21).max(3)
    yield Case("IntegerMaxPool", [x], largest, small)
    yield Case("IntegerMaxPool", [x], largest[:, :0], small | {"kernel_shape": [3, 2]})
    for shape in ((1, 1, 1, 1), (3, 7, 5, 67), (1, 30, 40, 32), (0, 3, 3, 4)):
        x = codes(random, *shape)
        sums = (x.astype(np.int64) - 120).sum((1, 2), keepdims=True).astype(f32)
        expected = saturated(np.rint(sums * (sx / (sy * f32(shape[1] * shape[2])))) + 101)
        yield Case("IntegerGlobalAveragePool", [x], expected, average)
        whole = window | {"kernel_shape": list(shape[1:3]), "pads": [0] * 4}
        yield Case("IntegerAveragePool", [x], expected, whole | average)


def mean_cases(random):
    for shape in ((1, 1, 1, 1), (2, 7, 5, 67), (1, 30, 40, 200), (0, 3, 3, 4)):
        x = codes(random, *shape)
        real = (x.astype(f32) - 77).reshape(shape[0], shape[1] * shape[2], shape[3]) * f32(0.037)
        mean = real.cumsum(1)[:, -1:, None] / f32(real.shape[1])
        yield Case("ImageMean", [x], mean, {"zero": 77, "scale": 0.037})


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

"""Cases for layers whose input is rounded as the model runs."""

import itertools

import numpy as np

from kernel_cases.case import Case, codes, f32, u8
from kernel_cases.convolutions import convolution, convolved


def dynamic_code_cases(random):
    limits = (-np.inf, np.inf), (0.0, np.inf), (-1.5, 6.0)
    for size, (low, high) in itertools.product((0, 1, 45, 4097, 70_001), limits):
        x = 3 * random.standard_normal(size, f32)
        x[1::29] = np.nan
        clipped = x.clip(f32(low), f32(high))
        least, most = np.nanmin(clipped, initial=0), np.nanmax(clipped, initial=0)
        scale = (most - least) / f32(255) or f32(1)
        y = np.nan_to_num(np.rint(clipped / scale) + np.rint(-least / scale))
        yield Case("DynamicCodes", [x], y.clip(0, 255).astype(u8), {"low": low, "high": high})


def dynamic_convolution_cases(random):
    layers = (
        ((2, 23, 19, 24), 71, 3),
        ((1, 700, 32), 40, 5, 1, 3),
        ((2, 9, 9, 37), None, 3),
        ((1, 50, 3), 9, 4, 2),
    )
    for layer, takes_planes in itertools.product(layers, (0, 1)):
        zero = int(random.integers(256))
        case = convolution(random, *layer, to_floats=True, channels_first=takes_planes, x_zero=zero)
        x, weights, scales, bias = case.inputs
        sums = convolved(np.moveaxis(x, 1, -1) if takes_planes else x, weights, case.attributes)
        for scale in (scales, scales[:1]):
            expected = np.ascontiguousarray(np.moveaxis(f32(sums) * scale + bias, -1, 1))
            inputs = [x, weights, bias, u8([zero]), scale]
            yield Case("DynamicConv", inputs, expected, case.attributes | {"x_zero": 0})


def dynamic_product_cases(random):
    shapes = [((2, 70, 200), 130), ((1,), 1), ((3, 37), 10), ((0, 16), 8)]
    for (shape, outputs), (x_zero, w_zero) in itertools.product(shapes, ((0, 0), (255, 9))):
        x, weights = codes(random, *shape), codes(random, shape[-1], outputs).view(np.int8)
        bias, scale = (random.standard_normal(n, f32) for n in (outputs, 1 if w_zero else outputs))
        sums = (x.astype(np.int64) - x_zero) @ (weights.astype(np.int64) - w_zero)
        inputs, zeros = [x, weights, bias, u8([x_zero]), scale], {"x_zero": 0, "w_zero": w_zero}
        yield Case("DynamicMatMul", inputs, sums.astype(f32) * scale + bias, zeros)

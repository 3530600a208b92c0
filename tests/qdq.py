"""QDQ graphs as other tools write them, built with nothing of ours."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Qdq:
    """Values are names. With `exact`, scales are powers of two, and so float layers are exact."""

    def __init__(self, seed=0, exact=False):
        self.random, self.exact = np.random.default_rng(seed), exact
        self._nodes, self._constants, self._inputs = [], [], []
        self._names, self._scales, self._zeros = (f"v{n}" for n in itertools.count()), {}, {}

    def input(self, *shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(next(self._names), kind, shape))
        return self._inputs[-1].name

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if type(value) in (int, float) else None)
        self._constants.append(numpy_helper.from_array(array, next(self._names)))
        return self._constants[-1].name

    def op(self, op_type, *inputs, **attributes):
        names, result = list(map(self.constant, inputs)), next(self._names)
        self._nodes.append(helper.make_node(op_type, names, [result], result, **attributes))
        return result

    def scale(self, about, *shape):
        scale = about * self.random.uniform(0.8, 1.2, shape)
        return np.float32(2 ** np.rint(np.log2(scale)) if self.exact else scale)

    def quantized(self, x, about=0.04, zero=None, top=None):
        zero = np.uint8(self.random.integers(100, 150) if zero is None else zero)
        codes = self.op("QuantizeLinear", x, scale := self.scale(about), zero)
        if top is not None:
            codes = self.op("Clip", codes, np.uint8(0), np.uint8(top))
        self._scales[result := self.op("DequantizeLinear", codes, scale, zero)] = scale
        self._zeros[result] = zero
        return result

    def like(self, other, x):
        """`x` on the grid of `other`."""
        grid = self._scales[other], self._zeros[other]
        result = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)
        self._scales[result], self._zeros[result] = grid
        return result

    def dequantized(self, codes):
        scale = self.scale(0.04)
        self._scales[result := self.op("DequantizeLinear", codes, scale, np.uint8(120))] = scale
        return result

    def dynamic_codes(self, x):
        """With their scale and their zero point."""
        codes = self.op("DynamicQuantizeLinear", x)
        self._nodes[-1].output.extend((f"{codes}_scale", f"{codes}_zero"))
        return list(self._nodes[-1].output)

    def layer(self, op_type, x, *shape, largest=64, **attributes):
        axis = int(op_type == "MatMul")
        count = shape[axis]
        codes = self.random.integers(-largest, largest + 1, shape, np.int8)
        scale = self.scale(1 / largest / np.sqrt(codes.size / count), count)
        inputs = [x, self.op("DequantizeLinear", codes, scale, np.zeros(count, np.int8), axis=axis)]
        if op_type != "MatMul":
            bias = self.random.integers(-900, 900, count, np.int32)
            inputs.append(self.op("DequantizeLinear", bias, scale * self._scales[x], axis=0))
        return self.op(op_type, *inputs, **attributes)

    def conv(self, x, *shape, **options):
        return self.quantized(self.layer("Conv", x, *shape, **options))

    def model(self, *outputs, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        results = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "g", self._inputs, results, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model)


def noise(*shape, seed=0):
    return 2 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def silu(g, x):
    return g.quantized(g.op("Mul", x, g.quantized(g.op("Sigmoid", x), 1 / 200, 0)), zero=20)


def adain(g, x, gain, shift):
    return g.quantized(g.op("Add", g.quantized(g.op("Mul", gain, x), 0.1), shift), 0.1)


def span_gate(g, a, x):
    gate = g.quantized(g.op("Sub", g.quantized(g.op("Sigmoid", a), 1 / 200, 0), 0.5), 1 / 200)
    return g.quantized(g.op("Mul", g.quantized(g.op("Add", a, x), 0.08), gate))


def mobile_net(**options):
    """A stem, a block with squeeze-and-excite and a shortcut, and SPAN's gate, for any size."""
    g = Qdq(**options)
    x = g.quantized(g.input("n", 3, "h", "w"))
    x = silu(g, g.conv(x, 20, 3, 3, 3, strides=[2, 2], pads=[1] * 4))
    y = g.quantized(g.op("HardSwish", g.conv(x, 44, 20, 1, 1)), zero=10, top=180)
    y = silu(g, g.conv(y, 44, 1, 5, 5, group=44, pads=[2] * 4))
    pooled = g.quantized(g.op("ReduceMean", y, np.int64([2, 3])), 0.01)
    gate = g.quantized(g.op("HardSigmoid", g.conv(pooled, 44, 44, 1, 1)), 1 / 200, 0)
    y = g.conv(g.quantized(g.op("Mul", gate, y), 0.02), 20, 44, 1, 1)
    y = g.quantized(g.op("Add", y, x))
    return g.model(g.conv(span_gate(g, g.conv(y, 20, 20, 1, 1), y), 5, 20, 1, 1))

"""Float ONNX models as other frameworks write them, built with nothing of ours."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qdq import Qdq


class FloatGraph(Qdq):
    def weight(self, *shape, fan_in=None):
        spread = (2 / (fan_in or np.prod(shape[1:]))) ** 0.5
        return self.random.normal(0, spread, shape).astype(np.float32)

    def numbers(self, *shape):
        return self.random.uniform(0.5, 1.5, shape).astype(np.float32)

    def hard_swish(self, x):
        gate = self.op("Clip", self.op("Add", x, 3), 0, 6)
        return self.op("Div", self.op("Mul", x, gate), 6)

    def linear(self, x, inputs, outputs):
        product = self.op("MatMul", x, self.weight(inputs, outputs, fan_in=inputs))
        return self.op("Add", self.numbers(outputs) - 1, product)

    def at_opset(self, opset, *outputs):
        model = self.model(*outputs)
        model.opset_import[0].version = opset
        model.ir_version = helper.find_min_ir_version_for(model.opset_import)
        return model


def paddle_net():
    """Opset 11, weights in Constant nodes, BatchNorm, a bias in an Add, and "?" for two axes."""
    g = FloatGraph()
    x = g.op("Conv", g.input("n", 3, "?", "?"), g.weight(16, 3, 3, 3), pads=[1] * 4)
    x = g.hard_swish(g.op("BatchNormalization", x, *(g.numbers(16) for _ in range(4))))
    y = g.op("Conv", x, g.weight(16, 1, 3, 3), group=16, auto_pad="SAME_UPPER")
    y = g.op("Relu", g.op("Add", g.numbers(1, 16, 1, 1), g.op("Mul", g.numbers(1), y)))
    gate = g.op("Conv", g.op("GlobalAveragePool", y), g.weight(16, 16, 1, 1))
    y = g.op("Conv", g.op("Mul", y, g.op("HardSigmoid", gate)), g.weight(16, 16, 1, 1))
    pooled = g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", g.op("Add", x, y))))
    model = g.at_opset(11, g.linear(pooled, 16, 10))
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    nodes += model.graph.node
    for field in ("initializer", "node", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(nodes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    helper.set_model_props(model, {"character": "abc"})
    return model


def channels_last_net():
    """As from TensorFlow: a Transpose on each side of each Conv, and weights listed as inputs."""
    g, channels = FloatGraph(), 3
    x = g.input("n", "h", "w", 3)
    for width in (12, 12, 6):
        y = g.op("Conv", g.op("Transpose", x, perm=[0, 3, 1, 2]), g.weight(width, channels, 3, 3))
        x = g.op("Add", g.op("Transpose", y, perm=[0, 2, 3, 1]), g.numbers(width) - 1)
        x, channels = g.op("Clip", x, 0, 6), width
    model = g.at_opset(13, x)
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


def encoder():
    """An embedding, and a block with GELU spelled out."""
    g = FloatGraph()
    x = g.op("Gather", g.weight(2000, 64, fan_in=2), g.input("n", "t", dtype=np.int64))
    y = g.linear(g.op("LayerNormalization", x, g.numbers(64)), 64, 128)
    bent = g.op("Add", g.op("Erf", g.op("Div", y, 2**0.5)), 1)
    y = g.linear(g.op("Mul", g.op("Mul", y, bent), 0.5), 128, 64)
    return g.at_opset(17, g.op("Add", x, y))


def in_float16(model):
    for tensor in model.graph.initializer:
        if (array := numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), tensor.name))
    for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def with_a_branch():
    """The If reads a layer's result from outside, and a private operator follows."""
    g = FloatGraph()
    x = g.op("Relu", g.linear(g.input("n", 16), 16, 16))
    inside = helper.make_tensor_value_info("inside", onnx.TensorProto.FLOAT, ["n", 16])
    branches = {
        name: helper.make_graph([helper.make_node(op_type, [x], ["inside"])], name, [], [inside])
        for name, op_type in (("then_branch", "Sqrt"), ("else_branch", "Neg"))
    }
    y = g.op("If", g.op("Greater", g.op("ReduceMax", x, keepdims=0), 0), **branches)
    model = g.at_opset(15, g.linear(g.op("Identity", y), 16, 4))
    (private,) = (node for node in model.graph.node if node.op_type == "Identity")
    private.op_type, private.domain = "Gelu", "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model

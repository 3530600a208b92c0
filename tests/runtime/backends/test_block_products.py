"""MatMulNBits as other tools write it."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from helpers import needs_tuned_kernels, run_stock
from qonnx_runtime import Session


def product(bits=4, block=32, zero=None, bias=False, level=4, depth=100, width=21):
    random, blocks = np.random.default_rng(0), -(-depth // block)
    zeros = {
        None: None,
        "packed": random.integers(0, 256, width * -(-blocks * bits // 8), np.uint8),
        "float": np.float32(random.uniform(0, 2**bits, width * blocks)),
    }
    constants = {
        "codes": random.integers(0, 256, (width, blocks, block * bits // 8), np.uint8),
        "scale": random.standard_normal(width * blocks, np.float32) / 2**bits,
        "zero": zeros[zero],
        "order": None,
        "bias": random.standard_normal(width, np.float32) if bias else None,
    }
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": level}
    inputs = ["x", *(name * (array is not None) for name, array in constants.items())]
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **sizes)],
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "m", depth])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", "m", width])],
        [numpy_helper.from_array(a, name) for name, a in constants.items() if a is not None],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@needs_tuned_kernels
@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"bits": 8, "block": 16, "bias": True}, True),
        ({"zero": "packed", "depth": 96}, True),
        ({"bits": 8, "block": 128, "zero": "packed"}, True),
        ({"zero": "float"}, False),
        ({"level": 1}, False),
        ({"bits": 2}, False),
    ],
)
def test_it_gives_the_results_of_a_plain_session(options, is_ours):
    session = Session(proto := product(**options), same_bits=False)
    assert list(session.kernels.values()) == ["BlockLinear"] * is_ours
    assert not Session(proto).kernels
    for rows in ((1, 1), (3, 11)):
        x = np.random.default_rng(1).standard_normal((*rows, options.get("depth", 100)), np.float32)
        np.testing.assert_allclose(session.run(x)[0], run_stock(proto, x)[0], atol=3e-5)

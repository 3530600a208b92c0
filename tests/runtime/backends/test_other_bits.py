"""What `same_bits=False` fuses, against stock onnxruntime."""

import numpy as np
import pytest

from helpers import needs_tuned_kernels
from qdq import Qdq, noise
from stock_comparison import compared

pytestmark = needs_tuned_kernels
SIZES = [(1, 1, 9), (2, 19, 19), (3, 5, 70)]
LOWEST = float(np.finfo(np.float32).min)


def attention(g, steps, guarded=False):
    """On [batch, positions, heads, depth]. `steps` leads from the products to the scores."""
    q, k, v = (g.input("b", length, 3, 20) for length in "nmm")
    q, v = (g.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
    p = g.op("Softmax", steps(g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 3, 1]))), axis=-1)
    weights = g.op("Where", g.op("IsNaN", p), 0, p) if guarded else p
    return g.op("Transpose", g.op("MatMul", weights, v), perm=[0, 2, 1, 3]), p


def calls(*masks):
    return [
        [noise(b, length, 3, 20, seed=seed) / 2 for seed, length in enumerate((n, m, m))]
        + [mask(b, n, m) for mask in masks]
        for b, n, m in SIZES
    ]


def padding(b, n, m):
    """The last row of a larger batch is hidden whole."""
    return (np.arange(m) < np.array([m - 2, 1, 0])[:b, None]).reshape(b, 1, 1, m)


@pytest.mark.parametrize(("fill", "guarded"), [(LOWEST, False), (-np.inf, True), (-30.0, False)])
def test_attention_with_an_added_mask(fill, guarded):
    g = Qdq()

    def steps(scores):
        mask = g.op("Where", g.input("b", 1, 1, "m", dtype=bool), 0, fill)
        return g.op("Add", g.op("Div", scores, 4.5), mask)

    proto = g.model(attention(g, steps, guarded)[0])
    assert compared(proto, calls(padding), 2, same_bits=False) == {"Attention": 1}
    assert "Attention" not in compared(proto, calls(padding))


@pytest.mark.parametrize(("fill", "count"), [(LOWEST, 1), (-5.0, 0)])
def test_attention_with_a_bias_and_scores_that_are_replaced(fill, count):
    g = Qdq()

    def steps(scores):
        scores = g.op("Add", g.input(3, "n", "m"), g.op("Mul", scores, 0.2))
        return g.op("Where", g.input("b", 1, 1, "m", dtype=bool), scores, fill)

    proto, inputs = g.model(attention(g, steps)[0]), calls(lambda b, n, m: noise(3, n, m), padding)
    assert compared(proto, inputs, same_bits=False)["Attention"] == count


def test_weights_of_attention_that_are_a_result_are_still_computed():
    g = Qdq()
    assert not compared(g.model(*attention(g, lambda x: x)), calls(), same_bits=False)


def layer_norm(g, x):
    return g.op("LayerNormalization", x, noise(40), noise(40, seed=1), epsilon=1e-3)


def rms_norm(g, x):
    mean = g.op("ReduceMean", g.op("Pow", x, 2), np.int64([-1]))
    inverse = g.op("Reciprocal", g.op("Sqrt", g.op("Add", mean, 1e-3)))
    return g.op("Mul", noise(40), g.op("Mul", x, inverse))


def bare_rms_norm(g, x):
    mean = g.op("GlobalAveragePool", g.op("Mul", x, x))
    return g.op("Div", x, g.op("Sqrt", g.op("Add", mean, 1e-3)))


@pytest.mark.parametrize("norm", [layer_norm, rms_norm, bare_rms_norm])
def test_a_norm_after_a_shortcut(norm):
    g = Qdq()
    total = g.op("Add", g.input("b", "n", 40), g.input("b", "n", 40))
    proto = g.model(norm(g, total), total)
    inputs = [[noise(2, n, 40), 1 + noise(2, n, 40, seed=1)] for n in (1, 500)]
    assert compared(proto, inputs, 2, same_bits=False) == {"Normalize": 1}


def test_a_norm_over_two_axes_is_left_alone():
    g = Qdq()
    proto = g.model(g.op("LayerNormalization", g.input("b", 3, 40), noise(3, 40), axis=1))
    assert not compared(proto, [[noise(2, 3, 40)]], same_bits=False)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_block_of_convnext(approximate):
    """Few enough codes that none lies on a threshold."""
    g = Qdq()
    x = g.quantized(layer_norm(g, g.quantized(g.input("b", "h", "w", 40))), 0.1)
    x = g.op("Gelu", g.op("Add", g.layer("MatMul", x, 40, 70), noise(70)), approximate=approximate)
    proto, inputs = g.model(g.layer("MatMul", g.quantized(x), 70, 40)), [[noise(2, 3, 2, 40)]]
    kernels = compared(proto, inputs, same_bits=False)
    assert kernels == {"Formula": 1, "NormalizeToCodes": 1, "LinearToCodes": 1, "Linear": 1}
    assert compared(proto, inputs) == {"Formula": 1, "Linear": 2}

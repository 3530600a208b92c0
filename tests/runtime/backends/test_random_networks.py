"""Drawn graphs give stock onnxruntime's results, on our kernels."""

import os
import warnings
import zlib

import numpy as np
import pytest

from drawn_graphs import draw, stock_results
from helpers import needs_tuned_kernels
from qonnx_core.formats.loading import load_model
from qonnx_runtime import Session
from qonnx_runtime._stock import optimize
from stock_comparison import assert_true_shapes

pytestmark = needs_tuned_kernels
COUNT = int(os.environ.get("QONNX_DRAWN_GRAPHS", 48))


def has_only_float_convolutions(drawn):
    """In about one graph of a thousand, onnxruntime fuses none, and we follow it."""
    operators = {node.op_type for node in optimize(load_model(drawn.model)).graph}
    return "IntegerConv" in drawn.kernels and "QLinearConv" not in operators


@pytest.mark.parametrize("index", range(COUNT))
def test_a_drawn_graph(index, pytestconfig):
    drawn = draw(index, zlib.crc32(pytestconfig.getoption("sample_seed").encode()))
    threads = 1 + index % 2
    results = stock_results(drawn.model, drawn.calls, threads)
    with warnings.catch_warnings(action="error"):
        session = Session(drawn.model, threads=threads, same_bits=drawn.same_bits)
    assert drawn.kernels & set(session.kernels.values()) or has_only_float_convolutions(drawn)
    for feeds, expected in results:
        for ours, stock in zip(session.run(feeds), expected, strict=True):
            assert np.isfinite(stock).all()
            if drawn.same_bits:
                np.testing.assert_array_equal(ours, stock, strict=True)
            else:
                np.testing.assert_allclose(ours, stock, 0, 1e-5 * abs(stock).max(), strict=True)
    assert_true_shapes(drawn.model, [feeds for feeds, _ in results])

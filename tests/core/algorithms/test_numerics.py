"""The NumPy side of calibration, against PyTorch and against plain formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from qonnx_core.algorithms.histogram import Histogram
from qonnx_core.algorithms.linalg import solve_factored, upper_factor
from qonnx_core.placement.grids import activation_grid, rounded, weight_grid
from qonnx_torch._quantize.calibration.passes import layer_input
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.training.activations import quantize_activation
from qonnx_torch._quantize.training.weights import quantize_weight


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 4, 9, 8), (6, 4, 3, 2), {"stride": (2, 1), "padding": (1, 2)}),
        ((2, 4, 9, 8), (6, 2, 2, 3), {"dilation": 2, "groups": 2, "padding": "same"}),
        ((4, 9, 8), (8, 1, 4, 4), {"groups": 4, "padding": "same"}),
        ((3, 2, 20), (5, 2, 4), {"stride": 3, "padding": "valid"}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"padding": [1]}),
    ],
)
def test_rows_times_matrix_is_the_convolution(x, weight, options):
    x, weight, name = torch.randn(x), torch.randn(weight), f"conv{len(weight) - 2}d"
    call = LayerCall(name, getattr(F, name), (x, weight), options)
    expected = call.run(x, weight).movedim(1 - weight.ndim, 0).flatten(1).numpy()
    given = layer_input(call, x, weight)
    actual = given.matrix @ given.rows(10**6).swapaxes(1, 2)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-4)
    means = given.matrix @ given.mean_row().swapaxes(1, 2)
    np.testing.assert_allclose(means.ravel(), expected.mean(1), atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "saturating", "group"),
    [
        (1, None, 0),
        (2, None, 0),
        (4, None, 0),
        (6, None, 0),
        (8, 255, 0),
        (8, 180, 0),
        (4, None, 16),
    ],
)
@pytest.mark.parametrize("needs_zero", [False, True])
def test_weights_round_as_in_pytorch(bits, saturating, group, needs_zero):
    needs_zero &= bits > 1
    weight = torch.randn(7, 40) ** 3
    ours = rounded(weight_grid(weight.numpy(), bits, saturating, group, needs_zero), weight.numpy())
    theirs = quantize_weight(weight, bits, saturating, 0, group, None, needs_zero)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("max_code", [15, 180, 255])
def test_activations_round_as_in_pytorch(max_code, symmetric):
    x, bounds = 3 * torch.randn(999), torch.tensor([-0.7, 2.1])
    ours = rounded(activation_grid(bounds.numpy(), max_code, symmetric), x.numpy())
    np.testing.assert_array_equal(ours, quantize_activation(x, bounds, max_code, "", symmetric))


def test_the_triangular_solver():
    rows, right = (np.random.default_rng(0).normal(size=(2, 300, n)) for n in (400, 3))
    matrix = rows @ rows.swapaxes(1, 2)
    actual = solve_factored(upper_factor(matrix), right)
    np.testing.assert_allclose(actual, np.linalg.solve(matrix, right), atol=1e-9)


@pytest.mark.parametrize("max_code", [7, 255])
def test_no_other_range_errs_less_than_the_histograms(max_code):
    x = np.random.default_rng(0).standard_t(4, 50_000).astype(np.float32).clip(min=-3)
    (histogram := Histogram()).add(x)
    best = histogram.least_error_range(max_code)

    def error(bounds):
        return np.square(rounded(activation_grid(bounds, max_code), x) - x).mean()

    assert all(error(best) < error(best * [1, factor]) for factor in (0.6, 1.6))

"""A ConvTranspose runs in integers in stock onnxruntime, and gives PyTorch's numbers."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from float_files import FloatGraph
from helpers import (
    Lambda,
    assert_mostly_same_codes,
    assert_same_floats,
    batch_norm,
    calibrated,
    eager,
    export,
    integer_weights,
    optimized_operators,
    relative_error,
    rounded,
    run_as_written,
    run_stock,
    with_constant,
)
from qdq import noise
from qonnx_core.algorithms.layer_input import LayerInput, Window
from qonnx_core.targets.saturation import saturation_warnings
from qonnx_runtime import Session, quantize_onnx
from qonnx_torch import PACT, load_quantized, validate_parity
from qonnx_torch._quantize.interception.layer_call import LayerCall

# Kernel, stride, padding and output padding.
GEOMETRIES = [
    (2, 2, 0, 0),
    (4, 2, 1, 0),
    (3, 2, 1, 1),
    (3, 2, 0, 0),
    (3, 1, 1, 0),
    (1, 2, 0, 1),
    (2, 2, 0, 1),
    ((5, 2), 3, (1, 0), (0, 2)),
    (2, 2, 3, 0),
]


def assert_in_integers(proto, layers):
    kernels = optimized_operators(proto)
    assert (kernels["QLinearConv"], kernels["Conv"], kernels["ConvTranspose"]) == (layers, 0, 0)
    return kernels


def side_by_side(layers):
    return Lambda(lambda m, x: [up(x) for up in m.ups], ups=nn.ModuleList(layers))


def test_every_geometry_moves_only_codes():
    ups = [nn.ConvTranspose2d(4, 1 + n % 4, *each) for n, each in enumerate(GEOMETRIES)]
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), side_by_side(ups)), torch.randn(2, 3, 6, 5)
    qmodel = calibrated(model, x, rounding="nearest")
    proto = export(qmodel, x).model
    kernels = assert_in_integers(proto, 1 + len(ups))
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, len(ups))
    assert {up.weight.shape for up in ups} <= {weight.shape for weight in integer_weights(proto)}
    results = zip(run_stock(proto, x), Session(proto).run(x), qmodel(x), model(x), strict=True)
    for stock, ours, simulated, exact in results:
        np.testing.assert_array_equal(ours, stock)
        assert relative_error(torch.from_numpy(stock), simulated) < 0.003
        assert relative_error(simulated, exact) < 0.03


def decoder(*geometry):
    up = nn.ConvTranspose2d(8, 6, *geometry, bias=False)
    layers = nn.Conv2d(3, 8, 1), nn.ReLU(), up, batch_norm(6), nn.ReLU(), nn.Conv2d(6, 2, 3)
    return nn.Sequential(*layers).eval()


def test_batch_norm_and_equalization_fold_into_it():
    model, x = decoder(2, 2), torch.randn(4, 3, 6, 6)
    model[0].weight.data[0] *= 60
    model[2].weight.data[0] /= 60
    model[3].weight.data[1] *= -60
    model[5].weight.data[:, 1] /= 60
    qmodel = calibrated(model, x)
    assert (qmodel[2].qonnx_conv_transpose2d_smoothing != 1).any()
    assert relative_error(qmodel(x), model(x)) < 0.03
    assert torch.equal(load_quantized(model, qmodel.state_dict())(x), qmodel(x))
    proto = export(qmodel, x).model
    assert not assert_in_integers(proto, 3).keys() & {"Mul", "BatchNormalization", "Relu"}
    assert_mostly_same_codes(proto, qmodel, x)

    (name,) = (t.name for t in proto.graph.initializer if t.dims == [8, 6, 2, 2])
    assert not validate_parity(qmodel, with_constant(proto, name, np.flipud), (x,)).ok


def test_four_bits_are_fitted_and_packed():
    model, x = decoder(3, 2, 1, 1), torch.randn(16, 3, 8, 8)
    gptq, nearest = (calibrated(model, x, weight_bits=4, rounding=r) for r in ("gptq", "nearest"))
    assert relative_error(gptq(x), model(x)) < 0.9 * relative_error(nearest(x), model(x))
    proto = export(gptq, x, pack_weights=True).model
    assert_in_integers(proto, 3)
    assert relative_error(torch.from_numpy(run_stock(proto, x)[0]), gptq(x)) < 0.003


def test_a_precise_one_sums_in_integers():
    model, x = nn.Sequential(*decoder(4, 2, 1)[2:4]), torch.randn(2, 8, 5, 5)
    qmodel = calibrated(model, x, rules={"0": "precise"})
    proto = export(qmodel, x).model
    assert optimized_operators(proto)["ConvInteger"] == 1
    assert_same_floats(proto, qmodel, x)


def with_its_own_quantizers():
    def forward(m, x):
        weight = rounded(m.weight, 0.01, -127, 127)
        return m.pact(F.conv_transpose2d(rounded(x, 0.03), weight, m.bias, stride=2))

    weight, bias = (nn.Parameter(torch.randn(shape)) for shape in ((4, 3, 3, 3), 3))
    return Lambda(forward, weight=weight, bias=bias, pact=PACT(4, 3.0)).eval()


@pytest.mark.filterwarnings("ignore:Plain onnxruntime can saturate")
@pytest.mark.parametrize("target", ["onnxruntime", "vnni"])
def test_a_model_with_its_own_quantizers(target):
    model, x = with_its_own_quantizers(), torch.randn(2, 4, 6, 6)
    proto = export(model, x, target=target).model
    assert_in_integers(proto, 1)
    assert np.mean(np.abs(Session(proto).run(x)[0] - eager(model, x)) > 1e-5) < 0.005
    assert bool(saturation_warnings(ir.from_proto(proto).graph)) == (target == "vnni")


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_other_targets_keep_it_with_a_quantized_weight(target):
    qmodel = calibrated(decoder(4, 2, 1), x := torch.randn(2, 3, 4, 4), target=target)
    proto = export(qmodel, x, target=target).model
    makers = {node.output[0]: node.op_type for node in proto.graph.node}
    (up,) = (node for node in proto.graph.node if node.op_type == "ConvTranspose")
    assert [makers[name] for name in up.input[:2]] == ["DequantizeLinear"] * 2
    assert relative_error(torch.from_numpy(run_as_written(proto, x)[0]), qmodel(x)) < 0.003


def test_a_checkpoint_in_which_only_its_weight_is_rounded(monkeypatch):
    model, x = decoder(2, 2), torch.randn(2, 3, 4, 4)
    with monkeypatch.context() as patch:
        patch.setattr(LayerCall, "has_sub_pixel_form", False)
        earlier = calibrated(model, x, rules={"2": "weight_only"})
    (fresh := calibrated(model, x)).load_state_dict(earlier.state_dict())
    for loaded in (fresh, load_quantized(model, earlier.state_dict())):
        assert torch.equal(loaded(x), earlier(x))
    assert_mostly_same_codes(export(fresh, x).model, earlier, x)


def test_the_summary_says_why_a_grouped_one_stays_in_float():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ConvTranspose2d(4, 4, 2, 2, groups=2))
    x = torch.randn(2, 3, 4, 4)
    assert "one group" in " ".join(str(export(calibrated(model, x), x).summary).split())


def test_a_float_file(monkeypatch):
    monkeypatch.setattr("qonnx_runtime._gains._TIMING_SECONDS", 0.01)
    g = FloatGraph()
    x = g.op("Relu", g.op("Conv", g.input("n", 3, "h", "w"), g.weight(8, 3, 1, 1)))
    x = g.op("ConvTranspose", x, g.weight(8, 6, 2, 2), g.numbers(6), strides=[2, 2])
    x = g.op("Relu", g.op("BatchNormalization", x, *(g.numbers(6) for _ in range(4))))
    options = {"strides": [2, 2], "pads": [1, 0, 0, 2], "output_padding": [1, 0]}
    model = g.at_opset(13, g.op("ConvTranspose", x, g.weight(6, 4, 3, 4), **options))
    proto = quantize_onnx(model, [noise(8, 3, 9, 9)], rounding="gptq", verbose=False).model
    assert_in_integers(proto, 3)
    x = noise(1, 3, 4, 7, seed=1)
    actual, expected = (torch.from_numpy(run_stock(each, x)[0]) for each in (proto, model))
    assert relative_error(actual, expected) < 0.04


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_algorithms_see_the_products_that_pytorch_sums(geometry):
    up, x = nn.ConvTranspose2d(3, 4, *geometry, bias=False), torch.randn(2, 3, 6, 5)
    pads = tuple((n, n - more) for n, more in zip(up.padding, up.output_padding, strict=True))
    weight = up.weight.detach().transpose(0, 1).numpy()
    given = LayerInput(x.numpy(), weight, Window(up.stride, (1, 1), pads, is_transposed=True))
    expected = eager(up, x).transpose(0, 2, 3, 1).reshape(-1, 4)
    np.testing.assert_allclose(given.rows(10**6)[0] @ given.matrix[0].T, expected, atol=1e-5)

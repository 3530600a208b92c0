"""pt2e, exported programs, and torchao's `quantize_`."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization import pt2e

from frontends import assert_like_pytorch, integer_layers, through_pt2e
from helpers import (
    SmallResNet,
    eager,
    export,
    images,
    integer_weights,
    optimized_operators,
    run_stock,
)
from qonnx_torch import PACT, export_quantized, validate_parity


@pytest.mark.parametrize(("qat", "convert"), [(False, True), (True, True), (True, False)])
def test_pt2e(qat, convert):
    x = images(16)
    model = through_pt2e(SmallResNet(), x, qat=qat, convert=convert)
    result = export(model, x[:2], strict=True)
    assert "block.conv1.weight" in [row.name for row in result.parity.layers]
    kernels = optimized_operators(result.model)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], integer_layers(result.model)) == (
        3,
        1,
        4,
    )
    pt2e.move_exported_model_to_eval(model).apply(pt2e.disable_observer)
    assert_like_pytorch(result.model, model, x, share=0.2)


def test_pt2e_keeps_a_narrow_range():
    x = images(16)
    model = through_pt2e(nn.Sequential(nn.Conv2d(3, 8, 3)), x, act_qmin=-8, act_qmax=7)
    proto = export(model, x).model
    assert len(np.unique(run_stock(proto, 3 * x)[0])) == 16
    assert_like_pytorch(proto, model, 3 * x)
    assert integer_layers(proto) == 1


def test_pt2e_dynamic():
    x = torch.randn(8, 24)
    model = through_pt2e(nn.Sequential(nn.Linear(24, 16)), x, is_dynamic=True)
    proto = export(model, x).model
    assert len(integer_weights(proto)) == 1
    assert_like_pytorch(proto, model, 2 * x[:5])


@pytest.mark.parametrize("source", ["pt2e", "saved", "PACT"])
def test_an_exported_program(source, tmp_path):
    x = images(16)
    if source == "PACT":
        model = nn.Sequential(PACT(4, 2.0), nn.Conv2d(3, 8, 3)).eval()
    else:
        model = through_pt2e(SmallResNet(), x)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    if source == "saved":
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    proto = export_quantized(program, strict=True).model
    assert validate_parity(program, proto, (images(5),)).ok
    assert integer_layers(proto) == (0 if source == "PACT" else 4)
    assert_like_pytorch(proto, model, x[:9], share=0.2)


def int4(**options):
    return ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), **options)


# The configuration, the type of its weights in the file, and the layers that run in integers.
CONFIGS = {
    "int8 weights": (ao.Int8WeightOnlyConfig, "int8", 0),
    "int8 groups": (lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), "uint8", 0),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig, "uint8", 2),
    "int4 groups": (int4, "uint4", 0),
    "int4 with zeros": (lambda: int4(mapping_type=ao.MappingType.ASYMMETRIC), "uint4", 0),
    "int4 dynamic": (ao.Int8DynamicActivationIntxWeightConfig, "uint8", 0),
}


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 16)).eval()


@pytest.mark.parametrize("shape", [(6, 64), (6, 3, 64)])
@pytest.mark.parametrize("name", CONFIGS)
def test_quantize_(name, shape):
    config, dtype, layers = CONFIGS[name]
    model, x = mlp(), torch.randn(shape)
    ao.quantize_(model, config())
    proto = export(model, x[:2]).model
    assert_like_pytorch(proto, model, x, share=0)
    assert integer_layers(proto) == layers
    tensors = [t for t in proto.graph.initializer if np.prod(t.dims) >= 16 * 96]
    assert [onnx.TensorProto.DataType.Name(t.data_type).lower() for t in tensors] == [dtype] * 2
    sizes = [a.i for node in proto.graph.node for a in node.attribute if a.name == "block_size"]
    assert sizes == ([32, 32] if "int4" in name or "groups" in name else [])


@pytest.mark.parametrize("name", ["int8 weights", "int8 dynamic", "int4 groups"])
def test_a_bfloat16_model_is_computed_in_float32(name):
    model, x = mlp().bfloat16(), torch.randn(6, 64).bfloat16()
    ao.quantize_(model, CONFIGS[name][0]())
    with pytest.warns(UserWarning, match="bfloat16"):
        proto = export(model, x).model
    expected = model(x).float().detach().numpy()
    np.testing.assert_allclose(run_stock(proto, x.float())[0], expected, atol=0.02)
    assert proto.ByteSize() < 2 * (64 * 96 + 96 * 16) + 8000


@pytest.mark.parametrize("name", ["int8 weights", "int4 groups"])
def test_a_quantized_embedding(name):
    model, ids = nn.Sequential(nn.Embedding(50, 64)), torch.randint(50, (4, 7))
    ao.quantize_(model, CONFIGS[name][0](), lambda module, _: isinstance(module, nn.Embedding))
    proto = export(model, ids).model
    np.testing.assert_array_equal(run_stock(proto, ids)[0], eager(model, ids))
    assert proto.ByteSize() < 50 * 64 * 2


def test_parity_notices_other_group_scales():
    model, x = mlp(), torch.randn(6, 64)
    ao.quantize_(model, int4())
    proto, other = export(model, x).model, copy.deepcopy(model)
    other[2].weight.scale[3, 1] *= 1.02
    assert validate_parity(model, proto, (x,)).ok
    assert not validate_parity(other, proto, (x,)).ok

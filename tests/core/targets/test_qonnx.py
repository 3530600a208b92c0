"""The QONNX dialect, written and read, against the qonnx package, hls4ml and Brevitas."""

import itertools

import brevitas.nn as qnn
import numpy as np
import onnx
import pytest
import torch
from brevitas import quant
from brevitas.export import export_qonnx
from onnx import helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model
from qonnx.util.inference_cost import inference_cost
from torch import nn

from helpers import (
    Lambda,
    SmallResNet,
    batch_norm,
    calibrated,
    constants,
    eager,
    export,
    images,
    with_constant,
)
from low_bit_models import binary_net, research_pact
from qonnx_runtime import QonnxError, Session, quantize_onnx
from qonnx_runtime._cli.inspection import inspect_model
from qonnx_runtime._cli.main import main
from qonnx_torch import PACT, Rule, validate_parity

DOMAIN = "qonnx.custom_op.general"


def executed(proto, x):
    model = cleanup_model(ModelWrapper(proto.SerializeToString()))
    return next(iter(execute_onnx(model, {model.graph.input[0].name: np.asarray(x)}).values()))


def assert_same_codes(actual, expected):
    """One flipped code would move an output by a thousand times as much."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.ptp(expected))


def described(proto):
    numbers = constants(proto)
    return [
        (n.op_type,)
        if n.op_type == "BipolarQuant"
        else (int(numbers[n.input[3]]), helper.get_node_attr_value(n, "rounding_mode").decode())
        for n in proto.graph.node
        if n.domain == DOMAIN
    ]


def between_layers(quantizer):
    return nn.Sequential(nn.Conv2d(3, 8, 3), quantizer, nn.Conv2d(8, 4, 1)).eval()


MODELS = {
    "research PACT": research_pact,
    "binary": binary_net,
    "binary, with sums of zero": lambda: binary_net(nn.Identity),
    "binary, zero is negative": lambda: binary_net(
        nn.Identity, lambda: Lambda(lambda _, x: (x > 0).float() * 2 - 1)
    ),
    "binary, 0 and 1": lambda: binary_net(
        activation=lambda: Lambda(lambda _, x: (x > 0.1).float())
    ),
    "8 bits": lambda: calibrated(SmallResNet(), images(16), target="qonnx"),
    "2 bits": lambda: calibrated(
        SmallResNet(), images(16), target="qonnx", weight_bits=2, activation_bits=2
    ),
    "12 bits": lambda: calibrated(
        SmallResNet(), images(16), target="qonnx", weight_bits=12, activation_bits=12
    ),
    "groups": lambda: calibrated(
        nn.Sequential(nn.Flatten(), nn.Linear(432, 8)),
        images(),
        target="qonnx",
        rules={"1": Rule(weight_bits=4, group_size=32)},
    ),
    "no zero": lambda: between_layers(PACT(3, 1.0, low=-0.3)),
    "for each channel": lambda: between_layers(PACT(3, torch.rand(8) + 0.5, channels=8)),
    "11 levels": lambda: between_layers(Lambda(lambda _, x: (5 * x).round().clamp(-5, 5) / 5)),
    "half up": lambda: between_layers(Lambda(lambda _, x: (7 * x.clamp(0, 1) + 0.5).floor() / 7)),
    "other levels": lambda: between_layers(
        Lambda(lambda _, x: (3 * x).round().clamp(0, 3) * 0.7 + 1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_executor_and_session_give_pytorchs_codes(name):
    model, x = MODELS[name](), images()
    result = export(model, x, target="qonnx")
    assert "executor of qonnx" in result.summary
    assert described(result.model)
    assert_same_codes(executed(result.model, x), eager(model, x))
    assert_same_codes(Session(result.model).run(x.numpy())[0], eager(model, x))


def test_nodes_have_their_true_bits_and_rounding_and_nothing_stands_between():
    proto = export(research_pact(3), images(1), target="qonnx").model
    layer = [(3, "ROUND"), (3, "FLOOR")]
    assert sorted(described(proto)) == sorted([(8, "FLOOR"), *layer, *layer, (3, "ROUND")])
    block = ["Conv", "BatchNormalization", "Relu"]
    others = [node.op_type for node in proto.graph.node if not node.domain]
    assert others == [*block, "MaxPool", *block, "Flatten", "Gemm", "Mul", "Add"]
    proto = export(binary_net(), images(1), target="qonnx").model
    assert described(proto) == [("BipolarQuant",)] * 6
    assert not {"Sub", "Where", "Add"} & {node.op_type for node in proto.graph.node}


@pytest.mark.parametrize(("make", "bits"), [(research_pact, 4), (binary_net, 1)])
def test_the_cost_report_counts_the_true_bits(make, bits):
    proto = export(make(), images(1), target="qonnx").model
    cost = inference_cost(cleanup_model(ModelWrapper(proto)), discount_sparsity=False)["total_cost"]
    weights = sum(
        m.weight.numel() for m in make().modules() if isinstance(m, nn.Conv2d | nn.Linear)
    )
    assert cost["total_mem_w_elems"] == weights
    assert cost["total_mem_w_bits"] == bits * weights


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:The GemmToMatMul", "ignore:Failed to propagate quantization bias"
)
def test_the_c_simulation_of_hls4ml_agrees(tmp_path):
    import hls4ml
    from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
    from qonnx.transformation.gemm_to_matmul import GemmToMatMul

    model, x = research_pact(), images(8)
    converted = cleanup_model(ModelWrapper(export(model, x[:1], target="qonnx").model))
    for step in (ConvertToChannelsLastAndClean(make_input_channels_last=True), GemmToMatMul()):
        converted = cleanup_model(converted.transform(step))
    config = hls4ml.utils.config_from_onnx_model(converted, default_precision="fixed<56,16>")
    design = hls4ml.converters.convert_from_onnx_model(
        converted, output_dir=str(tmp_path), hls_config=config, backend="Vitis"
    )
    design.compile()
    actual = design.predict(np.ascontiguousarray(x.permute(0, 2, 3, 1)))
    assert_same_codes(actual, eager(model, x))


def from_brevitas(bits, path):
    is_binary = bits == 1
    weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst} if is_binary else {}
    weights = weights or {"weight_bit_width": bits, "weight_scaling_per_output_channel": True}

    def activation():
        if is_binary:
            return qnn.QuantIdentity(quant.SignedBinaryActPerTensorConst)
        return qnn.QuantReLU(bit_width=bits)

    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=8),
        *(qnn.QuantConv2d(3, 16, 3, **weights), batch_norm(16), activation(), nn.MaxPool2d(2)),
        *(qnn.QuantConv2d(16, 16, 3, **weights), batch_norm(16), activation(), nn.Flatten()),
        qnn.QuantLinear(144, 10, **weights),
    )
    model(images(16))
    export_qonnx(model.eval(), images(), export_path=str(path))
    return model


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_a_file_from_brevitas_runs_in_integers(bits, tmp_path):
    model, x = from_brevitas(bits, path := tmp_path / "m.onnx"), images()
    session = Session(path)
    assert_same_codes(session.run(x.numpy())[0], executed(onnx.load(path), x))
    assert [row["integer"] for row in inspect_model(path)["layers"]] == [True] * 3
    assert any("Conv" in name for name in session.kernels)
    report = validate_parity(model, path, (x,))
    assert report.ok
    assert len(report.layers) == 7
    np.savez(inputs := tmp_path / "x.npz", x.numpy())
    assert main(["verify", str(path), str(inputs)]) == 0
    assert main(["inspect", str(path), "--target", "qonnx"]) == 0


def one_node(op_type, numbers, version=1, opset=13, **attributes):
    names = [f"c{i}" for i in range(len(numbers))]
    node = helper.make_node(op_type, ["x", *names], ["y"], domain=DOMAIN, **attributes)
    x, y = (helper.make_tensor_value_info(name, 1, [2, 3, 64]) for name in "xy")
    tensors = map(numpy_helper.from_array, map(np.float32, numbers), names)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, version)]
    graph = helper.make_graph([node], "g", [x], [y], list(tensors))
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


# Quarters of a step, so that many values are ties.
QUARTERS = (np.arange(384, dtype="f").reshape(2, 3, 64) - 192) / 8


@pytest.mark.parametrize("mode", ["ROUND", "floor", "CEIL", "UP", "DOWN", "HALF_UP", "HALF_DOWN"])
def test_each_kind_of_quant_node_is_read_as_the_executor_reads_it(mode):
    scales = 0.5, [[0.5], [1], [0.25]], np.exp2(np.arange(192).reshape(3, 64) % 3 - 1)
    grids = [(scale, zero, 4) for scale in scales for zero in (0, 3)]
    grids += [(0.5, 1.5, 2), (0.5, 0, 1), (2**-6, 0, 12), (2**-6, 0, 20), (-0.5, 0, 4)]
    for numbers, (signed, narrow) in itertools.product(grids, [(0, 0), (1, 1)]):
        proto = one_node("Quant", numbers, signed=signed, narrow=narrow, rounding_mode=mode)
        actual = Session(proto).run(QUARTERS)[0]
        np.testing.assert_array_equal(actual, executed(proto, QUARTERS), str(numbers))


@pytest.mark.parametrize(
    "proto",
    [
        one_node("BipolarQuant", [0.3], opset=9),
        one_node("Trunc", [0.125, 0, 10, 6], rounding_mode="FLOOR"),
        one_node("Trunc", [0.125, 0, 10, 1, 4], 2, rounding_mode="ROUND"),
    ],
    ids=["bipolar", "trunc 1", "trunc 2"],
)
def test_the_other_nodes_are_too(proto):
    np.testing.assert_array_equal(Session(proto).run(QUARTERS)[0], executed(proto, QUARTERS))


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (one_node("MultiThreshold", [[0, 1]]), "is a MultiThreshold, and only Quant"),
        (one_node("Quant", [0, 0, 4]), "scale is zero"),
        (one_node("Quant", [1, 0, 2.5]), "bit width"),
        (one_node("Quant", [1, 0, 4], rounding_mode="DICE"), "'DICE' is unknown"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_read_is_named(proto, cause):
    with pytest.raises(QonnxError, match=cause):
        Session(proto)


def test_parity_finds_a_changed_scale_or_weight():
    model, x = research_pact(), images()
    proto = export(model, x, target="qonnx").model
    assert validate_parity(model, proto, (images(),)).ok
    nodes = [node for node in proto.graph.node if node.domain]
    for node in nodes:
        place = 0 if node.input[0] in constants(proto) else 1
        changed = with_constant(proto, node.input[place], lambda array: array * np.float32(1.2))
        assert not validate_parity(model, changed, (x,)).ok, node.name


def test_a_float_file_is_quantized_for_it():
    model, x = SmallResNet().eval(), images(16)
    with pytest.warns(UserWarning, match="no quantizer"):
        floats = export(model, x).model
    result = quantize_onnx(floats, [x.numpy()], target="qonnx", verbose=False)
    assert {bits for bits, _ in described(result.model)} == {8}
    actual, expected = executed(result.model, x[:1]), eager(model, x[:1])
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)

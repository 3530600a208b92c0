"""One model, and a file for each runtime."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.ao.quantization as tq
from torch import nn

from frontends import integer_layers, prepared, stubbed
from helpers import (
    SmallResNet,
    assert_mostly_same_codes,
    calibrated,
    constants,
    eager,
    emulator,
    export,
    images,
    integer_weights,
    operators,
    run_stock,
    tops,
)
from qonnx_core.targets.registry import TARGETS
from qonnx_models.mobilenet import mobilenet
from qonnx_models.research_pact import with_floor_pact
from qonnx_runtime import QonnxError
from qonnx_runtime._cli.main import main
from qonnx_torch import PACT, Rule, load_quantized, validate_parity


def full_range_qat():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)
    return prepared(stubbed(*layers), images(), qconfig=tq.get_default_qat_qconfig("qnnpack"))


def symmetric_qat():
    settings = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}
    both = tq.FakeQuantize.with_args(qscheme=torch.per_tensor_symmetric, **settings)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)
    return prepared(stubbed(*layers), images(), qconfig=tq.QConfig(both, both))


def with_pact(*arguments, **options):
    return nn.Sequential(nn.Conv2d(3, 8, 3), PACT(*arguments, **options), nn.Conv2d(8, 4, 1))


def chain():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.Hardswish()
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 20))


ALL = [name for name, target in TARGETS.items() if not target.needs_fixed_shapes]
MODELS = {
    "resnet": lambda: calibrated(SmallResNet(), images(16), target=ALL),
    "4 bits": lambda: calibrated(
        SmallResNet(), images(16), target=ALL, weight_bits=4, activation_bits=4
    ),
    "mobilenet": lambda: calibrated(
        nn.Sequential(nn.Conv2d(3, 1, 1), mobilenet()), images(16), target=ALL
    ),
    "chain": lambda: calibrated(chain(), images(16), target=ALL),
    "no zero": lambda: calibrated(with_pact(2, 1.0, low=-1.0), images(), target=ALL),
    "floor": lambda: calibrated(
        with_pact(5, 1.0, rounding="floor", low=-7 / 24), images(), target=ALL
    ),
    "own": lambda: with_floor_pact(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)), clip=1.0
    ),
}


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize("name", ["resnet", "floor"])
def test_one_quantized_model_serves_every_target(name, target, tmp_path):
    model, path = MODELS[name](), str(tmp_path / "m.onnx")
    export(model, images(), f=path, target=target)
    assert validate_parity(model, path, (images(3),)).ok
    assert main(["inspect", path, "--target", target]) == 0


def test_so_does_one_for_hardware_with_fixed_shapes():
    model = calibrated(SmallResNet(), images(16), target=list(TARGETS))
    assert all(export(model, images(), target=target).parity.ok for target in TARGETS)


@pytest.mark.parametrize("target", ["vnni", "arm"])
def test_targets_that_cannot_saturate_give_up_nothing(target):
    model = calibrated(SmallResNet(), images(16), target=target)
    assert set(tops(model).values()) == {255}
    for each in (model, full_range_qat()):
        proto = export(each, images(), target=target).model
        assert {
            (w.dtype.name, np.abs(w.astype(int)).max() > 120) for w in integer_weights(proto)
        } == {("int8", True)}
        assert integer_layers(proto) == len(integer_weights(proto))
    assert "uint8" in export(model, images()).summary


@pytest.mark.slow
def test_a_file_for_vnni_can_be_exported_without_it(tmp_path):
    script = """if True:
        import pathlib, sys
        from qonnx_core.formats import reference_file
        from qonnx_runtime._cli.arrays import read_arrays
        from qonnx_runtime._parity import engine, runners
        record = reference_file.from_arrays(read_arrays(pathlib.Path(sys.argv[2])), "")
        ways = [runners.Runners(assume_vnni=assume) for assume in (False, True)]
        print([engine.judge(sys.argv[1], record, way).ok for way in ways])
    """
    files = tmp_path / "m.onnx", tmp_path / "m.npz"
    export(full_range_qat(), images(), f=files[0], reference=files[1], target="vnni")
    assert (
        subprocess.check_output([*emulator(), sys.executable, "-c", script, *files])
        == b"[False, True]\n"
    )


@pytest.mark.parametrize(("bits", "blocked"), [(4, 1), (8, 0)])
def test_cuda_gets_a_dq_in_blocks_only_for_4_bits(bits, blocked):
    rule, x = Rule(mode="weight_only", weight_bits=bits, group_size=16), torch.randn(3, 40)
    model = calibrated(nn.Sequential(nn.Linear(40, 8)), x, rules={"0": rule}, target="cuda")
    proto, usual = (export(model, x, target=target).model for target in ("cuda", "onnxruntime"))
    assert operators(proto)["DequantizeLinear"] == blocked
    assert len(TARGETS["cuda"].violations(ir.from_proto(usual))) == 1 - blocked
    assert not any(a.dtype.kind == "f" and a.size >= 320 for a in constants(proto).values())
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-6)


def test_weights_in_groups_before_opset_21_and_for_tensorrt():
    rule, x = Rule(mode="weight_only", weight_bits=4, group_size=16), torch.randn(3, 40)
    model = calibrated(nn.Sequential(nn.Linear(40, 8)), x, rules={"0": rule})
    proto = export(model, x, opset_version=19).model
    assert (40 * 8) in [weight.size for weight in integer_weights(proto)]
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-6)
    with pytest.raises(QonnxError, match=r"weights in groups, as 0\.weight has"):
        export(model, x, target="tensorrt")


def test_cuda_gets_float_biases_and_no_integer_layer():
    model, x = calibrated(SmallResNet(), images(16), rules={"block.conv2": "precise"}), images()
    proto = export(model, x, target="cuda").model
    assert "ConvInteger" in operators(export(model, x).model)
    assert "ConvInteger" not in operators(proto)
    assert np.dtype(np.int32) not in {array.dtype for array in constants(proto).values()}
    assert_mostly_same_codes(proto, model, x)


@pytest.mark.parametrize("name", [*MODELS, "torch.ao"])
def test_tensorrt_gets_plain_symmetric_pairs(name):
    """Its documented rules, restated with nothing of ours."""
    model = symmetric_qat() if name == "torch.ao" else MODELS[name]()
    proto = export(model, images(), target="tensorrt").model
    numbers, makers = constants(proto), {node.output[0]: node for node in proto.graph.node}
    assert not proto.functions
    assert [(o.domain, o.version) for o in proto.opset_import] == [("", 20)]
    assert {array.dtype.name for array in numbers.values()} <= {"int8", "int64", "float32"}
    for node in proto.graph.node:
        if node.op_type == "DequantizeLinear":
            codes, scale, zero = node.input
            assert (numbers[scale] > 0).all()
            assert numbers[zero].dtype == np.int8
            assert not numbers[zero].any()
            if codes not in numbers:
                assert (makers[codes].op_type, makers[codes].input[1:]) == (
                    "QuantizeLinear",
                    [scale, zero],
                )
                assert numbers[scale].size == 1
        if node.op_type in ("Conv", "Gemm") and name in ("resnet", "mobilenet", "torch.ao"):
            assert [makers[operand].op_type for operand in node.input[:2]] == [
                "DequantizeLinear"
            ] * 2


_IN_OPENVINO = """
import json, sys, numpy, openvino
compiled = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
numpy.save(sys.argv[3], compiled(numpy.load(sys.argv[2]))[0])
layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
kinds = "Convolution", "FullyConnected"
layers = [info for info in layers if info["layerType"].astype(str) in kinds]
print(json.dumps([info["runtimePrecision"].astype(str) for info in layers]))
"""


@pytest.mark.parametrize(("name", "cpu"), [*((name, "ALL") for name in MODELS), ("chain", "AVX2")])
def test_openvino_runs_its_file(name, cpu, tmp_path):
    model, x, files = (
        MODELS[name](),
        images(16),
        [tmp_path / f for f in ("m.onnx", "x.npy", "y.npy")],
    )
    export(model, x, f=files[0], target="openvino")
    np.save(files[1], x.numpy())
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": cpu}
    printed = subprocess.check_output([sys.executable, "-c", _IN_OPENVINO, *files], env=environment)
    expected = eager(model, x)
    errors = np.abs(np.load(files[2]) - expected) / np.ptp(expected)
    if name in ("resnet", "4 bits", "mobilenet"):
        # OpenVINO does not round a convolution's result that goes into a sum.
        assert errors.max() < 0.01
    else:
        assert np.mean(errors > 1e-5) < 0.01
    if name not in ("floor", "own", "no zero"):
        assert set(json.loads(printed.splitlines()[-1])) <= {"u8", "i8"}


@pytest.mark.parametrize(
    ("build", "target", "message"),
    [
        (lambda: with_pact(8, 1.0), "tensorrt", "codes from 0 to 255.*7 bits"),
        (lambda: with_pact(4, [1.0] * 8), "tensorrt", "more than one scale"),
        (lambda: calibrated(SmallResNet(), images()), "tensorrt", 'quantize.*target="tensorrt"'),
        (SmallResNet, "tpu", "one of onnxruntime"),
        (lambda: with_pact(12, 1.0), "cuda", r"8 bits(.|\n)*its codes are uint16"),
        (lambda: with_pact(5, 1.0, low=-0.3), "openvino", "whole number of steps"),
        (full_range_qat, "openvino", "can saturate.*openvino-vnni"),
        (
            lambda: calibrated(SmallResNet(), images(), rules={"*": "dynamic"}),
            "tensorrt",
            r"(.|\n)*uint8",
        ),
    ],
)
def test_what_a_target_cannot_express_is_refused(build, target, message, tmp_path):
    with pytest.raises(QonnxError, match=message):
        export(build(), images(), f=tmp_path / "m.onnx", target=target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SmallResNet, {"target": ["arm", "cuda"], "activation_bits": 16}, "more than 8 bits"),
        (SmallResNet, {"target": "tensorrt", "rules": {"head": "dynamic"}}, "dynamic layer"),
        (
            SmallResNet,
            {"target": "tensorrt", "rules": {"stem": Rule(input_range=(0, 1))}},
            "input_range",
        ),
        (lambda: with_pact(8), {"target": "tensorrt"}, "Give it 7 bits"),
        (SmallResNet, {"target": []}, "Expected target"),
    ],
)
def test_quantize_refuses_before_any_training(model, options, message):
    with pytest.raises(QonnxError, match=message):
        calibrated(model(), images(), **options)


def test_training_and_checkpoints_keep_to_the_target():
    model, x = calibrated(SmallResNet(), images(16), target="tensorrt", learn_ranges=True), images()
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(3 * images()).square().mean().backward()
        optimizer.step()
    restored = load_quantized(SmallResNet(), model.state_dict()).eval()
    np.testing.assert_array_equal(eager(restored, x), eager(model.eval(), x))
    assert export(restored, x, target="tensorrt").parity.ok


def test_inspect_names_what_tensorrt_lacks(tmp_path, capsys):
    onnx.save(
        export(calibrated(SmallResNet(), images()), images()).model, path := tmp_path / "m.onnx"
    )
    assert main(["inspect", str(path), "--target", "tensorrt"]) == 1
    text = capsys.readouterr().out
    assert all(part in text for part in ("Only our rules", "codes are uint8", "codes are int32"))

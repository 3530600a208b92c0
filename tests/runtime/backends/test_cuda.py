"""`Session` on CUDA. Each test runs on the CPU's kernels, and on a GPU if there is one."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from helpers import SmallResNet, calibrated, export, images, run_stock, with_constant
from qdq import Qdq, adain, mobile_net, noise, silu, span_gate
from qonnx_core.formats.loading import load_model
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._backends.cuda import provider
from qonnx_runtime._backends.cuda.plan import rewrite_for_cuda
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_runtime._cli import gpu_layers
from qonnx_runtime._cli.main import main
from qonnx_runtime._stock import CPU
from qonnx_torch import PACT, HardSwish, validate_parity


def on(place, array):
    tensor = torch.from_numpy(array).to(place)
    tensor.marked = True
    return tensor


@pytest.mark.parametrize("seed", range(3))
def test_pointwise_graphs_give_the_cpus_bits(place, seed):
    g = Qdq(seed)
    x, gain, shift = (
        g.quantized(g.input(*shape)) for shape in ((2, 8, 50, 51), (2, 8, 1, 1), (8, 1, 1))
    )
    proto = g.model(span_gate(g, silu(g, adain(g, x, gain, shift)), x))
    inputs = noise(2, 8, 50, 51), noise(2, 8, 1, 1), noise(8, 1, 1)
    session = Session(proto, device="cuda")
    assert set(session.kernels.values()) == {
        "IntegerAddMul",
        "IntegerMulAdd",
        "QuantizeCodes",
        "Table",
    }
    assert not session.nodes_on_cpu
    np.testing.assert_array_equal(session.run(*inputs)[0], run_stock(proto, *inputs)[0])


def test_the_float_plan_is_equal_where_float_is_exact(place):
    proto, x = mobile_net(exact=True), noise(2, 3, 32, 32)
    session = Session(proto, device="cuda:0", cuda_plan="float")
    assert "IntegerConv" not in session.kernels.values()
    assert {"Table", "IntegerMul", "IntegerAddMul"} <= set(session.kernels.values())
    np.testing.assert_array_equal(session.run(x)[0], run_stock(proto, x)[0])


def test_the_float_plan_leaves_nothing_that_the_provider_lacks():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), HardSwish(), nn.Conv2d(16, 16, 3), nn.Softmax(1), PACT(4, 0.3),
        nn.Conv2d(16, 8, 1), nn.Softmax(1),
    )  # fmt: skip
    proto = export(calibrated(model, images()), images()).model
    assert "ConvInteger" in {node.op_type for node in proto.graph.node}
    graph = rewrite_for_cuda(load_model(proto), options_with_kernels(), [CPU], "float").model.graph
    assert {node.op_type for node in graph if node.domain} == {"Table", "PactCodes"}
    stock = {node.op_type for node in graph if not node.domain}
    assert stock <= {
        "Add",
        "Cast",
        "Conv",
        "DequantizeLinear",
        "Mul",
        "QuantizeLinear",
        "Softmax",
        "Sub",
    }
    assert not any(
        n.inputs[0].is_initializer() for n in graph if n.op_type in ("DequantizeLinear", "Cast")
    )


def test_tensors_go_in_and_out_without_a_copy_to_numpy(place):
    session, x = Session(mobile_net(), device="cuda"), noise(2, 3, 8, 8)
    (expected,) = session.run(x)
    (result,) = session.run(on(place, x))
    assert isinstance(result, ort.OrtValue)
    assert torch.from_dlpack(result).device.type == place
    np.testing.assert_array_equal(torch.from_dlpack(result).cpu(), expected)
    session.run_into([y := on(place, np.zeros_like(expected))], on(place, x))
    np.testing.assert_array_equal(y.cpu(), expected)
    with pytest.raises(QonnxError, match="got float64"):
        session.run(on(place, x.astype(float)))


def test_a_result_lets_its_input_go(place):
    x = on(place, noise(2, 3, 8, 8))
    storage = StorageWeakRef(x.untyped_storage())
    (result,) = Session(mobile_net(), device="cuda").run(x)
    del x
    assert storage.expired()
    assert result.numpy().any()


def test_parity_and_the_commands_take_the_device(place, tmp_path):
    model, x = calibrated(SmallResNet(), images(16)), images()
    path, reference = str(tmp_path / "m.onnx"), str(tmp_path / "m.npz")
    proto = export(model, x, f=path, reference=reference).model
    assert validate_parity(model, path, (images(),), device="cuda").ok
    name = next(t.name for t in proto.graph.initializer if "conv1" in t.name and "scale" in t.name)
    assert not validate_parity(
        model, with_constant(proto, name, lambda s: 1.5 * s), (x,), device="cuda"
    ).ok
    assert main(["verify", path, reference, "--device", "cuda"]) == 0


def test_bench_checks_and_times_each_layer(place, tmp_path, capsys, monkeypatch):
    onnx.save(mobile_net(), path := str(tmp_path / "m.onnx"))
    command = ["bench", path, "--device", "cuda", "--seconds", "0.1", "--shape", "v0=1x3x9x9"]
    assert main([*command, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["gpu_layers"]
    assert (len(rows), rows[0]["input"]) == (7, [1, 3, 9, 9])
    assert all(row["ours_ms"] * row["float32_ms"] * row["float16_ms"] > 0 for row in rows)
    run = gpu_layers.run_by_name
    monkeypatch.setattr(gpu_layers, "run_by_name", lambda *a: {"y": run(*a)["y0"] + 1})
    assert main(command) == 1
    assert "does not have the CPU's bits" in capsys.readouterr().out


def test_a_graph_needs_a_gpu():
    with pytest.raises(QonnxError, match="cuda_graph needs a GPU"):
        Session(mobile_net(), cuda_graph=True)


def test_nodes_left_on_the_cpu_are_reported(monkeypatch):
    class Placed:
        """A real session on the CPU, which claims to have the CUDA provider too."""

        def __init__(self, session):
            self.get_provider_graph_assignment_info = session.get_provider_graph_assignment_info

        def get_providers(self):
            return [provider.CUDA, CPU]

    g, report = Qdq(), provider.nodes_on_cpu
    proto = g.model(g.op("Reshape", x := g.input("n", "m"), g.op("Shape", g.op("Neg", x))))
    monkeypatch.setattr(provider, "cuda_providers", lambda gpu, given: [CPU])
    with pytest.raises(QonnxError, match="could not start its CUDA provider"):
        Session(proto, device="cuda")
    monkeypatch.setattr(provider, "nodes_on_cpu", lambda session: report(Placed(session)))
    with pytest.warns(UserWarning, match="runs v1, v3 on the CPU"):
        assert Session(proto, device="cuda").nodes_on_cpu == {
            "v1": "Neg",
            "v2": "Shape",
            "v3": "Reshape",
        }


@pytest.mark.parametrize("has_provider", [False, True])
def test_it_says_what_is_missing(has_provider, monkeypatch):
    monkeypatch.setattr(
        ort, "get_available_providers", lambda: [provider.CUDA] * has_provider + [CPU]
    )
    with pytest.raises(
        QonnxError, match=r"Cannot run on CUDA.*(no GPU|built without CUDA)"
    ) as error:
        Session(mobile_net(), device="cuda:999")
    assert ("onnxruntime-gpu" in str(error.value)) != has_provider


def test_tf32_is_off_unless_asked_for(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [provider.CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(provider, "cuda_obstacle", lambda gpu: "")
    assert provider.cuda_providers(1, None)[0] == (provider.CUDA, {"use_tf32": 0, "device_id": 1})
    assert provider.cuda_providers(0, [(provider.CUDA, {"use_tf32": 1})])[0][1]["use_tf32"] == 1
    with pytest.raises(QonnxError, match="providers to start with"):
        provider.cuda_providers(0, [CPU])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_a_model_on_the_gpu_quantizes_and_exports():
    model = SmallResNet().cuda()
    model.shift = torch.ones(3, 1, 1).cuda()
    model.register_forward_pre_hook(lambda self, args: (args[0] - self.shift,))
    qmodel = calibrated(model, x := images(16).cuda())
    assert export(qmodel, x).parity.ok
    assert all(parameter.is_cuda for parameter in qmodel.parameters())

"""`Session` in the real onnxruntime-gpu, on a mock of cudart. `.ci/check-cuda` sets that up.

Nothing here imports PyTorch, which would load the real cudart first.
"""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from mock_gpu import NETWORKS, MockGpu
from qdq import Qdq, mobile_net, noise
from qonnx_core.targets.registry import TARGETS
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._backends import library
from qonnx_runtime._backends.cuda.provider import CUDA
from qonnx_runtime._session import opening

FOLDER = os.environ.get("QONNX_MOCK_GPU")
pytestmark = pytest.mark.skipif(not FOLDER, reason="runs in .ci/check-cuda")


@pytest.fixture
def gpu(monkeypatch):
    mock = MockGpu(FOLDER)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    for module in (library, opening):
        monkeypatch.setattr(module, "library_path", lambda: str(mock.kernels))
    gc.collect()
    mock.cudart.cudaSetDevice(0)
    return mock


def run_stock(proto, x):
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {proto.graph.input[0].name: x})


def small_net():
    """Each node of its plan is ours, and so really runs."""
    g = Qdq()
    x = g.conv(g.quantized(g.input("n", 3, 20, 20)), 24, 3, 3, 3, pads=[1] * 4)
    x = g.quantized(g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    y = g.quantized(g.op("HardSwish", g.conv(x, 24, 1, 3, 3, group=24, pads=[1] * 4)))
    y = g.quantized(g.op("Add", g.conv(y, 24, 24, 1, 1), x))
    y = g.quantized(g.op("Flatten", g.quantized(g.op("GlobalAveragePool", y), 0.01)), 0.01)
    return g.model(g.layer("Gemm", y, 10, 24, transB=1))


def from_text(graph):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 22, "com.microsoft": 1]> {graph}'
    )


def counted_run(gpu, session, x):
    counters = ("copies_to_device", "copies_to_host", "foreign_kernels", "our_kernels")
    for counter in counters:
        gpu.take(counter)
    return session.run(x)[0], tuple(map(gpu.take, counters))


def test_a_small_net_gives_the_cpus_bits(gpu):
    proto, x = small_net(), noise(3, 3, 20, 20)
    session = Session(proto, device="cuda")
    y, counts = counted_run(gpu, session, x)
    np.testing.assert_array_equal(y, run_stock(proto, x)[0])
    assert counts == (1, 1, 0, len(session.kernels))


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_networks_copy_nothing_between_layers(gpu, name):
    if not (path := Path(FOLDER, f"{name}.onnx")).exists():
        pytest.skip(f"the hub did not give {name}")
    proto, x = onnx.load(path), noise(1, 3, 224, 224)
    session = Session(proto, device="cuda")
    y, (to_device, to_host, foreign, ours) = counted_run(gpu, session, x)
    assert (to_device, to_host, foreign, ours) == (1, 1, 0, len(session.kernels))
    layers = sum(
        node.op_type in ("Conv", "ConvInteger", "Gemm", "MatMulInteger")
        for node in proto.graph.node
    )
    assert sum("Conv" in k or "MatMul" in k for k in session.kernels.values()) == layers
    np.testing.assert_array_equal(y, run_stock(proto, x)[0])


def test_a_text_encoder_copies_nothing_between_layers(gpu):
    session = Session(f"{FOLDER}/minilm.onnx", device="cuda")
    assert [*session.kernels.values()].count("IntegerMatMulToFloat") == 37
    gpu.take("copies_to_host")
    session.run(*[np.ones((1, 32), np.int64)] * len(session.inputs))
    assert gpu.take("copies_to_host") == len(session.outputs)


def test_sixteen_bits_stay_on_the_gpu(gpu):
    g, grid = Qdq(), (np.float32(1e-4), np.uint16(30_000))
    words = g.op("QuantizeLinear", g.input(2, 8), *grid)
    assert not Session(g.model(g.op("DequantizeLinear", words, *grid)), device="cuda").nodes_on_cpu


@pytest.mark.filterwarnings("error")
def test_volumes_and_groups_pass_the_self_check(gpu):
    g = Qdq()
    x = g.conv(g.quantized(g.input(1, 4, 5, 6, 7)), 12, 2, 3, 3, 3, group=2)
    x = g.conv(g.conv(x, 12, 4, 1, 3, 3, group=3), 8, 12, 3, 1, 1)
    session = Session(g.model(x), device="cuda")
    assert {*session.kernels.values()} == {"QuantizeCodes", "StackFrames", "IntegerConv"}
    assert counted_run(gpu, session, noise(1, 4, 5, 6, 7))[1][:2] == (1, 1)


def test_a_dynamic_layers_grid_stays_on_the_gpu(gpu):
    g, x = Qdq(), noise(2, 3, 40, 40)
    y = g.input(*x.shape)
    for op_type, sizes, options in (
        ("ConvInteger", (5, 3, 3, 3), {"pads": [1] * 4}),
        ("MatMulInteger", (40, 9), {}),
    ):
        codes, scale, zero = g.dynamic_codes(y)
        sums = g.op(op_type, codes, g.random.integers(-64, 64, sizes, np.int8), zero, **options)
        y = g.op("Mul", g.op("Cast", sums, to=1), scale)
    session = Session(proto := g.model(y), device="cuda", cuda_graph=True)
    for each in (x, x + 3):
        np.testing.assert_array_equal(session.run(each)[0], run_stock(proto, each)[0])
    assert counted_run(gpu, Session(proto, device="cuda"), x)[1][:3] == (1, 1, 0)


def test_a_blockwise_layer_rounds_its_input(gpu):
    g, x = Qdq(), noise(5, 64)
    codes, scale = g.random.integers(0, 256, (24, 2, 16), np.uint8), noise(24, 2)
    sizes = {"K": 64, "N": 24, "bits": 4, "block_size": 32, "accuracy_level": 4}
    proto = g.model(g.op("MatMulNBits", g.input(5, 64), codes, scale, **sizes))
    proto.graph.node[0].domain = "com.microsoft"
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    y, counts = counted_run(gpu, Session(proto, device="cuda"), x)
    assert counts == (1, 1, 0, 1)
    np.testing.assert_allclose(y, run_stock(proto, x)[0], rtol=1e-5, atol=1e-4)


def test_a_run_is_replayed_as_one_graph(gpu):
    session = Session(proto := small_net(), device="cuda", cuda_graph=True)
    xs = noise(4, 2, 3, 20, 20)
    results = [session.run(xs[0])[0]]
    gpu.take("graph_launches")
    results += [session.run(xs[1])[0]]
    (on_gpu,) = session.run(ort.OrtValue.ortvalue_from_numpy(xs[2], "cuda", 0))
    session.run_into([into := np.empty_like(results[0])], xs[3])
    assert (gpu.take("graph_launches"), on_gpu.device_name()) == (3, "cuda")
    for y, x in zip([*results, on_gpu.numpy(), into], xs, strict=True):
        np.testing.assert_array_equal(y, run_stock(proto, x)[0])
    with pytest.raises(QonnxError, match=r"shapes of the first run.*\[2, 3, 20, 20\]"):
        session.run(noise(1, 3, 20, 20))


def test_what_a_graph_would_freeze_is_refused(gpu):
    proto = from_text("g (float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    with pytest.raises(QonnxError, match=r"The CPU reads s\b.*Leave out cuda_graph"):
        Session(proto, device="cuda", cuda_graph=True)


def test_a_graph_takes_an_input_that_nothing_reads(gpu):
    proto, x = small_net(), noise(1, 3, 20, 20)
    (expected,) = run_stock(proto, x)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("unused", 7, [2]))
    session = Session(proto, device="cuda", cuda_graph=True)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(x, np.arange(2))[0], expected)


@pytest.mark.parametrize(
    "node",
    [
        "Det(r)",
        """If(c) <then_branch = a () => (float t) { t = ReduceMax<keepdims = 0>(r) },
            else_branch = b () => (float e) { e = ReduceMin<keepdims = 0>(r) }>""",
    ],
    ids=["on the CPU", "branch"],
)
def test_a_node_that_no_graph_holds_is_refused(gpu, node):
    proto = from_text(
        f"g (float[2, 2] x, bool c) => (float y) {{ r = Relu(x) d = {node} y = Relu(d) }}"
    )
    with pytest.raises(QonnxError, match=r"cannot hold this model.*Leave out cuda_graph"):
        Session(proto, device="cuda", cuda_graph=True)
    assert Session(proto, device="cuda").outputs


def test_a_gpu_that_computes_wrongly_is_refused(gpu, monkeypatch):
    monkeypatch.setenv("QONNX_EMULATE_FAULT", "1")
    with pytest.raises(QonnxError, match=r"differ from the CPU's.*cuda_plan='float'"):
        Session(small_net(), device="cuda")
    assert not Session(small_net(), device="cuda", cuda_plan="float").nodes_on_cpu


def test_another_gpu_leaves_the_current_one_alone(gpu):
    session = Session(small_net(), device="cuda:1")
    assert gpu.current_device() == 0
    gpu.take("kernels_on_wrong_device")
    (y,) = session.run(x := noise(1, 3, 20, 20))
    session.run_into([np.empty_like(y)], x)
    assert (gpu.current_device(), gpu.take("kernels_on_wrong_device")) == (0, 0)
    del session
    gc.collect()
    assert gpu.current_device() == 0


def test_naming_the_provider_is_enough(gpu):
    assert "IntegerConv" in Session(small_net(), providers=[CUDA]).kernels.values()


def test_a_result_stays_on_the_gpu(gpu):
    proto, array = small_net(), noise(2, 3, 20, 20)
    x = ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
    (y,) = Session(proto, device="cuda").run(x)
    assert y.device_name() == "cuda"
    np.testing.assert_array_equal(y.numpy(), run_stock(proto, array)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_stays_as_it_is(gpu, dtype):
    proto = from_text(f"""g (float[4, 8] x, {dtype}[8, 8] w) => ({dtype}[4, 8] y)
        <float s = {{0.1}}, uint8 z = {{128}}> {{
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
            h = Cast<to = {getattr(onnx.TensorProto, dtype.upper())}>(d)
            r = Relu(h) m = MatMul(r, w) y = com.microsoft.FastGelu(m)
        }}""")
    session = Session(proto, device="cuda")
    assert session.kernels
    nodes = [
        n for p in session._session.get_provider_graph_assignment_info() for n in p.get_nodes()
    ]
    assert [node.op_type for node in nodes].count("Cast") == 1
    assert not session.nodes_on_cpu


@pytest.mark.parametrize("dtype", [ir.DataType.UINT4, ir.DataType.UINT8, ir.DataType.INT8])
def test_the_cuda_targets_rule_for_blocks_is_the_providers(gpu, dtype):
    g = Qdq()
    codes, zeros = (np.ones(shape, dtype.numpy()) for shape in ((32, 8), (2, 8)))
    weight = g.op("DequantizeLinear", codes, g.input(2, 8), zeros, axis=0, block_size=16)
    proto = g.model(weight)
    session = ort.InferenceSession(
        proto.SerializeToString(), providers=[CUDA], enable_fallback=False
    )
    is_refused = TARGETS["cuda"].violations(ir.from_proto(proto))
    with pytest.raises(Exception, match="Unsupported") if is_refused else contextlib.nullcontext():
        session.run(None, {"v0": noise(2, 8)})


def test_a_missing_cudnn_is_named(gpu):
    session = Session(mobile_net(), device="cuda", cuda_plan="float")
    with pytest.raises(QonnxError, match="needs cuDNN"):
        session.run(noise(1, 3, 8, 8))

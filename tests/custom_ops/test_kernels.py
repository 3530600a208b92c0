"""Each instruction set against stock onnxruntime or NumPy, bit for bit."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from bare_kernel import bare_kernel
from helpers import export, force_instruction_set, run_stock
from instruction_sets import EVERY, or_skipped
from kernel_cases import ALL, cases_of
from kernel_cases.case import SIZES, SPECIAL, Case
from kernel_cases.transformers import TRANSFORMER
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._backends.library import cpu_support
from qonnx_torch import PACT, HardSigmoid, HardSwish


@pytest.fixture(autouse=True, params=or_skipped(EVERY))
def instruction_set(request, monkeypatch):
    force_instruction_set(request.param, monkeypatch)


LAYERS = {
    "sigmoid": (HardSigmoid, "HardSigmoid", (-1,)),
    "swish": (HardSwish, "HardSwish", (-1,)),
    "floor": (lambda: PACT(4, 2.3, rounding="floor", low=-0.7), "Pact", (-1,)),
    "signed": (lambda: PACT(8, 2.3, signed=True), "Pact", (-1,)),
    "16 bits": (lambda: PACT(16, 2.3), "Pact", (-1,)),
    "channels first": (lambda: PACT(3, [1.0, 2.0, 3.0], True), "Pact", (-1, 3, 5)),
    "channels last": (lambda: PACT(3, torch.rand(19) + 1, True, axis=-1), "Pact", (-1, 19)),
}


@functools.cache
def exported(name):
    layer, _, shape = LAYERS[name]
    return export(layer(), torch.randn(2, *shape[1:])).model


@pytest.mark.parametrize("name", LAYERS)
def test_float_kernels_equal_their_function_bodies(name):
    _, kernel, shape = LAYERS[name]
    session, generator = Session(exported(name), threads=2), np.random.default_rng(0)
    assert list(session.kernels.values()) == [kernel]
    for size in SIZES:
        x = 3 * generator.standard_normal((size // len(shape) ** 2, *shape[1:]), np.float32)
        x.flat[: len(SPECIAL)] = SPECIAL[: x.size]
        Case(kernel, [x], run_stock(exported(name), x)[0]).check(session.run(x)[0])


@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize("target", ["uint8", "int8"])
def test_hard_sigmoid_on_codes_from_another_tool(source, target):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g ({source}[n] x) => ({target}[n] y)
        <float a = {{0.04}}, {source} b = {{99}}, float c = {{0.004}}, {target} d = {{3}}> {{
            real = DequantizeLinear(x, a, b)
            gated = HardSigmoid(real)
            y = QuantizeLinear(gated, c, d)
        }}""")
    session = Session(proto, threads=2)
    assert list(session.kernels.values()) == ["Table"]
    for size in SIZES:
        x = np.random.default_rng(size).integers(0, 256, size, np.uint8).view(source)
        np.testing.assert_array_equal(session.run(x)[0], run_stock(proto, x)[0], strict=True)


cached_cases = functools.cache(cases_of)


@pytest.mark.parametrize("family", ALL + TRANSFORMER, ids=lambda family: family.__name__)
def test_kernels_equal_the_reference(family):
    for case in cached_cases(family):
        case.check(bare_kernel(case))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("PactCodes", {"top": 300.0}, "top must be"),
        ("PactCodes", {"top": None}, "top"),
        ("PactCodes", {"axis": 5}, "axis is out of range"),
        ("PactCodes", {"axis": 0}, "one for each channel"),
        ("IntegerMul", {"mul_y_scale": 0.0}, "scales must be finite"),
        ("IntegerAdd", {"add_a_zero": 256}, "add_a_zero must be from 0 to 255"),
        ("IntegerAdd", {1: np.zeros(2, np.uint8)}, "do not broadcast"),
        ("IntegerAdd", {2: np.zeros(255, np.uint8)}, "256 entries"),
        ("IntegerConv", {"strides": [0, 1]}, "strides must be from 1"),
        ("IntegerConv", {"pads": [1]}, "pads must have 4 values"),
        ("IntegerConv", {"group": 7}, "group must be"),
        ("IntegerConv", {"dilations": [99, 1]}, "smaller than the kernel"),
        ("IntegerConv", {0: np.zeros((1, 9, 9, 2), np.uint8)}, "channels do not match"),
        ("IntegerConv", {2: np.ones(1, np.float32)}, "one value for each channel"),
        ("ImageMean", {0: np.zeros(3, np.uint8)}, "4 axes"),
        ("ScaledCodes", {1: np.ones(36, np.float32)}, "one factor for each place"),
        ("Linear", {"widths": [63]}, "add up to the channels"),
        ("Linear", {0: np.zeros((2, 36), np.uint8)}, "does not match the weights"),
        ("Linear", {9: np.zeros(63, np.float32)}, "a value for each channel"),
        ("Normalize", {0: np.zeros(36, np.float32)}, "one gain for each place"),
        ("Attention", {"k_axes": [0, 1, 3, 2]}, "and then 3"),
        ("Attention", {"repeats": 5}, "do not broadcast"),
        ("BlockLinear", {"block": 17}, "power of two"),
        ("CachedAttention", {4: np.int64([999])}, "no room"),
        ("CachedAttention", {"slot": 2}, "a slot of whole chunks"),
    ],
)
def test_a_malformed_node_is_an_error_and_no_crash(op, change, message):
    cases = (case for family in ALL + TRANSFORMER for case in cached_cases(family) if case.op == op)
    case = next(case for case in cases if case.inputs[0].ndim > 2 and case.inputs[0].shape[-1] > 8)
    inputs = [change.get(place, x) for place, x in enumerate(case.inputs)]
    changed = (case.attributes | change).items()
    attributes = {k: v for k, v in changed if isinstance(k, str) and v is not None}
    with pytest.raises(Exception, match=message):
        bare_kernel(Case(op, inputs, case.expected, attributes))


def test_the_library_reports_this_cpus_features():
    flags, support = set(Path("/proc/cpuinfo").read_text().split()), cpu_support()
    assert support.runnable[0] == "portable"
    assert set(support.runnable) <= set(EVERY)
    assert ("avx2" in support.runnable) == ({"avx2", "fma"} <= flags)
    assert ("avx512vnni" in support.runnable) == ("avx512_vnni" in flags)
    name = support.instruction_set
    assert support.has_vnni == (
        "vnni" in name or (name in ("avx512vbmi", "amx") and "avx512_vnni" in flags)
    )
    assert support.is_tuned == (name not in ("portable", "neon"))


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("QONNX_ISA", "mmx")
    with pytest.raises(QonnxError, match="QONNX_ISA"):
        Session(exported("sigmoid"))

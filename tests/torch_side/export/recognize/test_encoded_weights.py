"""Weights in blocks, in FP8, from codebooks, or in a stored form of the model's own."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, constants, eager, export, operators, rounded, run_stock, with_constant
from qonnx_core.scheme.decoding import evaluate, stored_bytes
from qonnx_runtime import QonnxError, Session
from qonnx_torch import as_deployed, validate_parity
from qonnx_torch._export.recognize.weights.encodings import recover_encoding, repeats_values

NORMAL_FLOATS = torch.distributions.Normal(0, 1).icdf(torch.linspace(0.04, 0.97, 16))
NORMAL_FLOATS /= NORMAL_FLOATS.abs().max()
FP4 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])


def affine(w, bits=4, whole_zero=True):
    low, high = w.amin(-1, True).clamp(max=0), w.amax(-1, True).clamp(min=0)
    scale = ((high - low) / (2**bits - 1)).clamp(min=1e-8)
    zero = (-low / scale).round() if whole_zero else -low / scale
    return ((w / scale + zero).round().clamp(0, 2**bits - 1) - zero) * scale


def from_table(w, table):
    scale = w.abs().amax(-1, True) / table.abs().max()
    signs = w.gather(-1, w.abs().argmax(-1, True)).sign()
    return table[((w * signs / scale)[..., None] - table).abs().argmin(-1)] * scale


def float8(w, dtype=torch.float8_e4m3fn, margin=1.0):
    scale = w.abs().amax(-1, True) * margin / torch.finfo(dtype).max
    return (w / scale).to(dtype).float() * scale


def blocks(quantize, w, size):
    return torch.cat([quantize(part) for part in w.split(size, -1)], -1)


def flat(quantize, w, size):
    return quantize(w.reshape(-1, size)).reshape(w.shape)


# The weight, its description, and the most bits that it may take for each value.
RECOVERED = {
    "int4": (lambda w: blocks(affine, w, 32), "uint4 in blocks of 32", 5.2),
    "short last block": (lambda w: blocks(affine, w, 128), "uint4 in blocks of 128", 4.4),
    "int8": (lambda w: blocks(lambda x: affine(x, 8), w, 16), "uint8 in blocks of 16", 10.6),
    "down the columns": (lambda w: blocks(affine, w.T, 16).T, "uint4 in blocks of 16", 6.3),
    "across rows": (lambda w: flat(affine, w, 128), "uint4 in blocks of 128", 4.4),
    "float zero": (
        lambda w: blocks(lambda x: affine(x, 3, False), w, 64),
        "uint4 in blocks of 64",
        5.1,
    ),
    "float16": (lambda w: blocks(affine, w, 32).half().float(), "uint4 in blocks of 32", 5.2),
    "bfloat16": (lambda w: blocks(affine, w, 64).bfloat16().float(), "uint4 in blocks of 64", 4.7),
    "pruned": (
        lambda w: blocks(affine, w * (w > 0), 32) * (w[:, :1] > 0),
        "uint4 in blocks of 32",
        5.2,
    ),
    "convolution": (
        lambda w: blocks(affine, w.view(16, 3, 3, 64), 32).movedim(3, 1),
        "uint4 in blocks of 32",
        5.2,
    ),
    "fp8": (lambda w: flat(lambda x: float8(x, margin=1.3), w, w.numel()), "float8e4m3fn", 8.1),
    "fp8 rows": (float8, "float8e4m3fn for each channel", 8.3),
    "fp8 blocks": (lambda w: blocks(float8, w, 64), "float8e4m3fn in blocks of 64", 8.7),
    "fp4": (lambda w: blocks(lambda x: from_table(x, FP4), w, 16), "in blocks of 16", 6.2),
    "nf4": (
        lambda w: flat(lambda x: from_table(x, NORMAL_FLOATS), w, 64),
        "codebook of 16 in blocks of 64",
        4.6,
    ),
    "k-means": (lambda w: torch.randn(40)[torch.randint(40, w.shape)], "codebook of 40", 8.2),
    "k-means rows": (
        lambda w: w[:, :8].gather(1, torch.randint(8, w.shape)),
        "codebook of 8 for each",
        5.4,
    ),
}


@pytest.mark.parametrize("name", RECOVERED)
def test_recovery_from_values_alone(name):
    quantize, description, bits = RECOVERED[name]
    weight = quantize(torch.randn(48, 192) * torch.rand(48, 1)).contiguous().numpy()
    assert repeats_values(weight)
    found = recover_encoding(weight)
    assert description in found.description
    assert 8 * stored_bytes(found.decoding) / weight.size <= bits
    np.testing.assert_allclose(evaluate(found.decoding), weight, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 8), (4, 64), (64, 48), (16, 8, 3, 3)])
def test_float_weights_fit_nothing(shape, dtype):
    weight = torch.randn(shape).to(dtype).float().numpy()
    assert not repeats_values(weight)
    assert recover_encoding(weight) is None


def test_one_value_off_its_grid_is_not_rounded_away():
    weight = blocks(affine, torch.randn(48, 192), 32).numpy()
    weight[40, 100] += 1e-4
    found = recover_encoding(weight)
    assert found is None or abs(evaluate(found.decoding) - weight).max() < 1e-5


def stored_bits(proto, count):
    tensors = [tensor for tensor in proto.graph.initializer if np.prod(tensor.dims) > 8]
    return 8 * sum(len(tensor.raw_data) for tensor in tensors) / count


def assert_exports_small(model, bits, shape=(128,), **options):
    result = export(model, torch.randn(2, *shape), **options)
    x = torch.randn(5, *shape)
    expected = eager(model, x)
    for y in (run_stock(result.model, x)[0], Session(result.model).run(x.numpy())[0]):
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert stored_bits(result.model, 128 * 64) <= bits
    return result


def gptq(reordered):
    def forward(m, x):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32).view(1, 8, 1)
        codes = ((m.words.unsqueeze(1) >> shifts) & 15).reshape(128, 64)
        return x @ ((codes - m.zeros[m.groups]) * m.scales[m.groups])

    groups = torch.arange(128, dtype=torch.int32) // 32
    return Lambda(
        forward,
        words=torch.randint(-(2**31), 2**31, (16, 64), dtype=torch.int32),
        zeros=torch.randint(4, 12, (4, 64), dtype=torch.int32),
        scales=torch.rand(4, 64) / 50 + 0.01,
        groups=groups[torch.randperm(128)] if reordered else groups,
    )


@pytest.mark.parametrize("shape", [(128,), (3, 128)])
@pytest.mark.parametrize("reordered", [False, True])
def test_packed_words_become_a_blocked_dq(reordered, shape):
    result = assert_exports_small(gptq(reordered), 5.7, shape, strict=True)
    assert operators(result.model)["DequantizeLinear"] == 1
    assert ("uint4 in blocks of 32, reordered" in result.summary) == reordered


def linear(weight):
    return Lambda(lambda m, x: F.linear(x, m.weight), weight=weight)


@pytest.mark.parametrize(
    "options",
    [{"opset_version": 17}, {"opset_version": 19}, {"target": "openvino"}, {"target": "cuda"}],
)
@pytest.mark.slow
def test_older_opsets_and_other_targets(options):
    w = torch.randn(64, 128)
    a, b = blocks(affine, w[:32, :120], 32), float8(w[32:, :120])
    model = Lambda(lambda m, x: F.linear(x, m.a) + F.linear(x, m.b), a=a, b=b)
    # Before opset 21 a code takes a byte, and before 19 FP8 needs a table as well.
    bits = {17: 9.5, 19: 8.6}.get(options.get("opset_version"), 6.8)
    assert_exports_small(model, bits, (120,), **options)


@pytest.mark.slow
def test_a_target_that_cannot_decode_gets_floats_and_says_so():
    result = assert_exports_small(gptq(False), 32, target="tensorrt")
    assert "stored as float32 since tensorrt" in result.summary
    assert_exports_small(linear(float8(torch.randn(64, 128))), 8.4, target="tensorrt")


def test_a_scale_for_each_input_channel_needs_no_correction():
    assert_exports_small(linear(affine(torch.randn(128, 64), whole_zero=False).T.contiguous()), 5.6)


def test_exact_gives_the_last_bit():
    weight = blocks(lambda w: affine(w, whole_zero=False), torch.randn(64, 128), 32)
    proto = export(linear(weight), torch.randn(2, 128), exact=True).model
    np.testing.assert_array_equal(run_stock(proto, torch.eye(128))[0], weight.T)


def own_forms():
    def small(*shape, end=16):
        return torch.randint(end, shape, dtype=torch.uint8)

    def strided(m):
        weight = ((m.codes.float() - m.zero) * m.scale).reshape(64, 128)
        return m.latent + (weight - m.latent).detach()

    def with_columns(m):
        weight = m.codes * m.rows * m.columns
        weight[:, 3:5] = m.kept
        return weight

    def scaled():
        return {"codes": small(64, 128), "rows": torch.rand(64, 1), "columns": torch.rand(128)}

    sparse = torch.randn(64, 128) * (torch.rand(64, 128) < 0.01)
    return {
        "float columns": (with_columns, scaled() | {"kept": torch.randn(64, 2)}, 5.8),
        "dense and sparse": (
            lambda m: m.codes * m.rows + m.sparse,
            scaled() | {"sparse": sparse},
            5.2,
        ),
        "vector quantization": (
            lambda m: m.books[m.codes.long()].sum(2).flatten(1),
            {"books": torch.randn(32, 8), "codes": small(64, 16, 2, end=32)},
            3.1,
        ),
        "strided groups": (
            strided,
            {
                "codes": small(32, 256),
                "zero": torch.rand(256) * 15,
                "scale": torch.rand(256) + 0.5,
                "latent": torch.randn(64, 128),
            },
            6.1,
        ),
        "two scales": (
            lambda m: m.codes * m.rows * m.columns,
            {"codes": small(64, 128), "rows": torch.rand(64, 1), "columns": torch.rand(128)},
            4.8,
        ),
        "low-rank correction": (
            lambda m: m.codes * 0.1 + m.up @ m.down,
            {"codes": small(64, 128), "up": torch.randn(64, 2), "down": torch.randn(2, 128)},
            5.6,
        ),
        "half scales": (
            lambda m: (m.codes * m.rows * m.columns).float(),
            {
                "codes": small(64, 128),
                "rows": torch.rand(64, 1).half(),
                "columns": torch.rand(128).half(),
            },
            4.5,
        ),
    }


@pytest.mark.parametrize("name", own_forms())
def test_without_a_grid_the_stored_form_is_kept_and_listed(name):
    decode, tensors, bits = own_forms()[name]
    model = Lambda(lambda m, x: F.linear(x, decode(m)), **tensors)
    summary = assert_exports_small(model, bits).summary
    assert "the model's own stored form" in summary
    assert "in float" in summary


@pytest.mark.slow
def test_experts_and_recurrent_layers():
    def forward(m, x):
        experts = (m.codes * m.scales).flatten(2)
        return m.gru(x)[0] @ experts[x[:, 0, :2].argmax(1)]

    gru, codes = (
        nn.GRU(32, 32, batch_first=True),
        torch.randint(16, (2, 32, 2, 16), dtype=torch.uint8),
    )
    for weight in (gru.weight_ih_l0, gru.weight_hh_l0):
        weight.data = blocks(affine, weight.data, 16)
    model = Lambda(forward, gru=gru, codes=codes, scales=torch.rand(2, 32, 2, 1))
    assert_exports_small(model, 7.4, (3, 32), strict=True)


def test_a_tied_embedding_is_stored_once():
    table = blocks(affine, torch.randn(64, 128), 32)
    model = Lambda(lambda m, x: F.linear(F.embedding(x, m.table), m.table), table=table)
    proto, x = export(model, torch.randint(64, (2, 3))).model, torch.randint(64, (4, 3))
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-4)
    assert stored_bits(proto, table.numel()) < 5.2


@pytest.mark.parametrize("quantize", [lambda w: blocks(affine, w, 16), float8])
@pytest.mark.slow
def test_between_integer_quantizers(quantize):
    conv = nn.Conv2d(32, 8, 1)
    conv.weight.data = quantize(conv.weight.detach().flatten(1))[..., None, None]
    model = Lambda(lambda m, x: rounded(m.conv(rounded(x, 0.03)).relu(), 0.01), conv=conv)
    proto, x = export(model, torch.randn(2, 32, 4, 4)).model, torch.randn(5, 32, 4, 4)
    assert np.mean(run_stock(proto, x)[0] != eager(model, x)) < 0.005


def test_parity_checks_codes_scales_and_order_even_on_zeros():
    model, zeros = gptq(True), torch.zeros(2, 128)
    proto = export(model, zeros).model
    assert validate_parity(model, proto, (zeros,)).ok
    for role in ("codes", "scale", "zero_point", "order"):
        edited = with_constant(proto, f"weight.{role}", lambda a: a[::-1])
        (row,) = [row for row in validate_parity(model, edited, (zeros,)).layers if not row.ok]
        assert row.name == "weight"
    model.scales[2, 7] *= 1.001
    assert not validate_parity(model, proto, (zeros,)).ok


def test_no_quantizer_is_only_said_where_it_is_true():
    with pytest.warns(UserWarning, match="The model has no quantizer"):
        export(nn.Linear(128, 8), torch.randn(2, 128))
    scrambled = blocks(affine, torch.randn(64, 128), 32).flatten()[torch.randperm(64 * 128)]
    for model in (linear(scrambled.view(64, 128)), Lambda(lambda _, x: x - x % 0.25)):
        with pytest.warns(UserWarning, match="recognized no quantizer.*may be quantized"):
            export(model, torch.randn(2, 128))


def fake_float8(x, dtype, scale=0.01):
    largest = torch.finfo(dtype).max
    return (x / scale).clamp(-largest, largest).to(dtype).float() * scale


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_an_fp8_activation_is_one_q_and_dq_with_pytorchs_bits(name):
    model = Lambda(lambda _, x: fake_float8(x, getattr(torch, name)))
    proto = export(model, torch.randn(4)).model
    assert operators(proto) == {"QuantizeLinear": 1, "DequantizeLinear": 1}
    assert getattr(ml_dtypes, name) in [array.dtype for array in constants(proto).values()]
    levels = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    levels = levels[levels.isfinite()].sort().values
    ties = (levels[1:] + levels[:-1]) / 2 * 0.01
    x = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), 9 * levels])
    np.testing.assert_array_equal(run_stock(proto, x)[0], eager(model, x))


@pytest.mark.slow
def test_fp8_layers_survive_the_optimizer_and_parity_sees_their_scales():
    def forward(m, x):
        x = fake_float8(x, torch.float8_e4m3fn, m.scale)
        x = m.first(x).relu().to(torch.float8_e4m3fn).flatten(1).float()
        return fake_float8(m.second(x), torch.float8_e5m2)

    model = Lambda(forward, first=nn.Conv2d(8, 8, 3), second=nn.Linear(32, 4), scale=0.01)
    model.first.weight.data = flat(float8, model.first.weight.data, 72)
    proto, x = export(model, torch.randn(2, 8, 4, 4)).model, torch.randn(50, 8, 4, 4)
    assert np.mean(run_stock(proto, x)[0] != eager(model, x)) < 0.02
    assert onnx.TensorProto.FLOAT8E4M3FN in [t.data_type for t in proto.graph.initializer if t.dims]
    assert validate_parity(model, proto, (x,)).ok
    assert np.mean(eager(as_deployed(model, (x,)), x) != run_stock(proto, x)[0]) < 0.02
    model.scale = 0.0101
    assert not validate_parity(model, proto, (x,)).ok
    with pytest.raises(QonnxError, match="FP8, which opset 18 lacks"):
        export(model, x, opset_version=18)


def test_a_product_of_fp8_tensors():
    def forward(m, x):
        codes = (x / m.scale).to(torch.float8_e4m3fn)
        return torch._scaled_mm(codes, m.codes.t(), m.scale, m.scale, out_dtype=torch.float32)

    codes = (50 * torch.randn(64, 128)).to(torch.float8_e4m3fn)
    assert_exports_small(Lambda(forward, codes=codes, scale=torch.tensor(0.02)), 8.1)

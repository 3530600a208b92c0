"""Linear layers whose inputs are rounded in blocks, as the model runs."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import (
    calibrated,
    eager,
    export,
    needs_tuned_kernels,
    operators,
    relative_error,
    run_stock,
    with_constant,
)
from qonnx_runtime import QonnxError, Session, quantize_onnx
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule, calibrate, export_quantized, load_quantized, quantize, validate_parity
from tiny_transformers import gpt2, llama, prompts


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.GELU()))).eval()


def test_massive_values_choose_it(capsys):
    model, (*batches, other) = llama(), prompts(5)
    qmodel = quantize(model, batches)
    assert "15 blockwise layers" in capsys.readouterr().out
    static = quantize(model, batches, rules={nn.Linear: "static"}, min_sqnr=0, verbose=False)
    exact, ours, ruined = (each(**other).logits[:, 1:] for each in (model, qmodel, static))
    assert relative_error(ours, exact) < relative_error(ruined, exact) / 3


def test_without_them_ranges_stay_static(capsys):
    quantize(mlp(64, 64, 8), [torch.randn(64, 64)])
    assert "blockwise" not in capsys.readouterr().out


def test_a_rule_for_one_layer_outlasts_the_choice(capsys):
    rules = {"lm_head": Rule(activation_bits=12), "*.0.mlp.up_proj": "float"}
    quantize(llama(), prompts(), rules=rules, min_sqnr=0)
    assert "13 blockwise layers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("widths", "shape", "bits", "group", "options"),
    [
        ((64, 96, 10), (5,), 4, 32, {}),
        ((70, 33, 7), (2, 3), 8, 16, {}),
        ((40, 130, 3), (2, 1, 3), 3, 128, {"opset_version": 17}),
        ((20, 300, 5), (), 6, 256, {}),
    ],
)
@pytest.mark.every_case
def test_a_plain_session_runs_what_was_simulated(widths, shape, bits, group, options):
    x = torch.randn(*shape, widths[0]) * torch.logspace(-2, 2, widths[0])
    rules = {"*": Rule(weight_bits=bits, group_size=group)}
    qmodel = calibrated(mlp(*widths), x, rules=rules)
    result = export(qmodel, x, **options)
    assert operators(result.model)["MatMulNBits"] == 2
    assert "2 of 2 run in integers" in result.summary
    assert [row.kind for row in result.parity.layers].count("rounding") == 2
    np.testing.assert_allclose(run_stock(result.model, x)[0], eager(qmodel, x), atol=1e-4)
    unrounded = calibrated(mlp(*widths), x, rules=rules | {nn.Linear: "weight_only"})
    assert "MatMulNBits" not in operators(export(unrounded, x).model)


def test_parity_sees_a_changed_scale_and_an_input_left_in_float():
    x = torch.randn(9, 64)
    qmodel = calibrated(mlp(64, 64, 8), x, rules={"*": "blockwise"})
    proto = export(qmodel, x).model
    product = next(node for node in proto.graph.node if node.op_type == "MatMulNBits")
    assert not validate_parity(
        qmodel, with_constant(proto, product.input[2], lambda s: s * 1.01), (x,)
    ).ok
    next(each for each in product.attribute if each.name == "accuracy_level").i = 1
    assert not validate_parity(qmodel, proto, (x,)).ok


@pytest.mark.parametrize("options", [{"exact": True}, {"target": "cuda"}])
def test_without_the_operator_it_is_spelled_out(options):
    x = torch.randn(2, 3, 40)
    qmodel = calibrated(mlp(40, 64, 8), x, rules={"*": Rule(weight_bits=4, group_size=32)})
    proto = export(qmodel, x, **options).model
    assert {node.domain for node in proto.graph.node} == {""}
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(qmodel, x), atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.every_case
def test_a_tied_head_is_stored_once(bits, tmp_path):
    batches, rules = prompts(), {"*": Rule(weight_bits=bits, group_size=32)}
    qmodel = quantize(gpt2(n_embd=48, vocab_size=1000), batches, rules=rules, verbose=False)
    files = [str(tmp_path / name) for name in ("model.onnx", "reference.npz")]
    proto = export_quantized(qmodel, f=files[0], reference=files[1], verbose=False).model
    tables = [
        list(each.dims)
        for each in proto.graph.initializer
        if each.dims[:1] == [1000] and each.dims[1:]
    ]
    assert sorted(tables)[-2:] == [[1000, 2], [1000, 2, 4 * bits]]
    assert tables.count([1000, 2]) == sum(len(dims) == 3 for dims in tables) == 1
    assert main(["verify", *files]) == 0


def test_it_is_stored_trained_and_calibrated_again():
    x, model = torch.randn(40, 64), mlp(64, 64, 8)
    qmodel = calibrated(model, x, rules={"*": Rule(weight_bits=4, group_size=32)})
    expected = qmodel(x)
    assert torch.equal(load_quantized(model, qmodel.state_dict())(x), expected)
    calibrate(qmodel, [x], verbose=False)
    assert torch.equal(qmodel(x), expected)
    qmodel.train()(x).square().sum().backward()
    assert qmodel[0].weight.grad.abs().min() > 0


@pytest.mark.parametrize(
    ("rule", "target", "cause"),
    [
        (Rule(mode="blockwise", group_size=24), "onnxruntime", "group_size among"),
        ("blockwise", "openvino", 'no "blockwise" layers'),
    ],
)
@pytest.mark.every_case
def test_what_has_no_kernel_is_refused(rule, target, cause):
    with pytest.raises(QonnxError, match=cause):
        calibrated(mlp(48, 8), torch.randn(4, 48), rules={"*": rule}, target=target)


@needs_tuned_kernels
@pytest.mark.filterwarnings("ignore:The model has no quantizer")
def test_a_float_file_gets_it_too(tmp_path):
    model, batches = llama(), prompts()
    onnx.save(export_quantized(model, batches[0], verbose=False).model, path := tmp_path / "f.onnx")
    feeds = [{name: x.numpy() for name, x in batch.items()} for batch in batches]
    result = quantize_onnx(path, feeds, verbose=False)
    assert operators(result.model)["MatMulNBits"] == 15
    session = Session(result.model, same_bits=False)
    assert "BlockLinear" in session.kernels.values()
    actual, exact = torch.from_numpy(session.run(feeds[0])[0]), model(**batches[0]).logits
    assert relative_error(actual, exact) < 0.05


def test_rows_of_padding_are_no_reason_for_blocks():
    x = torch.randn(4, 49, 64)
    x[:, 4:] = 0
    qmodel = quantize(nn.Sequential(nn.Linear(64, 64)), [x], verbose=False)
    assert "0.qonnx_linear_input_range" in qmodel.state_dict()

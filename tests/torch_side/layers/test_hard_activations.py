import pytest
import torch

from qonnx_torch import HardSigmoid, HardSwish

FORMULAS = {
    HardSigmoid: lambda x: (x + 3).clamp(0, 6) / 6,
    HardSwish: lambda x: x * (x + 3).clamp(0, 6) / 6,
}


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_and_gradients_follow_the_formula(kind, dtype):
    x = (4 * torch.randn(1000)).to(dtype)
    x = x[x.abs() != 3].requires_grad_()
    wide = x.detach().float().requires_grad_()
    actual, expected = kind()(x), FORMULAS[kind](wide)
    (actual.sum() + expected.sum()).backward()
    assert torch.equal(actual, expected.to(dtype))
    torch.testing.assert_close(x.grad, wide.grad.to(dtype))


@pytest.mark.parametrize("kind", FORMULAS)
def test_compile_under_autocast(kind):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), kind()), 4 * torch.randn(9, 4)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(compiled, model(x))
    assert compiled.dtype == torch.bfloat16

"""What libraries do to PyTorch, each in a few lines: operators, subclasses, and flags."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import (
    Lambda,
    assert_mostly_same_codes,
    assert_same_floats,
    export,
    integer_weights,
    operators,
    run_stock,
)
from qonnx_runtime import QonnxError


def snapped(x):
    return (x * 32).round().clamp(-128, 127) / 32


def through_numpy(x):
    return torch.from_numpy(np.round(x.numpy() * 32) / 32)


snap = torch.library.custom_op(
    "vendor_test::snap", snapped, mutates_args=(), schema="(Tensor x) -> Tensor"
)
snap.register_fake(torch.empty_like)
opaque = torch.library.custom_op(
    "vendor_test::opaque", through_numpy, mutates_args=(), schema="(Tensor x) -> Tensor"
)
opaque.register_fake(torch.empty_like)

LIBRARY = torch.library.Library("vendor_test", "FRAGMENT")
LIBRARY.define("nested(Tensor x, *, float gain=1.0) -> Tensor")
LIBRARY.impl("nested", lambda x, gain=1.0: snap(x * gain), "CPU")
LIBRARY.define("nested.twice(Tensor x, Tensor y) -> (Tensor, Tensor)")
LIBRARY.impl("nested.twice", lambda x, y: (snap(x), y + 1), "CompositeExplicitAutograd")
LIBRARY.define("snap_(Tensor(a!) x) -> Tensor(a!)")
LIBRARY.impl("snap_", lambda x: x.copy_(snapped(x)), "CPU")
LIBRARY.define("product(Tensor x, Tensor codes, float clip) -> Tensor")
LIBRARY.impl(
    "product",
    lambda x, codes, clip: torch.from_numpy(x.numpy().clip(-clip, clip) @ codes.numpy().T / 64),
    "CPU",
)
vendor = torch.ops.vendor_test


def assert_quantizes(model, count=1):
    proto = export(model, torch.randn(2, 16)).model
    assert operators(proto)["QuantizeLinear"] == count
    assert_same_floats(proto, model, torch.randn(5, 16))
    return proto


@pytest.mark.parametrize(
    "call",
    [snap, lambda x: vendor.nested(x, gain=2.0), lambda x: vendor.nested(x, x)[0], vendor.snap_],
    ids=["custom_op", "nested", "overloaded", "in_place"],
)
def test_a_registered_operator_is_traced_through(call):
    assert_quantizes(Lambda(lambda _, x: call(x)))


def test_an_operator_in_numpy_is_refused_at_its_line():
    with pytest.raises(QonnxError, match=r"test_library_code.py.*NumPy.*declare_grid"):
        export(Lambda(lambda _, x: opaque(x)), torch.randn(2, 16))


def test_a_compiled_product_gives_up_its_weights_only_if_it_is_linear():
    codes = torch.randint(-127, 128, (8, 16), dtype=torch.int8)
    model = Lambda(lambda m, x: vendor.product(x, m.codes, m.clip), codes=codes, clip=math.inf)
    proto = assert_quantizes(model, count=0)
    assert [weight.size for weight in integer_weights(proto)] == [128]
    model.clip = 6.0
    with pytest.raises(QonnxError, match="NumPy"):
        export(model, torch.randn(2, 16))


def test_code_that_asks_if_it_is_exported_takes_its_usual_path():
    assert_quantizes(
        Lambda(lambda _, x: opaque(x) if torch.compiler.is_exporting() else snapped(x))
    )
    assert torch.compiler.is_exporting() is False


def test_code_that_only_skips_a_check_is_told_that_it_is_exported():
    def forward(_, x):
        if not torch.compiler.is_exporting() and x.isnan().any():
            raise ValueError
        return snapped(x)

    assert_quantizes(Lambda(forward))


def test_a_quantizer_that_hides_from_compilers_is_found():
    assert_quantizes(Lambda(lambda _, x: x + 0 if torch.compiler.is_compiling() else snapped(x)))


class Codes(torch.Tensor):
    """A wrapper with few operators, and no `clone`, `dequantize` or `__tensor_flatten__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, x, scale):
        return cls((x / scale).round().clamp(-128, 127).to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return cls(func(args[0].codes), args[0].scale)
        return func(
            *(a.codes * a.scale if isinstance(a, cls) else a for a in args), **(kwargs or {})
        )


def test_wrapper_tensors_as_weight_activation_and_output():
    layer = nn.Linear(16, 8)
    layer.weight = nn.Parameter(Codes.of(layer.weight.detach(), 0.002), requires_grad=False)
    model = Lambda(lambda m, x: Codes.of(m.layer(Codes.of(x, 0.03)), 0.02), layer=layer)
    proto, x = export(model, torch.randn(2, 16)).model, torch.randn(50, 16)
    assert operators(proto)["QuantizeLinear"] == 2
    assert len(integer_weights(proto)) == 1
    assert_mostly_same_codes(proto, Lambda(lambda _, x: model(x) * 1), x)


class Lazy(torch.Tensor):
    """Holds floats, and quantizes both operands of a linear layer."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return func(*(snapped(x.as_subclass(torch.Tensor)) for x in args))
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("subclassed", ["weight", "input"])
def test_subclasses_that_override_functions(subclassed):
    def forward(m, x):
        if subclassed == "weight":
            return F.linear(x, m.weight.as_subclass(Lazy))
        return F.linear(x.as_subclass(Lazy).relu(), m.weight).as_subclass(Lazy) * 2

    model = Lambda(forward, weight=torch.randn(8, 16))
    assert len(integer_weights(assert_quantizes(model))) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda s, n: (s - s * n**-0.5).detach() + s * n**-0.5,
        lambda s, n: (s - (t := s * (1 / math.sqrt(n)))).detach() + t,
        lambda s, n: s.detach() + ((t := s / torch.tensor(n).sqrt()) - t.data),
        lambda s, n: s * (g := 1 / n**0.5) + (s * (1 - g)).detach(),
    ],
)
def test_the_step_of_lsq_is_constant_at_any_batch(step):
    def forward(m, x):
        s = step(m.step, x.numel() * 7)
        return (x / s).clamp(-8, 7).round() * s

    assert_quantizes(Lambda(forward, step=nn.Parameter(torch.tensor(0.3))))


def test_a_step_that_really_follows_the_batch_is_not_constant():
    def forward(m, x):
        s = (m.step - m.step / x.numel()).detach() + 8 * m.step / x.numel()
        return (x / s).clamp(-8, 7).round() * s

    model, x = Lambda(forward, step=nn.Parameter(torch.tensor(0.3))), torch.randn(9, 16)
    proto = export(model, torch.randn(2, 16)).model
    np.testing.assert_allclose(run_stock(proto, x)[0], model(x).detach(), atol=1e-6)


def test_a_layer_with_a_compute_dtype_is_widened_with_a_warning():
    def forward(m, x):
        weight = (m.codes * m.meta["scale"]).to(m.compute_dtype)
        return F.linear(x.to(m.compute_dtype), weight).to(x.dtype)

    codes, scale = torch.randint(-99, 99, (8, 16), dtype=torch.int8), torch.rand(8, 1).bfloat16()
    model = Lambda(forward, codes=codes, meta={"scale": scale}, compute_dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="bfloat16, but the file computes in float32"):
        proto = export(model, x := torch.randn(2, 16)).model
    np.testing.assert_allclose(run_stock(proto, x)[0], x @ (codes * scale.float()).T, atol=1e-3)
    assert model.compute_dtype == model.meta["scale"].dtype == torch.bfloat16

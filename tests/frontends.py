"""Put small models through PyTorch's own quantization flows."""

import contextlib

import numpy as np
import torch
import torch.ao.nn.intrinsic as nni
import torch.ao.nn.intrinsic.qat as nniqat
import torch.ao.nn.qat as nnqat
import torch.ao.quantization as tq
from torch import nn

from helpers import eager, optimized_operators, run_stock

INTEGER_LAYERS = {
    *("QLinearConv", "QGemm", "QLinearMatMul"),
    *("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"),
}


def integer_layers(proto):
    return sum(n for name, n in optimized_operators(proto).items() if name in INTEGER_LAYERS)


@contextlib.contextmanager
def engine(name):
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, name
    try:
        yield
    finally:
        torch.backends.quantized.engine = before


def stubbed(*layers):
    return nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub())


def warmed(model, *args):
    with torch.no_grad():
        for _ in range(25):
            model.train()(*args)
    return model.eval()


def prepared(model, *args, qconfig=None, fuse=()):
    """For QAT, with its observers frozen."""
    model = tq.fuse_modules_qat(model.train(), list(fuse)) if fuse else model.train()
    model.qconfig = qconfig or tq.get_default_qat_qconfig("fbgemm")
    mapping = {**tq.get_default_qat_module_mappings(), nni.ConvReLU1d: nniqat.ConvReLU1d}
    mapping[nn.Conv1d] = nnqat.Conv1d
    return warmed(tq.prepare_qat(model, mapping), *args).apply(tq.disable_observer)


def converted(model, *args, qconfig=None, fuse=()):
    """Weights and activations each have one scale, and 7 bits so that PyTorch cannot saturate."""
    model = warmed(model, *args)
    model = tq.fuse_modules(model, list(fuse)) if fuse else model
    model.qconfig = qconfig or tq.default_qconfig
    model = tq.prepare(model)
    model(*args)
    return tq.convert(model)


def through_pt2e(model, x, *, qat=False, convert=True, **options):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    model = torch.export.export(model.train(qat), (x,), dynamic_shapes=shapes).module()
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=qat, **options)
    prepare = quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e
    model = prepare(model, xnnpack.XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        model(x)
    return pt2e.move_exported_model_to_eval(quantize_pt2e.convert_pt2e(model)) if convert else model


def assert_like_pytorch(proto, model, *args, share=0.01):
    """At most `share` of the outputs differ, and those by about a step of 7 bits."""
    expected = eager(model, *args)
    assert len(np.unique(expected)) > 8
    errors = np.abs(run_stock(proto, *args)[0] - expected) / np.ptp(expected)
    assert np.mean(errors > 1e-4) <= share
    assert errors.max() < 0.1

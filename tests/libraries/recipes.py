"""How each quantization library is used, as its own documentation has it."""

import torch
from torch import nn


def perceptron():
    return nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 64)).eval(), (256,)


def convolutions():
    layers = nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 3)
    return nn.Sequential(*layers).eval(), (16, 6, 6)


def modelopt(model, x, config):
    from modelopt.torch import quantization

    return quantization.quantize(model, getattr(quantization, config), lambda m: m(x))


def quanto(model, x, weights, activations=None, frozen=True):
    from optimum import quanto

    quanto.quantize(model, weights=weights, activations=activations)
    if activations:
        with torch.no_grad(), quanto.Calibration():
            model(x)
    if frozen:
        quanto.freeze(model)
    return model


def _with_linears(model, convert):
    return nn.Sequential(*(convert(m) if isinstance(m, nn.Linear) else m for m in model)).eval()


def bitsandbytes(model, x, kind, fused=True, compute_dtype=torch.float32):
    import bitsandbytes

    def convert(linear):
        sizes = linear.in_features, linear.out_features
        if kind == "int8":
            layer = bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
        else:
            layer = bitsandbytes.nn.Linear4bit(*sizes, quant_type=kind, compute_dtype=compute_dtype)
            # On a CPU with AVX-512 BF16 it takes a fused kernel, and on any other it does not.
            layer.support_avx512bf16_for_cpu &= fused
        layer.load_state_dict(linear.state_dict())
        return layer.to("cpu")

    return _with_linears(model, convert)


def hqq(model, x, **options):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    config = BaseQuantizeConfig(**options)
    return _with_linears(
        model, lambda m: HQQLinear(m, config, compute_dtype=torch.float32, device="cpu")
    )


def quark(model, x, weight, activation=None, **options):
    from quark.torch import ModelQuantizer
    from quark.torch.quantization.config import config

    def spec(name, **options):
        return name and getattr(config, name)(is_dynamic=False, **options).to_quantization_spec()

    layer = config.QLayerConfig(weight=spec(weight, **options), input_tensors=spec(activation))
    quantizer = ModelQuantizer(config.QConfig(global_quant_config=layer))
    return quantizer.quantize_model(model, torch.utils.data.DataLoader(x, batch_size=len(x)))


def aimet(model, x, weight_bits):
    from aimet_torch import QuantizationSimModel

    simulation = QuantizationSimModel(model, x, default_param_bw=weight_bits)
    simulation.compute_encodings(lambda m: m(x))
    return simulation.model


def mct(model, x):
    from model_compression_toolkit import ptq

    return ptq.pytorch_post_training_quantization(model, lambda: iter([[x]]))[0]


def torchao(model, x, config, **options):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, config)(**options))
    return model


def torchao_qat(model, x):
    from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer

    return Int8DynActInt4WeightQATQuantizer(groupsize=32).prepare(model).eval()

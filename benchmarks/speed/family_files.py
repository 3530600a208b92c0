"""For 33 kinds of network at full depth: the float file, ours, and those of three other tools."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.export.families import FAMILIES, warmed_up
from benchmarks.without_data import Tagger
from qonnx_torch import export_quantized, quantize

# A model, and its input for a seed.
Network = tuple[nn.Module, Callable[[int], Tensor]]


def image_network(name: str, is_large: bool) -> Network:
    family = FAMILIES[name]
    if is_large:
        family = family.at(112 if family.frames else 320 if family.is_detector else 224)
    return warmed_up(family.build(), family), partial(family.inputs, 1)


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def speech_encoder(is_large: bool) -> Network:
    """wav2vec2-base with its head for letters, on four seconds or on one."""
    model = peers.Logits(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()))
    return model, partial(noise, (1, 64_000 if is_large else 16_000))


def vocoder(is_large: bool) -> Network:
    """HiFi-GAN."""
    config = transformers.SpeechT5HifiGanConfig(initializer_range=0.03)
    return transformers.SpeechT5HifiGan(config), partial(noise, (1, 64 if is_large else 16, 80))


def tagger(is_large: bool) -> Network:
    shape = (1, 128 if is_large else 16)
    return Tagger(), lambda seed: torch.tensor(np.random.default_rng(seed).integers(0, 5000, shape))


NETWORKS: dict[str, Callable[[bool], Network]] = {
    **{name: partial(image_network, name) for name in FAMILIES},
    "speech": speech_encoder,
    "vocoder": vocoder,
    "tagger": tagger,
}


def by_nncf(plain: Path, path: Path, inputs: list[np.ndarray]) -> None:
    """As QDQ, which onnxruntime and OpenVINO both run."""
    import nncf
    import onnx

    nncf.set_log_level(logging.ERROR)
    model = onnx.load(plain)
    has_attention = any(node.op_type == "Softmax" for node in model.graph.node)
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    data = nncf.Dataset([{"x": x} for x in inputs])
    options = {"subset_size": len(inputs), "model_type": kind}
    onnx.save(nncf.quantize(model, data, preset=nncf.QuantizationPreset.MIXED, **options), path)


def make_files(name: str, is_large: bool, folder: Path) -> None:
    """A file that another tool fails to make is left out. The input comes last, as x.npy."""
    torch.manual_seed(0)
    model, draw = NETWORKS[name](is_large)
    model, batches, plain = model.eval(), [draw(1), draw(2)], folder / "float.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(model, (batches[0],), plain, input_names=["x"], dynamo=False)
    # On random weights, what `quantize` does for accuracy would only measure their chaos.
    quick = {"min_sqnr": 0, "rounding": "nearest", "verbose": False}
    qmodel = quantize(model, batches, **quick)
    export_quantized(qmodel, (batches[0],), folder / "ours.onnx", dynamic_shapes={}, verbose=False)
    inputs = [x.numpy() for x in batches]
    for tool, make in {
        "static": partial(peers.usual_file, feeds=[{"x": x} for x in inputs]),
        "dynamic": quantize_dynamic,
        "nncf": partial(by_nncf, inputs=inputs),
    }.items():
        try:
            make(plain, folder / f"{tool}.onnx")
        except Exception as error:
            print(f"  {name}: no {tool} file: {type(error).__name__}", flush=True)
    np.save(folder / "x.npy", draw(3).numpy())

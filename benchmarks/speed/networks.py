"""The files that the speed benchmarks run: float, ours, and onnxruntime.quantization's."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks import peers
from qonnx_models import resnet18, span
from qonnx_models.photos import crops, patches
from qonnx_torch import export_quantized, quantize


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    # From a batch size and a seed.
    batch: Callable[[int, int], Tensor]


class Logits(nn.Module):
    """The peers want tensors in and out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).logits


def _untrained(name: str) -> nn.Module:
    """Speed does not depend on the weights, as long as the activations are alive."""
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model(crops(8, seed=0))
    return model


def _distilbert() -> nn.Module:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name))


def _tokens(count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).integers(1000, 20000, (count, 128)))


NETWORKS = {
    "mobilenet": Network(lambda: _untrained("mobilenet_v3_large"), crops),
    "efficientnet": Network(lambda: _untrained("efficientnet_b0"), crops),
    "resnet18": Network(resnet18.pretrained, crops),
    "span": Network(span.Span, lambda count, seed: patches(count, seed, 128)),
    "distilbert": Network(_distilbert, _tokens),
}


def files(name: str, folder: Path) -> dict[str, Path]:
    """Those that `folder` lacks are made."""
    paths = {kind: folder / f"{name}.{kind}.onnx" for kind in ("float", "ours", "onnxruntime")}
    if all(path.exists() for path in paths.values()):
        return paths
    torch.manual_seed(0)
    model = NETWORKS[name].build().eval()
    batches = [NETWORKS[name].batch(2, seed) for seed in range(4)]
    export_quantized(
        quantize(model, batches, verbose=False), (batches[0],), paths["ours"], verbose=False
    )
    peers.float_file(model, batches[0], paths["float"])
    peers.usual_file(paths["float"], paths["onnxruntime"], [{"x": x.numpy()} for x in batches])
    return paths

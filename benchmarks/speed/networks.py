"""The networks of the speed suite, and their files: float, ours, and the peers'."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.accuracy.cifar import ResNet20
from benchmarks.export.yolo import Yolo
from qonnx_models import resnet18, span
from qonnx_models.photos import crops, patches
from qonnx_torch import export_quantized, quantize


class Network(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    # From a batch size and a seed.
    batch: Callable[[int, int], Tensor] = crops


class UNet(nn.Module):
    """Four levels from 32 channels on, with transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.down = nn.ModuleList(map(self._block, [3, *widths], [*widths, 512]))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(widths))
        self.up = nn.ModuleList(self._block(2 * n, n) for n in reversed(widths))
        self.head = nn.Conv2d(32, 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layer = torchvision.ops.Conv2dNormActivation
        return nn.Sequential(layer(inputs, outputs), layer(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def _untrained(title: str, build: str | Callable[[], nn.Module], size: int = 224) -> Network:
    """Speed hardly depends on the weights, as long as the activations are alive."""

    def alive() -> nn.Module:
        model = torchvision.models.get_model(build) if isinstance(build, str) else build()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None
        with torch.no_grad():
            model(crops(4, 0, size))
        return model

    return Network(title, alive, functools.partial(crops, size=size))


NETWORKS = {
    "mobilenet_v2": _untrained("MobileNetV2", "mobilenet_v2"),
    "mobilenet_v3": _untrained("MobileNetV3-Large", "mobilenet_v3_large"),
    "efficientnet": _untrained("EfficientNet-B0", "efficientnet_b0"),
    "shufflenet": _untrained("ShuffleNetV2", "shufflenet_v2_x1_0"),
    "regnet": _untrained("RegNetX-400MF", "regnet_x_400mf"),
    "densenet": _untrained("DenseNet-121", "densenet121"),
    "resnet18": Network("ResNet-18", resnet18.pretrained),
    "resnet20": _untrained("ResNet-20", ResNet20, 32),
    "convnext": _untrained("ConvNeXt-T", "convnext_tiny"),
    "unet": _untrained("U-Net", UNet, 256),
    "yolo": _untrained("YOLOv5n's layout", Yolo, 640),
    "span": Network("SPAN", span.Span, functools.partial(patches, size=128)),
}


@functools.lru_cache(1)
def _model(name: str) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    return NETWORKS[name].build().eval(), [NETWORKS[name].batch(2, seed) for seed in range(2)]


def our_file(name: str, folder: Path, bits: int = 8) -> Path:
    """An untrained network amplifies any noise, so mixed precision would distort the timing."""
    if not (path := folder / f"{name}.ours{bits}.onnx").exists():
        model, batches = _model(name)
        options = {"weight_bits": bits, "activation_bits": bits, "min_sqnr": 0}
        qmodel = quantize(model, batches, rounding="nearest", verbose=False, **options)
        export_quantized(qmodel, (batches[0],), path, verbose=False)
    return path


def files(name: str, folder: Path) -> dict[str, Path]:
    """Those that `folder` lacks are made."""
    plain, theirs = (folder / f"{name}.{kind}.onnx" for kind in ("float", "onnxruntime"))
    if not theirs.exists():
        model, batches = _model(name)
        peers.float_file(model, batches[0], plain)
        peers.usual_file(plain, theirs, [{"x": x.numpy()} for x in batches])
    return {"float": plain, "ours": our_file(name, folder), "onnxruntime": theirs}

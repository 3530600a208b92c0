"""One model from each of 30 families through `quantize`, export and parity at a second size.

python -m benchmarks.export.families [--quick] [--time] [NAME ...]

The weights are random, and repeated blocks are left out. `--time` also compares each export, check
included, with `torch.onnx.export` on the float model. `--quick` skips what `quantize` does for
accuracy alone, which takes long on random weights and leaves fewer layers to export in integers.
"""

import argparse
import re
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_models.photos import crops
from qonnx_torch import export_quantized, quantize, validate_parity

BATCH = {0: "batch"}
IMAGE = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class Family:
    build: partial[nn.Module]
    size: int = 64
    axes: dict[int, str] | None = None
    frames: int = 0
    is_detector: bool = False

    def inputs(self, count: int, seed: int, size: int = 0) -> Tensor:
        x = crops(1 if self.is_detector else count, seed, size or self.size)
        steps = [x.roll(time, -1) for time in range(self.frames)]
        return torch.stack(steps, 2) if steps else x

    def at(self, size: int) -> "Family":
        sizes = {"img_size", "min_size", "max_size"} & self.build.keywords.keys()
        return replace(self, build=partial(self.build, **dict.fromkeys(sizes, size)), size=size)


def from_timm(name: str, size: int = 64, axes: dict[int, str] = BATCH, **options: Any) -> Family:
    return Family(partial(timm.create_model, name, num_classes=10, **options), size, axes)


def from_torchvision(
    name: str, axes: dict[int, str] = BATCH, frames: int = 0, **options: Any
) -> Family:
    build = partial(torchvision.models.get_model, name, num_classes=10, **options)
    return Family(build, 32 if frames else 64, axes, frames)


def detector(name: str, size: int = 96, **options: Any) -> Family:
    """They loop over the batch, which fixes it. The number of boxes varies instead."""
    build = partial(torchvision.models.get_model, name, num_classes=4, weights_backbone=None)
    return Family(partial(build, **options), size, is_detector=True)


SMALL = {"min_size": 96, "max_size": 96}
FAMILIES = {
    "resnet": from_timm("resnet18", axes=IMAGE),
    "res2net": from_timm("res2net50_14w_8s"),
    "resnest": from_timm("resnest14d"),
    "regnet": from_timm("regnety_002"),
    "mobilenetv3": from_timm("mobilenetv3_small_050"),
    "mobileone": from_timm("mobileone_s0"),
    "efficientnet": from_timm("tf_efficientnet_lite0"),
    "ghostnet": from_timm("ghostnet_050"),
    "convnext": from_timm("convnextv2_atto", axes=IMAGE),
    "nfnet": from_timm("nf_regnet_b0"),
    "dla": from_timm("dla46_c"),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64),
    "levit": from_timm("levit_128s", img_size=64),
    "mobilevit": from_timm("mobilevit_xxs"),
    "efficientvit": from_timm("efficientvit_b0"),
    "poolformer": from_timm("poolformer_s12"),
    "pvt": from_timm("pvt_v2_b0"),
    "mixer": from_timm("gmlp_ti16_224", img_size=64),
    "edgenext": from_timm("edgenext_xx_small"),
    "xcit": from_timm("xcit_nano_12_p16_224", img_size=64),
    "swin": from_torchvision("swin_t"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1", IMAGE),
    "googlenet": from_torchvision("googlenet", aux_logits=False, init_weights=False),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", IMAGE, weights_backbone=None),
    "deeplab": from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "video_resnet": from_torchvision("r2plus1d_18", frames=4),
    "ssdlite": detector("ssdlite320_mobilenet_v3_large", topk_candidates=50),
    "retinanet": detector("retinanet_resnet50_fpn", score_thresh=0.0101, **SMALL),
    "faster_rcnn": detector("fasterrcnn_mobilenet_v3_large_320_fpn", **SMALL),
}


def without_repeats(model: nn.Module) -> nn.Module:
    """Of equal blocks in a row keep one, or two where windows shift in turns."""

    def form(block: nn.Module) -> str:
        return re.sub(r"p=[\d.]+", "", repr(block)) + str(getattr(block, "shift_size", ""))

    for name, blocks in list(model.named_modules()):
        if isinstance(blocks, nn.Sequential) or (
            isinstance(blocks, nn.ModuleList) and name.endswith("blocks")
        ):
            forms = list(map(form, blocks))
            for index in reversed(range(1, len(blocks))):
                is_block = len(list(blocks[index].parameters())) > 2
                if (
                    is_block
                    and forms[index] == forms[index - 1]
                    and not ("Swin" in forms[index] and index == 1)
                ):
                    del blocks[index]
    return model


def warmed_up(model: nn.Module, family: Family) -> nn.Module:
    """With fresh statistics in BatchNorm, a deep model's outputs vanish or explode."""
    for module in model.eval().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
            if module.weight is not None:
                # Some start as zero, which would switch their branch off.
                module.weight.data.fill_(1.0)
        elif isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    with torch.no_grad():
        model(torch.cat([family.inputs(4, seed) for seed in range(2)]))
    return model.eval()


@torch.no_grad()
def output_sqnr(model: nn.Module, qmodel: nn.Module, x: Tensor) -> float:
    exact, rounded = (tree_leaves(each(x))[0] for each in (model, qmodel))
    return sqnr(rounded.numpy(), exact.numpy())


def measure(name: str, targets: Targets, is_timed: bool, is_quick: bool) -> None:
    torch.manual_seed(0)
    family = FAMILIES[name]
    model, x = warmed_up(without_repeats(family.build()), family), family.inputs(2, 0)
    options = {"min_sqnr": 0, "rounding": "nearest", "smoothing": False} if is_quick else {}
    qmodel = quantize(model, [family.inputs(4, 1)], verbose=False, **options)
    shapes = (family.axes,) if family.axes else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        start = time.perf_counter()
        result = export_quantized(qmodel, (x,), dynamic_shapes=shapes, verbose=False)
        ours = time.perf_counter() - start
    other = family.inputs(3, 2, family.size + 32 * (family.axes == IMAGE))
    report = validate_parity(qmodel, result.model, (other,))
    targets.at_least(f"{name}: parity holds at a second size", report.ok, 1)
    if not family.is_detector:
        targets.note(f"{name}: SQNR against float, dB", output_sqnr(model, qmodel, other))
    for line in [*(str(each.message) for each in caught), *([] if report.ok else [str(report)])]:
        print(f"  {line}")
    if is_timed:
        start = time.perf_counter()
        try:
            torch.onnx.export(model, (x,), dynamic_shapes=shapes or None, verbose=False)
        except torch.onnx.OnnxExporterError:
            targets.note(f"{name}: seconds; torch.onnx.export fails on the float model", ours)
        else:
            ratio = ours / (time.perf_counter() - start)
            targets.at_most(f"{name}: {ours:.1f} s, against torch.onnx.export", ratio, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--quick", action="store_true")
    arguments, targets = parser.parse_args(), Targets()
    if arguments.time:
        # Neither side should pay for the imports.
        layer, x = nn.Conv2d(3, 4, 1).eval(), crops(2, 0, 8)
        export_quantized(quantize(layer, [x], verbose=False), (x,), verbose=False)
        torch.onnx.export(layer, (x,), verbose=False)
    for name in arguments.names or FAMILIES:
        try:
            measure(name, targets, arguments.time, arguments.quick)
        except Exception as error:
            targets.at_least(f"{name}: exports", 0, 1)
            print(f"  {type(error).__name__}: {error}", flush=True)
    targets.finish()


if __name__ == "__main__":
    main()

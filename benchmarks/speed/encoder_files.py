"""The files that `encoders` runs: float, ours, `quantize_dynamic`'s and NNCF's.

Ours are calibrated on few inputs and rounded to nearest, which gives the graph of the defaults.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from onnxruntime import quantization
from torch import Tensor, nn

from qonnx_models.photos import crops
from qonnx_torch import export_quantized, quantize

Feeds = dict[str, np.ndarray]


class TextEncoder(nn.Module):
    """The peers want tensors in and out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class ImageEncoder(TextEncoder):
    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values)[0]


def _tokens(batch: int, length: int, seed: int) -> Feeds:
    """Each row after the first ends in some padding."""
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64)}


def _images(batch: int, _: int, seed: int) -> Feeds:
    return {"pixel_values": crops(batch, seed).numpy()}


class Encoder(NamedTuple):
    kind: type
    checkpoint: str
    wrapper: type[nn.Module]
    # From a batch size, a length and a seed.
    feeds: Callable[[int, int, int], Feeds]
    # The batch sizes and lengths that are timed.
    sizes: tuple[tuple[int, int], ...]


ENCODERS = {
    "distilbert": Encoder(
        transformers.AutoModelForSequenceClassification,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        TextEncoder,
        _tokens,
        ((1, 128), (8, 32)),
    ),
    "minilm": Encoder(
        transformers.AutoModel,
        "sentence-transformers/all-MiniLM-L6-v2",
        TextEncoder,
        _tokens,
        ((1, 128), (8, 32)),
    ),
    "vit": Encoder(
        transformers.AutoModelForImageClassification,
        "google/vit-base-patch16-224",
        ImageEncoder,
        _images,
        ((1, 197),),
    ),
}


def files(name: str, folder: Path) -> dict[str, Path]:
    """Those that `folder` lacks are made."""
    paths = {
        kind: folder / f"{name}.{kind}.onnx" for kind in ("ours", "attention", "float", "dynamic")
    }
    paths["nncf"] = folder / f"{name}.nncf.xml"
    encoder = ENCODERS[name]
    samples = [encoder.feeds(2, 48, seed) for seed in range(2)]
    if not all(paths[kind].exists() for kind in ("ours", "attention", "float")):
        model = encoder.wrapper(encoder.kind.from_pretrained(encoder.checkpoint)).eval()
        batches = [tuple(map(torch.from_numpy, feeds.values())) for feeds in samples]
        axes = {0: "batch"} if encoder.wrapper is ImageEncoder else {0: "batch", 1: "length"}
        shapes = [axes] * len(batches[0])
        quick = {"rounding": "nearest", "min_sqnr": 0, "verbose": False}
        for kind, attention in (("ours", "float"), ("attention", "integer")):
            quantized = quantize(model, batches, attention=attention, **quick)
            export_quantized(
                quantized, batches[0], paths[kind], dynamic_shapes=shapes, verbose=False
            )
        torch.onnx.export(
            model,
            batches[0],
            paths["float"],
            dynamic_shapes=shapes,
            external_data=False,
            verbose=False,
        )
    if encoder.wrapper is ImageEncoder:
        del paths["dynamic"]
    elif not paths["dynamic"].exists():
        logging.disable(logging.WARNING)
        quantization.quantize_dynamic(paths["float"], paths["dynamic"])
    if not paths["nncf"].exists():
        _by_nncf(paths["float"], paths["nncf"], samples)
    return paths


def _by_nncf(plain: Path, path: Path, samples: list[Feeds]) -> None:
    """OpenVINO's own way to int8."""
    import nncf
    import openvino as ov

    model = nncf.quantize(
        ov.Core().read_model(plain),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        # It takes long, and leaves the graph as it is.
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    ov.save_model(model, path, compress_to_fp16=False)

"""Pretrained models on Qualcomm's emulated NPU: our file beside that of onnxruntime's own recipe.

python -m benchmarks.npu FOLDER [MODEL ...] [--scored N]

FOLDER holds ImageNet photos. It needs onnxruntime-qnn, and Debian's python3-pattern for its texts.
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import onnxruntime_qnn
import torch
import transformers
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn

from benchmarks.accuracy.imagenet import load
from benchmarks.accuracy.labelled_images import labelled_files, read
from benchmarks.accuracy.speech_and_text import reviews
from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_models import anchor_free
from qonnx_models.scenes import scenes
from qonnx_torch import export_quantized, quantize

CLASSIFIERS = {"resnet18": "resnet18.a1_in1k", "mobilenet": "mobilenetv3_large_100.ra_in1k"}
CALIBRATION = 64
# The better of the two counts: the recipe's default, and a scale for each channel.
RECIPES = {}, {"weight_type": quantization.QuantType.QInt8, "per_channel": True}


class Tokens(torch.nn.Module):
    """The states of the tokens that are no padding."""

    def __init__(self, model) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0] * attention_mask[..., None]


@torch.enable_grad()
def model_and_inputs(name: str, folder: Path, count: int) -> tuple:
    if name in CLASSIFIERS:
        model, transform = load(CLASSIFIERS[name])
        return model, (read(labelled_files(folder)[0][:count], transform),)
    if name == "detector":
        return anchor_free.trained(), (scenes(count, 1000, unseen=True)[0],)
    source = "sentence-transformers/all-MiniLM-L6-v2"
    texts = reviews(Path("/usr/share"), "polarity-en-pang&lee2.csv")[:count]
    options = {"padding": "max_length", "max_length": 48, "truncation": True}
    batch = transformers.AutoTokenizer.from_pretrained(source)(
        texts, return_tensors="pt", **options
    )
    model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
    return Tokens(model), (batch.input_ids, batch.attention_mask)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[dict]) -> None:
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def suited_to_recipe(file: onnx.ModelProto) -> onnx.ModelProto:
    """It fails on any metadata, and would spend a whole range on a mask of -3e38."""
    del file.metadata_props[:]
    constants = (node.attribute[0].t for node in file.graph.node if node.op_type == "Constant")
    for tensor in (*file.graph.initializer, *(each for each in constants if each.data_type)):
        if (array := numpy_helper.to_array(tensor)).dtype == np.float32:
            mild = np.where(array < -1e30, np.float32(-100), array)
            tensor.CopyFrom(numpy_helper.from_array(mild, tensor.name))
    return file


def by_recipe(floats: Path, path: Path, feeds: list[dict], bits: int, weights: dict) -> Path:
    source = path if qnn.qnn_preprocess_model(floats, path, fuse_layernorm=True) else floats
    kind = quantization.QuantType.QUInt16 if bits == 16 else quantization.QuantType.QUInt8
    config = qnn.get_qnn_qdq_config(source, Reader(feeds), activation_type=kind, **weights)
    quantization.quantize(source, path, config)
    return path


def on_npu(path: Path, is_whole: bool) -> ort.InferenceSession:
    provider, options = "QNNExecutionProvider", ort.SessionOptions()
    if provider not in [device.ep_name for device in ort.get_ep_devices()]:
        ort.register_execution_provider_library(provider, onnxruntime_qnn.get_library_path())
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(is_whole)))
    options.add_provider_for_devices(
        [device for device in ort.get_ep_devices() if device.ep_name == provider][:1],
        {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"},
    )
    return ort.InferenceSession(path, options)


@torch.no_grad()
def measure(targets: Targets, name: str, options: argparse.Namespace, folder: Path) -> None:
    model, inputs = model_and_inputs(name, options.folder, CALIBRATION + options.scored)
    samples = list(zip(*(x.split(1) for x in inputs), strict=True))
    floats, ours, theirs = (folder / f"{name}.{kind}.onnx" for kind in ("float", "ours", "recipe"))
    with warnings.catch_warnings(action="ignore"):
        settings = {"dynamic_shapes": {}, "inline_functions": True, "verbose": False}
        file = export_quantized(model.eval(), samples[0], **settings).model
    onnx.save(suited_to_recipe(file), floats)
    names = [x.name for x in file.graph.input]
    feeds = [dict(zip(names, (x.numpy() for x in sample), strict=True)) for sample in samples]
    expected = np.concatenate([model(*sample) for sample in samples[CALIBRATION:]])

    def score(path: Path, is_whole: bool = True) -> float:
        session = on_npu(path, is_whole)
        results = [session.run(None, each)[0] for each in feeds[CALIBRATION:]]
        return sqnr(np.concatenate(results), expected)

    for bits in (8, 16):
        batches = list(zip(*(x[:CALIBRATION].split(8) for x in inputs), strict=True))
        qmodel = quantize(model, batches, target="qnn", activation_bits=bits, verbose=False)
        graph = ir.from_proto(
            export_quantized(qmodel, samples[0], ours, target="qnn", verbose=False).model
        ).graph
        widths = [
            n.inputs[0].producer().inputs[2].dtype.bitwidth
            for n in graph
            if n.op_type in ("Conv", "Gemm")
        ]
        label = f"{name}, {bits} bits"
        targets.note(f"{label}: share of layers at 16 bits", np.mean(np.equal(widths, 16)))
        simulated = np.concatenate([qmodel(*sample) for sample in samples[CALIBRATION:]])
        targets.note(f"{label}: SQNR in PyTorch", sqnr(simulated, expected))
        files = (by_recipe(floats, theirs, feeds[:CALIBRATION], bits, each) for each in RECIPES)
        # What the NPU refuses of the recipe's file runs on the CPU, in float.
        least = round(max(score(path, is_whole=False) for path in files), 1)
        targets.at_least(f"{label}: SQNR against the recipe's", score(ours), least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*CLASSIFIERS, "detector", "minilm"])
    parser.add_argument("--scored", type=int, default=32)
    logging.disable(logging.WARNING)
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            measure(targets, name, options, Path(folder))
    targets.finish()


if __name__ == "__main__":
    main()

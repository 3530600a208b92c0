"""`quantize_onnx` on float files, beside onnxruntime.quantization and NNCF at their best settings.

Name the files to run, or none for all. It needs the package `rapidocr`, for its three nets. With
PEERS=0 it skips the other tools, and with TIMES=0 all timing. KEEP=FOLDER keeps the files: the next
run uses the peers' again, and one with TIMES=only just times them all.
"""

import importlib.metadata
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks import peers
from benchmarks.accuracy.rendered_text import picture, sentence
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_runtime import Session, quantize_onnx

Feeds = dict[str, np.ndarray]
PEERS = ("onnxruntime", "NNCF")
CALIBRATION = range(32)
# These give probabilities, and are sure of most. The few others make up all their noise.
SCORED = {"cls": 512, "rec": 256}


def ocr(role: str, height: int, width: int, _: Path) -> tuple[Path, Callable[[int], Feeds]]:
    files = importlib.metadata.files("rapidocr") or ()
    (path,) = (file.locate() for file in files if file.suffix == ".onnx" and role in file.name)
    return Path(path), lambda seed: {"x": picture(seed, height, width, role == "cls")[None]}


def minilm(_: Path) -> tuple[Path, Callable[[int], Feeds]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    # The stock tool's percentiles need batches of one shape.
    tokenizer.enable_truncation(64)

    def feeds(seed: int) -> Feeds:
        ids = np.array([tokenizer.encode(sentence(random.Random(seed), 80)).ids])
        return {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}

    return Path(hf_hub_download(name, "onnx/model.onnx")), feeds


def resnet18(folder: Path) -> tuple[Path, Callable[[int], Feeds]]:
    from qonnx_models.photos import crops
    from qonnx_models.resnet18 import pretrained

    if not (path := folder / "float.onnx").exists():
        peers.float_file(pretrained(), crops(2, 0), path)
    return path, lambda seed: {"x": crops(1, seed).numpy()}


FILES = {
    "cls": partial(ocr, "cls", 48, 192),
    "rec": partial(ocr, "rec", 48, 320),
    "det": partial(ocr, "det", 320, 320),
    "minilm": minilm,
    "resnet18": resnet18,
}


def nncf_files(source: Path, batches: list[Feeds], folder: Path) -> Iterator[Path]:
    import nncf

    nncf.disable_logging()
    is_text = len(batches[0]) > 1
    for preset in ["mixed"] if is_text else ["mixed", "performance"]:
        model = nncf.quantize(
            onnx.load(source),
            nncf.Dataset(batches),
            preset=nncf.QuantizationPreset(preset),
            model_type=nncf.ModelType.TRANSFORMER if is_text else None,
        )
        onnx.save(model, path := folder / f"{preset}.onnx")
        yield path


def plain(path: Path, is_fused: bool = True) -> Callable[[Feeds], list[np.ndarray]]:
    """The peers' files are scored unfused, so that no CPU's saturation counts against them."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not is_fused:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return partial(ort.InferenceSession(path, options).run, None)


def sqnr(run: Callable[[Feeds], list], batches: list[Feeds], expected: list[np.ndarray]) -> float:
    noise = sum(np.square(run(x)[0] - y).sum() for x, y in zip(batches, expected, strict=True))
    return float(10 * np.log10(sum(np.square(y).sum() for y in expected) / noise))


def best_of_peers(
    source: Path, batches: list[Feeds], score: Callable, folder: Path
) -> dict[str, Path]:
    """Each tool's most accurate file. Both get the model with its BatchNorms folded."""
    best = {name: folder / f"{name}.onnx" for name in PEERS}
    if all(path.exists() for path in best.values()):
        return best
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    options, prepared = ort.SessionOptions(), folder / "prepared.onnx"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(prepared)
    ort.InferenceSession(model.SerializeToString(), options)
    stock = (path for _, path in peers.by_onnxruntime(prepared, batches, len(batches[0]) > 1))
    candidates = stock, nncf_files(prepared, batches, folder)
    for kept, paths in zip(best.values(), candidates, strict=True):
        if not kept.exists():
            scored = ((score(plain(path, is_fused=False)), path.read_bytes()) for path in paths)
            kept.write_bytes(max(scored)[1])
    return best


def compare_accuracy(name: str, targets: Targets, folder: Path) -> None:
    source, feeds = FILES[name](folder)
    scoring = range(1000, 1000 + SCORED.get(name, 32))
    batches, unseen = (list(map(feeds, seeds)) for seeds in (CALIBRATION, scoring))
    score = partial(sqnr, batches=unseen, expected=[y[0] for y in map(plain(source), unseen)])
    quantize_onnx(source, batches, path := folder / "ours.onnx")
    targets.note(f"{name}: our SQNR, dB", ours := score(Session(path, threads=1).run))
    others = best_of_peers(source, batches, score, folder) if peers.ENABLED else {}
    for peer, path in others.items():
        theirs = score(plain(path, is_fused=False))
        targets.at_least(f"{name}: our SQNR against that of {peer}", ours, theirs)
        targets.note(f"{name}: the file of {peer}, fused on this CPU", score(plain(path)))
    if name == "resnet18":
        at_4_bits = quantize_onnx(source, batches, weight_bits=4, verbose=False)
        against_pytorch(targets, batches, score, {8: ours, 4: score(Session(at_4_bits.model).run)})


def compare_speed(name: str, targets: Targets, folder: Path) -> None:
    source, feeds = FILES[name](folder)
    others = {peer: plain(folder / f"{peer}.onnx") for peer in PEERS if peers.ENABLED}
    others["float"] = plain(source)
    runs = {"ours": Session(folder / "ours.onnx", threads=1).run, **others}
    times = median_times({key: partial(run, feeds(1000)) for key, run in runs.items()})
    for other in others:
        targets.at_least(f"{name}: speed against {other}", times[other] / times["ours"], 1)


def against_pytorch(
    targets: Targets, batches: list[Feeds], score: Callable, by_bits: dict[int, float]
) -> None:
    import torch

    from qonnx_models.resnet18 import pretrained
    from qonnx_torch import export_quantized, quantize

    tensors = [torch.from_numpy(batch["x"]) for batch in batches]
    for bits, ours in by_bits.items():
        qmodel = quantize(pretrained(), tensors, weight_bits=bits, verbose=False)
        exported = export_quantized(qmodel, (tensors[0],), input_names=["x"], verbose=False)
        theirs = score(Session(exported.model).run)
        targets.at_least(
            f"resnet18 at {bits} bits, against {theirs:.1f} from PyTorch", ours, theirs - 1
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    ort.set_default_logger_severity(3)
    targets = Targets()
    for name in sys.argv[1:] or FILES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(os.environ.get("KEEP", temporary), name)
            folder.mkdir(parents=True, exist_ok=True)
            if os.environ.get("TIMES") != "only":
                compare_accuracy(name, targets, folder)
            if os.environ.get("TIMES") != "0":
                compare_speed(name, targets, folder)
    targets.finish()

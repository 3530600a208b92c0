"""Accuracy, speed, size and time to quantize, all of one file: a pretrained model's default one.

python -m benchmarks.defaults FOLDER [MODEL ...] [--scored N] [--results JSON] [--chart SVG]

FOLDER holds labelled ImageNet photos, as for `accuracy.imagenet`. Set OMP_NUM_THREADS=1, and pin
it to one core with `taskset`, since onnxruntime and OpenVINO would calibrate on all.
"""

import argparse
import contextlib
import io
import json
import logging
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy.imagenet import load
from benchmarks.accuracy.labelled_images import Score, labelled_files, read
from benchmarks.speed.chart import bar_chart
from benchmarks.speed.openvino_peer import on_openvino, ov
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours, on_stock
from qonnx_runtime import quantize_onnx
from qonnx_runtime._backends.library import cpu_support
from qonnx_torch import export_quantized, quantize

MODELS = {
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "MobileNetV3-Large": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "microsoft/resnet-50",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "ViT-B": "google/vit-base-patch16-224",
}
CALIBRATION = 64
OURS, FROM_FILE, NNCF, STOCK = "quantize", "quantize_onnx", "NNCF", "onnxruntime"


def timed(make: Callable[[], object]) -> tuple[object, float]:
    """In seconds of CPU time, over all threads."""
    start = time.process_time()
    return make(), time.process_time() - start


def make_files(name: str, model, photos: torch.Tensor, folder: Path) -> dict[str, dict]:
    """For each tool its file, the time to make it and, for ours, the SQNR that it printed."""
    import nncf

    from benchmarks import peers

    plain, single = folder / "float.onnx", [x.numpy() for x in photos.split(1)]
    peers.float_file(model, photos[:2], plain)
    made = {tool: {"path": folder / f"{tool}.onnx"} for tool in (OURS, FROM_FILE, STOCK)}

    with contextlib.redirect_stdout(io.StringIO()) as summary:
        qmodel, made[OURS]["seconds"] = timed(lambda: quantize(model, photos.split(8)))
    print(summary.getvalue(), end="")
    made[OURS]["printed"] = float(re.search(r"SQNR +\S+ (\S+) dB", summary.getvalue())[1])
    export_quantized(qmodel, (photos[:2],), made[OURS]["path"])
    batches = [x.numpy() for x in photos.split(8)]
    result, made[FROM_FILE]["seconds"] = timed(
        lambda: quantize_onnx(plain, batches, made[FROM_FILE]["path"])
    )
    (made[FROM_FILE]["printed"],) = result.sqnr.values()

    nncf.set_log_level(logging.ERROR)
    kind = nncf.ModelType.TRANSFORMER if name == "ViT-B" else None
    options = {"preset": nncf.QuantizationPreset.MIXED, "model_type": kind}
    data, source = nncf.Dataset(single), ov.Core().read_model(plain)
    theirs, seconds = timed(lambda: nncf.quantize(source, data, subset_size=len(single), **options))
    ov.save_model(theirs, path := folder / "nncf.xml", compress_to_fp16=False)
    made[NNCF] = {"path": path, "seconds": seconds}
    feeds = [{"x": x} for x in single]
    made[STOCK]["seconds"] = timed(lambda: peers.usual_file(plain, made[STOCK]["path"], feeds))[1]
    return made


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, dict]:
    (model, transform), (files, labels) = load(MODELS[name]), labelled_files(options.folder)
    made = make_files(name, model, read(files[:CALIBRATION], transform), folder)
    # Each contender reads its input from this array.
    x = read(files[:1], transform).numpy()
    runs = {
        "float": on_stock(folder / "float.onnx", x),
        OURS: on_ours(made[OURS]["path"], x),
        FROM_FILE: on_ours(made[FROM_FILE]["path"], x),
        NNCF: on_openvino(made[NNCF]["path"], {"x": x}, threads=1),
        STOCK: on_stock(made[STOCK]["path"], x),
    }
    scored, logits = slice(CALIBRATION, CALIBRATION + options.scored), {tool: [] for tool in runs}
    for file in files[scored]:
        x[:] = read([file], transform).numpy()
        for tool, run in runs.items():
            logits[tool].append(run()[0][0].copy())
    times = median_times(runs | {"plain": on_stock(made[OURS]["path"], x)}, options.seconds)
    for tool, row in made.items():
        score = Score.of(np.array(logits[tool]), np.array(logits["float"]), labels[scored])
        path = row.pop("path")
        size = sum(each.stat().st_size for each in folder.glob(f"{path.stem}.*"))
        row |= {key: float(value) for key, value in asdict(score).items()}
        row |= {"speed": times["float"] / times[tool], "photos": len(logits[tool])}
        row["size"] = size / (folder / "float.onnx").stat().st_size
    made[OURS]["plain"] = times["float"] / times["plain"]
    return made


def judge(name: str, rows: dict[str, dict], targets: Targets) -> None:
    theirs, with_vnni = rows[NNCF], 1.5 if name.endswith("Small") else 2
    for tool in (OURS, FROM_FILE):
        row, label = rows[tool], f"{name}, {tool}:"
        targets.at_least(f"{label} float's class", row["agrees"], max(95, theirs["agrees"]))
        targets.at_most(f"{label} top-1 lost", round(row["lost"], 6), 1)
        over_float = with_vnni if cpu_support().has_vnni else 1.3
        targets.at_least(f"{label} against float", row["speed"], over_float)
        targets.at_least(f"{label} against OpenVINO", row["speed"] / theirs["speed"], 1)
        targets.at_most(f"{label} time against NNCF's", row["seconds"] / theirs["seconds"], 4)
        targets.at_most(f"{label} printed SQNR is off by", abs(row["printed"] - row["sqnr"]), 1.5)


def print_table(results: dict[str, dict[str, dict]]) -> None:
    for name, rows in results.items():
        for tool in (OURS, FROM_FILE, NNCF, STOCK):
            row = rows[tool]
            printed = f" ({row['printed']:.1f})" if "printed" in row else ""
            plain = f" ({row['plain']:.2f}x)" if "plain" in row else ""
            print(
                f"| {name if tool == OURS else ''} | {tool} | {row['agrees']:.1f}% | "
                f"{row['lost']:.1f} | {row['sqnr']:.1f}{printed} | {row['speed']:.2f}x{plain} | "
                f"{row['size']:.0%} | {row['seconds']:.0f} |"
            )


def chart(results: dict[str, dict[str, dict]]) -> str:
    series = {OURS: "Ours, in Session", NNCF: "NNCF, in OpenVINO", STOCK: "onnxruntime's own"}
    groups = {
        name: {
            label: (rows[tool]["speed"], f"{rows[tool]['agrees']:.0f}% agree")
            for tool, label in series.items()
        }
        for name, rows in results.items()
    }
    return bar_chart("Default 8-bit files: speed against float, and photos with its class", groups)


def main(options: argparse.Namespace) -> None:
    targets, kept = Targets(), options.results
    results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for name in options.models or [name for name in MODELS if name not in results]:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(name, options, Path(folder))
        if kept:
            kept.write_text(json.dumps(results))
    results = {name: results[name] for name in MODELS if name in results}
    for name, rows in results.items():
        judge(name, rows, targets)
    for tool in (OURS, FROM_FILE):
        leads = [x[tool]["speed"] / x[NNCF]["speed"] for n, x in results.items() if n != "ViT-B"]
        if leads:
            mean = statistics.geometric_mean(leads)
            targets.at_least(f"CNNs, {tool}: geometric mean against OpenVINO", mean, 1.4)
    print_table(results)
    if options.chart:
        options.chart.write_text(chart(results))
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--scored", type=int, default=936, help="how many other photos")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument("--results", type=Path, help="keeps them, to go on in a later run")
    parser.add_argument("--chart", type=Path)
    main(parser.parse_args())

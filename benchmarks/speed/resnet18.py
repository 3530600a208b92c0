"""Our ResNet-18 file beside the one from onnxruntime.quantization, at batch 1 on one thread."""

import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours, on_stock, operators_run
from qonnx_models.photos import crops
from qonnx_models.resnet18 import agreement, calibration_batches, pretrained
from qonnx_torch import export_quantized, quantize


def main(folder: Path) -> None:
    model, x = pretrained(), crops(2, seed=2)
    ours, peer, plain = (folder / f"{name}.onnx" for name in ("ours", "peer", "float"))
    export_quantized(quantize(model, calibration_batches()), (x,), ours)
    peers.float_file(model, x, plain)
    peers.usual_file(plain, peer, [{"x": batch.numpy()} for batch in calibration_batches()])

    targets, image = Targets(), x[:1].numpy()
    convolutions = operators_run(ours, image, ours=False)["QLinearConv"]
    targets.at_least("convolutions that plain onnxruntime runs in integers", convolutions, 20)
    runs = {path.stem: on_stock(path, image) for path in (ours, peer, plain)}
    times = median_times({**runs, "session": on_ours(ours, image)}, seconds=15)
    targets.at_least("speed against the peer's file", times["peer"] / times["ours"], 0.95)
    targets.note("speed against the peer's file, in Session", times["peer"] / times["session"])
    targets.note("speed against float", times["float"] / times["ours"])
    targets.at_most("size against float", ours.stat().st_size / plain.stat().st_size, 0.27)
    share, count = agreement(model, ours)
    targets.at_least("unseen crops that float is sure of", count, 100)
    targets.at_least("top-1 agreement with float on them", share, 0.9)
    targets.note("top-1 agreement of the peer's file", agreement(model, peer)[0])
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""What it costs that full-range 8-bit weights are stored as uint8, so that no CPU saturates."""

import tempfile
from pathlib import Path

import torch
import torch.ao.quantization as tq
import torchvision

from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours, on_stock
from qonnx_models.photos import crops
from qonnx_runtime._backends.cpu.signed_weights import cpu_hazards
from qonnx_torch import export_quantized


def main(folder: Path) -> None:
    model, x = torchvision.models.quantization.resnet18(), crops(8, seed=0)
    model.fuse_model(is_qat=True)
    model.qconfig = tq.get_default_qat_qconfig("qnnpack")
    model = tq.prepare_qat(model)
    with torch.no_grad():
        model(x)
    targets, safe, bold = Targets(), folder / "safe.onnx", folder / "bold.onnx"
    if cpu_hazards():
        raise SystemExit("This CPU saturates, so int8 weights are no option here.")
    export_quantized(model, (x[:2],), safe, verbose=False)
    export_quantized(model, (x[:2],), bold, target="vnni", verbose=False)

    image = x[:1].numpy()
    runs = {"int8": on_stock(bold, image), "plain": on_stock(safe, image)}
    times = median_times({**runs, "ours": on_ours(safe, image)}, seconds=10)
    targets.note("a plain session, against int8 weights", times["int8"] / times["plain"])
    targets.at_least("Session, against int8 weights", times["int8"] / times["ours"], 0.97)
    targets.finish()


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""Train a 4-bit PACT net on scikit-learn's digits, export it, and run it. Downloads nothing.

python -m qonnx_models.digits [FOLDER]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from qonnx_core.timing import median_times
from qonnx_models.measure import cpu_name, on_ours, on_stock, operators_run
from qonnx_models.training import train_classifier
from qonnx_runtime import Session
from qonnx_torch import PACT, HardSigmoid, Rule, export_quantized, quantize, validate_parity

BITS = 4


class DigitsNet(nn.Module):
    """Three convolutions and a squeeze-and-excite gate. Without `bits`, ReLU stands for PACT."""

    def __init__(self, bits: int | None = None, width: int = 32) -> None:
        super().__init__()

        def activation() -> nn.Module:
            return nn.ReLU() if bits is None else PACT(bits, clip=3.0)

        def block(inputs: int, outputs: int) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())

        self.features = nn.Sequential(block(1, width), block(width, 2 * width), nn.MaxPool2d(2))
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(2 * width, 2 * width, 1), HardSigmoid()
        )
        self.gated = activation()
        self.head = nn.Sequential(
            block(2 * width, 2 * width), nn.Flatten(), nn.Linear(2 * width * 16, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.features(images)
        return self.head(self.gated(x * self.gate(x)))


def load_data() -> list[Tensor]:
    """Training images, test images, training labels and test labels."""
    digits = load_digits()
    images = digits.images[:, None].astype("float32") / 16
    parts = train_test_split(
        images, digits.target, test_size=0.3, random_state=0, stratify=digits.target
    )
    return [torch.from_numpy(part) for part in parts]


def train_twins(images: Tensor, labels: Tensor, seed: int = 0) -> tuple[nn.Module, nn.Module]:
    """A float net and a 4-bit one, from the same start and with as many steps."""
    torch.manual_seed(seed)
    twin = DigitsNet()
    train_classifier(twin, images, labels, steps=160, rate=4e-3)
    torch.manual_seed(seed)
    model = DigitsNet(BITS)
    train_classifier(model, images, labels, steps=80, rate=4e-3)
    # PACT has the activations. This adds 4-bit weights, and 8 bits for the input and the gate.
    model = quantize(model, images.split(256), rules={"*": Rule(weight_bits=BITS)})
    train_classifier(model, images, labels, steps=80, rate=2e-3)
    return twin, model


def main(folder: Path) -> None:
    images, test_images, labels, test_labels = load_data()
    print(f"Training a float net and a {BITS}-bit one on {len(images)} digits...", flush=True)
    twin, model = train_twins(images, labels)
    float_path, path = folder / "digits_float.onnx", folder / "digits.onnx"
    with warnings.catch_warnings(action="ignore"):  # it has no quantizer
        export_quantized(twin, (images[:8],), float_path, verbose=False)
    export_quantized(model, (images[:8],), path)
    print(parity := validate_parity(model, path, (test_images,)))

    x = test_images.numpy()
    session = Session(path)
    accuracy, float_accuracy = (
        (each.run(x)[0].argmax(1) == test_labels.numpy()).mean()
        for each in (session, Session(float_path))
    )
    size, float_size = path.stat().st_size, float_path.stat().st_size
    runs = {"float": on_stock(float_path, x[:64]), "stock": on_stock(path, x[:64])}
    times = median_times({**runs, "ours": on_ours(path, x[:64])})
    ran = operators_run(path, x, ours=True)
    kernels = [f"{kernel} for '{node}'" for node, kernel in session.kernels.items() if ran[kernel]]
    print(f"\naccuracy  {accuracy:.1%} on {len(x)} unseen digits; float {float_accuracy:.1%}")
    print(f"size      {size / 1e3:.0f} kB; float {float_size / 1e3:.0f} kB")
    print(f"parity    {parity.headline()}")
    print(
        f"speed     {times['float'] / times['ours']:.2f}x float in Session, "
        f"{times['float'] / times['stock']:.2f}x in plain onnxruntime "
        f"(batch 64, one thread of {cpu_name()})"
    )
    print(f"kernels   {', '.join(kernels)} ({session.instruction_set})")
    if not parity.ok:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="keep the ONNX files here")
    with tempfile.TemporaryDirectory() as temporary:
        chosen = parser.parse_args().folder or Path(temporary)
        chosen.mkdir(parents=True, exist_ok=True)
        main(chosen)

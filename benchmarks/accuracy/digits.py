"""The accuracy of the demo's 4-bit file beside the same net in float, over several seeds."""

import torch

from benchmarks.targets import Targets
from qonnx_models.digits import load_data, train_twins
from qonnx_runtime import Session
from qonnx_torch import export_quantized


def main() -> None:
    targets = Targets()
    images, test_images, labels, test_labels = load_data()
    for seed in range(3):
        twin, model = train_twins(images, labels, seed)
        exported = export_quantized(model, (images[:8],), verbose=False).model
        logits = torch.from_numpy(Session(exported).run(test_images.numpy())[0])
        ours, plain = (
            100 * (y.argmax(1) == test_labels).double().mean().item()
            for y in (logits, twin(test_images))
        )
        targets.at_most(f"seed {seed}: points below float's {plain:.1f}%", plain - ours, 1)
    targets.finish()


if __name__ == "__main__":
    main()

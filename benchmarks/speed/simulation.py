"""What a model from `quantize` costs in PyTorch, against float: one token, and a training step."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.accuracy.cifar import ResNet20
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_torch import quantize


def training_step(model: nn.Module, x: torch.Tensor):
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-3, momentum=0.9)
    labels = torch.arange(len(x)) % 10

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    targets = Targets()
    block, token = (
        nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)),
        torch.randn(1, 768),
    )
    qblock = quantize(block.eval(), [torch.randn(64, 768)], verbose=False)
    with torch.no_grad():
        times = median_times({"float": lambda: block(token), "ours": lambda: qblock(token)})
    targets.at_most("one token in eval mode, against float", times["ours"] / times["float"], 5)

    model, images = ResNet20(), torch.randn(128, 3, 32, 32)
    qmodel = quantize(model.eval(), [images[:16]], weight_bits=4, activation_bits=4, verbose=False)
    steps = {"float": training_step(model, images), "ours": training_step(qmodel, images)}
    times = median_times(steps, seconds=20)
    targets.at_most("a training step of ResNet-20 at 4 bits", times["ours"] / times["float"], 1.8)
    targets.finish()

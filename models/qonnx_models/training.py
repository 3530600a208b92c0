"""The training loop that the examples share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_torch import parameter_groups


def train(
    model: nn.Module,
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    weight_decay: float = 0.01,
    autocast: bool = False,
) -> None:
    """`loss` draws a batch and runs the model on it. The model ends in eval mode."""
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=weight_decay), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.2)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            error = loss()
        error.backward()
        optimizer.step()
        schedule.step()
    model.eval()


def train_classifier(
    model: nn.Module, images: Tensor, labels: Tensor, steps: int, rate: float, batch: int = 64
) -> None:
    epochs = 1 + steps * batch // len(images)
    batches = iter(torch.cat([torch.randperm(len(images)) for _ in range(epochs)]).split(batch))

    def loss() -> Tensor:
        chosen = next(batches)
        return F.cross_entropy(model(images[chosen]), labels[chosen], label_smoothing=0.1)

    train(model, loss, steps, rate)

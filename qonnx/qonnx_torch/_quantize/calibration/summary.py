"""Tell the user what `quantize` did."""

from collections.abc import Iterator

from torch import nn

from qonnx_core.calibration.report import Report
from qonnx_core.text import listed, printable, wrapped
from qonnx_torch._quantize.checkpoints import state

_WITH_MATRICES = (
    *(nn.modules.conv._ConvNd, nn.Linear, nn.Bilinear),
    *(nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase),
)


def summarize(report: Report, warnings: list[str]) -> str:
    model = report.runner.model
    entries = (entry for *_, r in state.recipes(model) for entry in r["activations"].values())
    learned = {"learned ranges": sum(entry["is_learned"] for entry in entries)}
    lines = list(report.lines(f" of {type(model).__name__}", learned))
    if left := list(_in_float(model)):
        lines.append(f"  In float, or not run in eval mode: {listed(left, 4)}.")
    lines += (f"  warning      {text}" for text in warnings)
    return wrapped(printable("\n".join(lines), keep_lines=True))


def _in_float(model: nn.Module) -> Iterator[str]:
    recipes = list(state.recipes(model))
    # Attention runs the weights of its children itself.
    inner = {
        id(module.out_proj)
        for _, module, recipe in recipes
        if isinstance(module, nn.MultiheadAttention) and recipe["layers"]
    }
    for path, module, recipe in recipes:
        if isinstance(module, _WITH_MATRICES) and not recipe["layers"] and id(module) not in inner:
            yield path or type(module).__name__

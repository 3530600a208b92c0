"""One token after 128 in `Session`, beside onnxruntime in float and with MatMulNBits.

python -m benchmarks.speed.decoding [--folder KEEPS_THE_FILES] [--threads N ...] [MODEL ...]
"""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedNodesPass

from benchmarks.speed.options import quiet_options
from benchmarks.speed.transformer_command import run
from benchmarks.targets import Targets
from qonnx_core.graph.edits import Builder, replace
from qonnx_core.timing import median_times
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu.rows.dequantized import weights_of

MODELS, PAST = ("distilgpt2", "smollm2"), 128
# The file, `same_bits`, and the target against float.
OURS = {
    "8 bits": ("w8a8", True, 2.5),
    "4 bits": ("w4", True, None),
    "4 bits, same_bits=False": ("w4", False, 3.5),
}


def files(name: str, folder: Path) -> dict[str, Path]:
    """Those that `folder` lacks are made. The peers are our 4-bit graph with other products."""
    paths = {kind: folder / f"{name}.{kind}.onnx" for kind in ("w8a8", "w4", "float", "nbits")}
    for kind in ("w8a8", "w4"):
        if not paths[kind].exists():
            from benchmarks.export.decoders import load
            from qonnx_torch import export_quantized

            _, qmodel, prompt = load(name, kind)
            export_quantized(qmodel, f=paths[kind], kwargs=prompt, use_cache=True, verbose=False)
    for kind, write in (("float", _in_float), ("nbits", _by_matmul_nbits)):
        if not paths[kind].exists():
            _with_products(paths["w4"], paths[kind], write)
    return paths


def _with_products(source: Path, path: Path, write) -> None:
    model = ir.load(source)
    model.opset_imports["com.microsoft"] = 1
    for node in model.graph:
        if (weights := weights_of(node)) is not None:
            weights = weights.transposed() if node.attributes.get_int("transB") else weights
            builder = Builder(node, str(node.outputs[0].name))
            y = write(builder, node.inputs[0], weights)
            for bias in node.inputs[2:]:
                y = builder.node("bias", "Add", [y, bias])
            replace(node.outputs[0], y)
    RemoveUnusedNodesPass()(model)
    ir.save(model, path)


def _in_float(builder: Builder, x: ir.Value, weights) -> ir.Value:
    return builder.node("product", "MatMul", [x, builder.constant("floats", weights.floats())])


def _by_matmul_nbits(builder: Builder, x: ir.Value, weights) -> ir.Value:
    """Its fastest form, which rounds the input to 8 bits. Ours does not."""
    (depth, width), group = weights.codes.shape, 32
    rows = weights.floats().T.reshape(width, -1, group)
    scale = np.abs(rows).max(-1, keepdims=True).clip(min=1e-12) / 7
    codes = (np.rint(rows / scale) + 8).astype(np.uint8)
    constants = {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "scale": scale[..., 0]}
    inputs = [x, *(builder.constant(role, array) for role, array in constants.items())]
    sizes = {"K": depth, "N": width, "bits": 4, "block_size": group, "accuracy_level": 4}
    return builder.node("product", "MatMulNBits", inputs, "com.microsoft", **sizes)


def step(session: Session) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    feeds = {"input_ids": np.int64([[1000]]), "attention_mask": np.ones((1, PAST + 1), np.int64)}
    for info in session.inputs:
        if info.name not in feeds:
            shape = [{"batch": 1, "past": PAST}.get(size, size) for size in info.shape]
            feeds[info.name] = random.standard_normal(shape, np.float32)
    return feeds


def measure(targets: Targets, name: str, paths: dict[str, Path], threads: int, seconds: float):
    runs, share = {}, 1 if threads == 1 else 0.85
    for label, (kind, same_bits, _) in OURS.items():
        session = Session(paths[kind], session_options=quiet_options(threads), same_bits=same_bits)
        runs[label] = functools.partial(session.run, feeds := step(session))
        if same_bits:
            stock = ort.InferenceSession(paths[kind], quiet_options(threads))
            np.testing.assert_array_equal(runs[label]()[0], stock.run(None, feeds)[0])
    for peer, kind in (("float", "float"), ("MatMulNBits", "nbits")):
        session = ort.InferenceSession(paths[kind], quiet_options(threads))
        runs[peer] = functools.partial(session.run, None, feeds)
    times = median_times(runs, seconds)
    for label, time in times.items():
        targets.note(f"{name}, {threads}: {label}, ms", 1e3 * time)
    for label, (_, same_bits, goal) in OURS.items():
        for peer, least in (("float", goal), ("MatMulNBits", None if same_bits else 1)):
            row = f"{name}, {threads}: {label}, against {peer}", times[peer] / times[label]
            targets.at_least(*row, share * least) if least else targets.note(*row)


if __name__ == "__main__":
    run(__doc__, MODELS, files, measure)

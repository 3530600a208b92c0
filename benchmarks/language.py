"""SmolLM2-135M from the defaults at 8 and 4 bits: perplexity and speed of the same files.

python -m benchmarks.language [--folder KEEPS_THE_FILES] [--threads N ...]

It needs llama-cpp-python, gguf, and Debian's python3-pattern for its film reviews.
"""

import argparse
import copy
import ctypes
import dataclasses
import functools
import gc
import logging
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.accuracy.speech_and_text import reviews
from benchmarks.memory.large_models import resident
from benchmarks.speed.llama_peer import LlamaCpp, write_gguf
from benchmarks.speed.options import quiet_options
from benchmarks.targets import Targets
from qonnx_core.graph.edits import Builder, constant, replace
from qonnx_core.timing import median_times
from qonnx_runtime import Decoder, InferenceSession
from qonnx_torch import export_quantized, quantize

MODEL = "HuggingFaceTB/SmolLM2-135M"
# For each count of bits: llama.cpp's type, the most that perplexity may rise in percent, and the
# speeds against llama.cpp.
KINDS = {8: ("Q8_0", 1, (2, 1.2, 1.3)), 4: ("Q4_0", 8, (1.5, 1.3, 1.5))}
# The tokens in the cache, and the new ones.
CALLS = {"a prompt of 128": (0, 128), "a token after 128": (128, 1), "after 1,024": (1024, 1)}


def texts() -> tuple[list, list[np.ndarray]]:
    """32 reviews of 256 tokens calibrate, and 16 others of 512 are scored."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    long = [t for t in reviews(Path("/usr/share"), "polarity-en-pang&lee1.csv") if len(t) > 3500]
    tokens = functools.partial(tokenizer, truncation=True, return_tensors="pt")
    scored = [tokens(text, max_length=512).input_ids[0].numpy() for text in long[-16:]]
    return [tokens(text, max_length=256) for text in long[:32]], scored


def perplexity(logits_of, scored: list[np.ndarray]) -> float:
    loss = torch.nn.functional.cross_entropy
    pairs = ((torch.as_tensor(logits_of(ids))[:-1], torch.from_numpy(ids[1:])) for ids in scored)
    return float(torch.stack([loss(*pair) for pair in pairs]).mean().exp())


def make(targets: Targets, model, batches: list, bits: int, path: Path) -> None:
    start = time.perf_counter()
    qmodel = quantize(model, batches, weight_bits=bits, verbose=False)
    seconds = f"{bits} bits: seconds to quantize", time.perf_counter() - start
    targets.at_most(*seconds, 60) if bits == 8 else targets.note(*seconds)
    # A copy holds no rounded weights from earlier calls.
    qmodel, own = copy.deepcopy(qmodel), sum(x.nbytes for x in model.parameters())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    export_quantized(qmodel, f=path, use_cache=True, verbose=False)
    targets.at_most(f"{bits} bits: seconds to export", time.perf_counter() - start, 40)
    peak = 1 + (resident("VmHWM") - before) / own
    targets.at_most(f"{bits} bits: export's peak memory over the float model's", peak, 4)


def write_stock_file(model, batch, path: Path) -> None:
    """Our float graph, through onnxruntime's own 4-bit quantizer at its fastest setting."""
    with warnings.catch_warnings(action="ignore"):
        floats = export_quantized(model, kwargs=dict(batch), use_cache=True, verbose=False).model
    # That quantizer would leave the tied head in float, which reads its weight through a Transpose.
    graph = ir.from_proto(floats).graph
    for node in graph:
        if node.op_type == "Transpose" and (weight := constant(node.inputs[0])) is not None:
            replace(node.outputs[0], Builder(node, str(node.name)).constant("weight", weight.T))
    floats.graph.CopyFrom(ir.to_proto(graph))
    quantizer = MatMulNBitsQuantizer(floats, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def score(targets: Targets, model, bits: int, ours: Path, peers: Path, scored: list) -> None:
    exact = perplexity(
        torch.no_grad()(lambda x: model(torch.from_numpy(x)[None]).logits[0]), scored
    )

    def rise(logits_of) -> float:
        return 100 * (perplexity(logits_of, scored) / exact - 1)

    kind, most, _ = KINDS[bits]
    theirs = rise(LlamaCpp(peers, 2, all_logits=True).logits)
    targets.note(f"{kind}: rise in perplexity, %", theirs)
    plain = ort.InferenceSession(ours)
    label = f"{bits} bits: rise in perplexity, %"
    own = rise(lambda ids: plain.run(["logits"], feeds(plain, 0, ids))[0][0])
    targets.at_most(f"{label}, in plain onnxruntime", own, min(most, theirs) if bits == 4 else most)
    for cache in ("float16", "int8"):
        decoder = Decoder(ours, cache=cache)
        own = rise(lambda ids, d=decoder: d.step(d.new_cache(), ids[None], keep=0)[0])
        targets.note(f"{label}, in Decoder with a cache of {cache}", own)


def feeds(session: ort.InferenceSession, past: int, ids: np.ndarray) -> dict[str, np.ndarray]:
    cache = {
        x.name: np.zeros((1, x.shape[1], past, x.shape[3]), "f") for x in session.get_inputs()[2:]
    }
    return cache | {"input_ids": ids[None], "attention_mask": np.ones((1, past + len(ids)), int)}


def race(targets: Targets, bits: int, paths: dict, threads: int, seconds: float) -> None:
    kind, _, goals = KINDS[bits]
    ids, label = (
        np.random.default_rng(0).integers(10, 5000, 1100),
        f"{bits} bits, {threads} threads",
    )
    decoder = Decoder(paths[bits], session_options=quiet_options(threads))
    peers = {f"flash={on}": LlamaCpp(paths[kind], threads, on) for on in (False, True)}
    plain = {k: ort.InferenceSession(paths[k], quiet_options(threads)) for k in (bits, "stock")}
    patched = InferenceSession(paths[bits], quiet_options(threads), same_bits=False)
    for (call, (past, count)), goal in zip(CALLS.items(), goals, strict=True):
        cache, new = decoder.new_cache(), ids[past : past + count]
        for peer in peers.values() if past else ():
            peer.run(0, ids[:past])
        if past:
            decoder.step(cache, ids[None, :past])

        def ours(cache=cache, new=new):
            # A shallow copy, so that each run appends at the same place.
            decoder.step(dataclasses.replace(cache), new[None])

        runs = {name: functools.partial(peer.run, past, new) for name, peer in peers.items()}
        for name, session in (*plain.items(), ("patched", patched)):
            runs[name] = functools.partial(session.run, None, feeds(session, past, new))
        times = median_times(runs | {"ours": ours}, seconds)
        best = min(times[name] for name in peers)
        targets.note(f"{label}, {call}: tokens a second", count / times["ours"])
        targets.at_least(f"{label}, {call}: against {kind}", best / times["ours"], goal)
        targets.note(f"{label}, {call}: InferenceSession against it", best / times["patched"])
        targets.note(f"{label}, {call}: plain onnxruntime against it", best / times[bits])
        if bits == 4:
            ratio = times["stock"] / times[bits]
            targets.at_least(f"{label}, {call}: plain, against the stock file", ratio, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=6, help="for each comparison")
    parser.add_argument("--speed-only", action="store_true")
    logging.disable(logging.INFO)  # onnxruntime's quantizer switches it on.
    options, targets, (batches, scored) = parser.parse_args(), Targets(), texts()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        paths = {name: folder / f"smollm2.{name}.onnx" for name in (*KINDS, "stock")}
        if not paths["stock"].exists():
            write_stock_file(model, batches[0], paths["stock"])
        for bits, (kind, *_) in KINDS.items():
            if not paths[bits].exists():
                make(targets, model, batches, bits, paths[bits])
            if not paths.setdefault(kind, folder / f"smollm2.{kind}.gguf").exists():
                write_gguf(model, paths[kind], kind)
            if not options.speed_only:
                score(targets, model, bits, paths[bits], paths[kind], scored)
            for threads in options.threads:
                race(targets, bits, paths, threads, options.seconds)
    targets.finish()


if __name__ == "__main__":
    main()

"""Greedy generation from a file with a key-value cache. It downloads DistilGPT-2.

python -m qonnx_models.generate
"""

import importlib
from collections.abc import Iterator

import numpy as np
import torch

from qonnx_runtime import Decoder, Session
from qonnx_torch import export_quantized, quantize

TEXTS = [
    "The ferry leaves at seven, and if the wind holds we shall reach the island before noon.",
    "To make the dough, mix flour, salt and water, and let it rest in a warm place for an hour.",
    "Prices rose by three percent last year, which was less than most economists had expected.",
    "She opened the letter, read it twice, and put it away without saying a word to anyone.",
    "A compiler turns the text of a program into instructions that the processor can carry out.",
    "The home team scored in the last minute, and the crowd stayed long after the final whistle.",
]


def greedy(session: Session, ids: np.ndarray, **inputs: np.ndarray) -> Iterator[np.ndarray]:
    """The next token of each row, without end. Pad a batch on the left, and pass its mask."""
    for info in session.inputs:
        if info.shape and "past" in info.shape:
            shape = [len(ids), *(0 if size == "past" else size for size in info.shape[1:])]
            inputs[info.name] = np.zeros(np.array(shape), np.float32)
    while True:
        logits, *present = session.run(inputs, input_ids=ids)
        ids = logits[:, -1:].argmax(-1)
        yield ids[:, 0]
        # These arrays are onnxruntime's own memory, and go back in without a copy.
        inputs |= as_past(session, present)
        if "attention_mask" in inputs:
            inputs["attention_mask"] = np.hstack([inputs["attention_mask"], np.ones_like(ids)])


def as_past(session: Session, present: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Also for what an encoder's file gives."""
    names = [info.name for info in session.outputs if info.name.startswith("present.")]
    return {n.replace("present", "past_key_values"): x for n, x in zip(names, present, strict=True)}


def main(name: str = "distilbert/distilgpt2", count: int = 20) -> None:
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    decoder = Decoder(export_quantized(quantize(model, batches), use_cache=True).model)

    prompt = tokenizer("The best way to learn a language is", return_tensors="pt")
    cache, ids, tokens = decoder.new_cache(), prompt.input_ids.numpy(), []
    for _ in range(count):
        ids = decoder.step(cache, ids).argmax(-1)
        tokens.append(ids.item())
    print("file: ", tokenizer.decode(tokens))
    plain = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    print("float:", tokenizer.decode(plain[0, prompt.input_ids.shape[1] :]))


if __name__ == "__main__":
    main()

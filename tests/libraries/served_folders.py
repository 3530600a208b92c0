"""Write tiny models as folders, each with PyTorch's own tokens for a prompt.

It runs by itself, since Optimum needs another transformers than the one that exports.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from qonnx_torch import export_pretrained, quantize
from tiny_transformers import gpt2, llama, prompts, t5, tokenized, whisper

NEW_TOKENS = 8


def speech():
    return {"input_features": torch.randn(2, 8, 24)}


def write(folder, model, batches, prompt, **options):
    qmodel = quantize(model, batches, min_sqnr=0, verbose=False, **options)
    export_pretrained(qmodel, folder, verbose=False)
    tokens = qmodel.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    np.savez(folder / "example.npz", tokens=tokens, **prompt)


if __name__ == "__main__":
    root, start = Path(sys.argv[1]), {"decoder_input_ids": torch.full((2, 5), 1)}
    torch.manual_seed(0)
    write(root / "llama", llama(), prompts(), tokenized(2, 7, "left"), weight_bits=4)
    write(root / "gpt2", gpt2(), prompts(), tokenized(2, 7, "left"))
    write(root / "whisper", whisper(), [speech() | start for _ in range(3)], speech())
    write(root / "t5", t5(), [dict(x) | start for x in prompts()], tokenized(2, 7, "right"))

"""Other libraries generate PyTorch's tokens from the folders of served_folders.py."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT, NEW_TOKENS = Path(os.environ["SERVED_FOLDERS"]), 8


def example(name):
    with np.load(ROOT / name / "example.npz") as arrays:
        prompt = dict(arrays)
    return prompt, prompt.pop("tokens")


@pytest.mark.parametrize("use_io_binding", [False, True])
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("llama", "CausalLM"),
        ("gpt2", "CausalLM"),
        ("whisper", "SpeechSeq2Seq"),
        ("t5", "Seq2SeqLM"),
    ],
)
def test_optimum(name, task, use_io_binding):
    import optimum.onnxruntime

    prompt, expected = example(name)
    kind = getattr(optimum.onnxruntime, f"ORTModelFor{task}")
    model = kind.from_pretrained(ROOT / name, use_io_binding=use_io_binding)
    inputs = {key: torch.from_numpy(x) for key, x in prompt.items()}
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    np.testing.assert_array_equal(tokens, expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_onnxruntime_genai(name):
    import onnxruntime_genai as genai

    prompt, expected = example(name)
    options = genai.GeneratorParams(model := genai.Model(str(ROOT / name)))
    # It pads on the right, so it gets the row without padding.
    options.set_search_options(max_length=expected.shape[1])
    generator = genai.Generator(model, options)
    generator.append_tokens(prompt["input_ids"][1].astype(np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    np.testing.assert_array_equal(generator.get_sequence(0), expected[1])

"""transformers' architectures with random weights, small enough to export in seconds."""

import torch
import transformers

VOCABULARY = 64
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def gpt2(**options):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_COMMON | sizes | options)).eval()


def mistral():
    """With rotary positions, grouped queries and a sliding window."""
    config = transformers.MistralConfig(
        **_COMMON, hidden_size=32, intermediate_size=32, num_hidden_layers=1, sliding_window=4,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3,
    )  # fmt: skip
    return transformers.MistralForCausalLM(config).eval()


def neox():
    """`save_pretrained` renames its head."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(**_COMMON, **sizes, num_hidden_layers=1)
    return transformers.GPTNeoXForCausalLM(config).eval()


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**_COMMON, **sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def tokenized(rows, length, pad=None):
    """As a tokenizer returns it. The first row has two tokens of padding on the side `pad`."""
    mask = torch.ones(rows, length, dtype=torch.int64)
    if pad:
        mask[0, slice(2) if pad == "left" else slice(-2, None)] = 0
    ids = torch.randint(2, VOCABULARY, (rows, length)) * mask
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})

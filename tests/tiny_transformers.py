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


def llama(**options):
    """With a tied head. Its first token has massive values in one channel, as trained ones do."""
    config = transformers.LlamaConfig(
        **_COMMON | options, hidden_size=48, intermediate_size=80, num_hidden_layers=2,
        num_attention_heads=6, num_key_value_heads=2, initializer_range=0.2,
        tie_word_embeddings=True, max_position_embeddings=256,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    first = model.model.layers[0].mlp
    with torch.no_grad():
        start = model.model.embed_tokens.weight[1]
        start.zero_()[0], model.model.norm.weight[0] = 50, 0
        model.model.embed_tokens.weight[2:, 0] = 0
        first.gate_proj.weight[0].zero_()[0] = first.up_proj.weight[0].zero_()[0] = 3
    return model


def whisper():
    config = transformers.WhisperConfig(
        **_COMMON | {"eos_token_id": 2}, d_model=32, encoder_layers=1, decoder_layers=2,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=32,
        decoder_ffn_dim=32, num_mel_bins=8, max_source_positions=12, max_target_positions=64,
        decoder_start_token_id=1, init_std=0.3, begin_suppress_tokens=None,
    )  # fmt: skip
    return transformers.WhisperForConditionalGeneration(config).eval()


def prompts(count=4, length=12):
    """Each starts with the token 1."""
    batches = [tokenized(2, length) for _ in range(count)]
    for batch in batches:
        batch.input_ids[:, 0] = 1
    return batches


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

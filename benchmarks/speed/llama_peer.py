"""llama.cpp, through llama-cpp-python, which pip builds for the CPU at hand. It also needs gguf."""

import ctypes
import logging
from pathlib import Path

import numpy as np

_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "layers": "blk",
}


def write_gguf(model, path: Path, kind: str) -> None:
    """A Llama with a tied head and no tokenizer, as llama.cpp's own quantizer stores it."""
    import gguf
    import llama_cpp

    config, floats = model.config, path.with_suffix(".f32")
    writer = gguf.GGUFWriter(floats, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.model.named_parameters():
        array = weight.detach().numpy()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp turns neighbouring pairs, and transformers the two halves of a head.
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        writer.add_tensor("output_norm.weight" if name == "norm.weight" else name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options))
    floats.unlink()


class LlamaCpp:
    def __init__(self, path: Path, threads: int, flash: bool = False, all_logits: bool = False):
        from llama_cpp import Llama

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
        self._llama = Llama(str(path), n_ctx=1280, logits_all=all_logits, verbose=False, **options)

    def run(self, past: int, ids: np.ndarray) -> None:
        """After the first `past` tokens of its cache."""
        self._llama.n_tokens = past
        self._llama.eval(ids.tolist())

    def logits(self, ids: np.ndarray) -> np.ndarray:
        self.run(0, ids)
        return self._llama.scores[: len(ids)].copy()

"""Writes a model with random weights for llama-server, for benchmarks and tests."""

import string
from pathlib import Path

import gguf
import numpy as np

CONTEXT = 8192


def make_gguf(path: Path, width: int = 64, layers: int = 1) -> Path:
    """It writes letters only, and never ends an answer by itself."""
    special = {
        b"<unk>": gguf.TokenType.UNKNOWN,
        b"<s>": gguf.TokenType.CONTROL,
        b"</s>": gguf.TokenType.CONTROL,
    }
    tokens = special | {b"<0x%02X>" % byte: gguf.TokenType.BYTE for byte in range(256)}
    tokens |= {letter.encode(): gguf.TokenType.NORMAL for letter in string.ascii_lowercase}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(layers)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")

    chance = np.random.default_rng(0)
    output = chance.standard_normal((len(tokens), width), np.float32)
    output[: -len(string.ascii_lowercase)] = 0
    writer.add_tensor("output.weight", output)
    writer.add_tensor("token_embd.weight", chance.standard_normal((len(tokens), width), np.float32))
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            weights = chance.standard_normal((width, width), np.float32) / width**0.5
            writer.add_tensor(f"blk.{layer}.{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

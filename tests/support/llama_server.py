"""A real llama-server, on a tiny model with random weights."""

import shutil
import socket
import string
import subprocess

import gguf
import numpy as np

PROGRAM = shutil.which("llama-server")
WIDTH, CONTEXT = 64, 8192


def make_gguf(path):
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
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")

    chance = np.random.default_rng(0)
    output = chance.standard_normal((len(tokens), WIDTH), np.float32)
    output[: -len(string.ascii_lowercase)] = 0
    writer.add_tensor("output.weight", output)
    writer.add_tensor("token_embd.weight", chance.standard_normal((len(tokens), WIDTH), np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", chance.standard_normal((WIDTH, WIDTH), np.float32) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaServer:
    def __init__(self, model, *flags):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        address = ("--host", "127.0.0.1", "--port", str(port))
        command = [PROGRAM, "--model", model, *address, "--threads", "1", "--parallel", "2", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

"""Usage: wide_model.py LLAMA_CPP_DIR FOLDER

Two layers of Llama 3 8B's shape: FOLDER/model.gguf with random weights, and a config.json for
vLLM, which makes its own. The vocabulary is small, so that it weighs as little as beside 32 layers.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, WORDS, CONTEXT = 2, 4096, 14336, 32, 8, 8192, 16384
KV_WIDTH = WIDTH // HEADS * KV_HEADS
WEIGHTS = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_WIDTH, WIDTH),
    "attn_v": (KV_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def write_gguf(source: Path, path: Path) -> None:
    sys.path.insert(0, str(source / "gguf-py"))
    writer = importlib.import_module("gguf").GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("none")
    shapes, norms = {"token_embd": (WORDS, WIDTH)}, ["output_norm"]
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in WEIGHTS.items()}
        norms += f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) * shape[1] ** -0.5
        writer.add_tensor(f"{name}.weight", values.astype(np.float16))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": WORDS,
        "max_position_embeddings": CONTEXT,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_gguf(source, folder / "model.gguf")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

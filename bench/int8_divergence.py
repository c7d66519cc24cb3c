"""Measures how far int8 products, in all layers, move a language model's predictions.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/int8_divergence.py [--help]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import flexattn as fa

LIMIT = 5e-4


def attend(
    _module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *_mask: Any,
    scaling: float,
    **_rest: Any,
) -> tuple[torch.Tensor, None]:
    out: Any = fa.attention(q, k, v, mask_mod="q >= kv", scale=scaling, products="int8")
    return out.transpose(1, 2), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, nargs="+", help="files of text, each a prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="the most of each prompt")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    transformers.AttentionInterface.register("int8", attend)

    def predict(ids: torch.Tensor, implementation: str) -> torch.Tensor:
        model.set_attn_implementation(implementation)
        return torch.log_softmax(model(ids, use_cache=False).logits[0], dim=-1)

    worst = 0.0
    for path in options.text:
        ids = torch.tensor([tokenizer.encode(path.read_text("utf-8"))[: options.tokens]])
        exact = predict(ids, "sdpa")
        divergence = (exact.exp() * (exact - predict(ids, "int8"))).sum(-1).mean().item()
        print(f"{path}: {ids.numel()} tokens, mean KL divergence {divergence:.1e}")
        worst = max(worst, divergence)
    if worst > LIMIT:
        sys.exit(f"the divergence is above {LIMIT}")


if __name__ == "__main__":
    main()

"""Runs a pretrained language model with two ways of choosing each query's keys, MoBA and Quest, and
prints its perplexity on a text beside that of full attention.

Both give each block of keys a score for each query, and keep the best few and the query's own.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import flexattn as fa

BLOCK = 64


def moba(q: Tensor, blocks: Tensor) -> Tensor:
    """The query's product with a block's mean key."""
    return q @ blocks.mean(3).mT


def quest(q: Tensor, blocks: Tensor) -> Tensor:
    """A bound on the query's product with any key of a block."""
    return q.clamp(min=0) @ blocks.amax(3).mT + q.clamp(max=0) @ blocks.amin(3).mT


def attend(
    score: Callable[[Tensor, Tensor], Tensor],
    count: int,
    _module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_mask: Any,
    scaling: float,
    **_rest: Any,
) -> tuple[Tensor, None]:
    blocks = k.unflatten(2, (-1, BLOCK)).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    own = torch.arange(q.shape[2])[:, None] // BLOCK
    index = torch.arange(blocks.shape[2])
    # The first block holds the model's attention sink, so it always stays.
    scores = score(q, blocks).masked_fill((index == own) | (index == 0), torch.inf)
    best = scores.masked_fill(index > own, -torch.inf).topk(min(count, len(index)))
    selected = best.indices.masked_fill(best.values == -torch.inf, -1)
    out = fa.attention(
        q, k, v, mask_mod="q >= kv", scale=scaling, selected=selected, selected_block=BLOCK
    )
    return out.transpose(1, 2), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="the most to read")
    parser.add_argument("--blocks", type=int, default=8, help=f"of {BLOCK} keys, for each query")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode(options.text.read_text("utf-8"))[: options.tokens]
    if len(tokens) < BLOCK or options.blocks < 2:
        parser.error(f"it needs at least {BLOCK} tokens of text, and 2 blocks")
    ids = torch.tensor([tokens[: len(tokens) // BLOCK * BLOCK]])
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    for score in (moba, quest):
        chosen = functools.partial(attend, score, options.blocks)
        transformers.AttentionInterface.register(score.__name__, chosen)
    for name in ("sdpa", "moba", "quest"):
        model.set_attn_implementation(name)
        print(f"{name:6} perplexity {model(ids, labels=ids, use_cache=False).loss.exp():.2f}")


if __name__ == "__main__":
    main()

"""Times masks by which each query chooses 4 blocks of 64 keys, over dense causal attention.

Each call has new choices, and is timed with its `create_block_mask`.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flexattn.torch import create_block_mask, flex_attention

Mod = Callable[..., Any]
BLOCK, COUNT = 64, 4


def masks(heads: int, length: int) -> dict[str, Mod]:
    blocks = length // BLOCK
    gates = torch.rand(1, heads, length, blocks)
    past = gates.masked_fill(torch.arange(blocks) > torch.arange(length)[:, None] // BLOCK, -1)
    ids, past_ids = gates.topk(COUNT).indices, past.topk(COUNT).indices
    chosen, earlier = (gates.bool().zero_().scatter_(-1, x, True) for x in (ids, past_ids))
    return {
        "`chosen[b, h, q, kv // 64]`": lambda b, h, q, kv: chosen[b, h, q, kv // BLOCK],
        "The same, and `q >= kv`": lambda b, h, q, kv: earlier[b, h, q, kv // BLOCK] & (q >= kv),
        "`chosen[b, h // 4, q, kv // 64]`": lambda b, h, q, kv: chosen[b, h // 4, q, kv // BLOCK],
        "`chosen[b, h, q // 16, kv // 64]`": lambda b, h, q, kv: chosen[b, h, q // 16, kv // BLOCK],
        "`(ids[b, h, q] == kv // 64).any()`": lambda b, h, q, kv: (ids[b, h, q] == kv >> 6).any(),
        "Chosen blocks or a window of 128, causal": lambda b, h, q, kv: (
            (earlier[b, h, q, kv // BLOCK] | (q - kv < 128)) & (q >= kv)
        ),
    }


def seconds(mod: Mod, inputs: list[Tensor]) -> float:
    query, key, value = inputs
    _, heads, length, _ = query.shape
    start = time.perf_counter()
    mask = create_block_mask(mod, 1, heads, length, length, "cpu")
    out = flex_attention(query, key, value, block_mask=mask, enable_gqa=True)
    if out.requires_grad:
        torch.autograd.grad(out, inputs, out)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"heads": 8, "length": 4096, "dim": 64, "runs": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backward", action="store_true", help="time both passes")
    parser.add_argument("--json", action="store_true", help="print every run's ratio")
    options = parser.parse_args()

    make = functools.partial(torch.randn, requires_grad=options.backward)
    inputs = [make(1, options.heads // group, options.length, options.dim) for group in (1, 4, 4)]
    ratios: dict[str, list[float]] = {}
    for _ in range(options.runs):
        dense = seconds(lambda b, h, q, kv: q >= kv, inputs)
        for name, mod in masks(options.heads, options.length).items():
            ratios.setdefault(name, []).append(seconds(mod, inputs) / dense)
    if options.json:
        print(json.dumps(ratios))
        return
    print("| Mask | Time over dense causal |\n|---|---:|")
    for name, found in ratios.items():
        print(f"| {name} | {statistics.median(found):.2f} |")


if __name__ == "__main__":
    main()

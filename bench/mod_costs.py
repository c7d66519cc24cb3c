"""Times attention with mods of many kinds, over the time of plain attention at head size 64.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/mod_costs.py
"""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch

import flexattn as fa

HEADS, KEYS, DIM = 4, 2048, 64
QUERIES = {"prefill": 512, "chunk": 48, "decode": 1}
ROUNDS = 5

T5_BUCKET = (
    "where(abs(q - kv) < 8, abs(q - kv), min(8 + int(log(max(abs(q - kv), 1) / 8) * 2.885), 15))"
)
SCORE_MODS = {
    "ALiBi": "score + (kv - q) / 1024",
    "a decay on int64 times": "score - abs(millis[q] - millis[kv]) / 1e9",
    "a decay on float64 times": "score - abs(seconds[q] - seconds[kv]) / 1e6",
    "T5's buckets": f"score + bias[h, {T5_BUCKET}]",
    "buckets of times": "score + bias[h, int(log(1 + abs(millis[q] - millis[kv])))]",
    "buckets in two dimensions": (
        "score + bias[h, int(log2(1 + abs(q // 45 - kv // 45) + abs(q % 45 - kv % 45)))]"
    ),
    "a hash": "score + ((((q * 6364136223846793005) ^ kv) * 1442695040888963407) >> 20) % 10 / 10",
}
MASK_MODS = {
    "a dot product as a mask": "dot(e[q], e[kv]) > 0",
    "a dense int64 mask": "dense[q, kv] != 0",
}


def seconds_of(plan: fa.Plan, tensors: tuple[torch.Tensor, ...], out: torch.Tensor) -> float:
    start = time.perf_counter()
    plan.run(*tensors, out=out)
    return time.perf_counter() - start


def cost(queries: int, **options: Any) -> float:
    q = torch.randn(1, HEADS, queries, DIM).bfloat16()
    tensors = (q, *torch.randn(2, 1, HEADS, KEYS, DIM).bfloat16())
    out = torch.empty_like(q)
    plain = fa.Plan(q, tensors[1], tensors[2], threads=1)
    plan = fa.Plan(q, tensors[1], tensors[2], threads=1, q_offset=KEYS - queries, **options)
    return statistics.median(
        seconds_of(plan, tensors, out) / seconds_of(plain, tensors, out) for _ in range(ROUNDS)
    )


def main() -> None:
    torch.manual_seed(0)
    millis = 1_700_000_000_000 + torch.randint(10**7, (KEYS,)).cumsum(0)
    tables: dict[str, Any] = {
        "millis": millis,
        "seconds": millis.double() / 1000,
        "bias": torch.randn(HEADS, 32),
        "e": torch.randn(KEYS, 16),
        "dense": torch.randint(2, (KEYS, KEYS)),
    }
    options: dict[str, dict[str, Any]] = {
        name: {"score_mod": fa.ScoreMod(text, tables)} for name, text in SCORE_MODS.items()
    }
    options |= {name: {"mask_mod": fa.MaskMod(text, tables)} for name, text in MASK_MODS.items()}
    print(f"{'':26}" + "".join(f"{kind:>9}" for kind in QUERIES))
    for name, given in options.items():
        print(f"{name:26}" + "".join(f"{cost(n, **given):9.1f}" for n in QUERIES.values()))


if __name__ == "__main__":
    main()

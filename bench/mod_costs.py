"""Times attention with mods of many kinds, over the time of plain attention at head size 64.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/mod_costs.py [--random COUNT] [WORD...]

Words pick the rows whose names have one. With --random it draws mods instead, and prints the
dearest of those in which `explain()` names a slow step, and of the others.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from typing import Any

import numpy as np

import flexattn as fa

HEADS, KEYS, DIM = 4, 2048, 64
# The queries and the KV heads.
SHAPES = {"prefill": (512, 4), "chunk": (48, 4), "grouped": (12, 1), "decode": (1, 4)}
ROUNDS = 5
LEAST_SECONDS = 0.004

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
TRANSPOSED = {"K stored [dim, len]": "k", "V stored [dim, len]": "v", "both stored so": "kv"}

GENERATOR = np.random.default_rng(0)
MILLIS = 1_700_000_000_000 + GENERATOR.integers(10**7, size=KEYS).cumsum()
TABLES: dict[str, Any] = {
    "millis": MILLIS,
    "seconds": MILLIS / 1000,
    "ids": GENERATOR.integers(100, size=KEYS, dtype=np.int32),
    "gate": GENERATOR.random(KEYS, np.float32),
    "bias": GENERATOR.standard_normal((HEADS, 32), np.float32),
    "e": GENERATOR.standard_normal((KEYS, 16), np.float32),
    "dense": GENERATOR.integers(2, size=(KEYS, KEYS)),
}

UNARY = (  # noqa: SIM905
    "abs floor exp log log1p sqrt tanh sigmoid sin cos tan erf erfc atan asinh cosh expm1 int"
).split()
BINARY = ["{} + {}", "{} * {}", "{} / {}", "{} // {}", "{} % {}", "min({}, {})", "hypot({}, {})"]
BINARY += ["atan2({}, {})", "abs({}) ** {}"]
DIFFERENCES = ["q - kv", "ids[q] - ids[kv]", "gate[q] - gate[kv]", "seconds[q] - seconds[kv]"]
DIFFERENCES += ["millis[q] - millis[kv]", "dot(e[q], e[kv])", "q * 0.01 + gate[kv]"]


def random_mod(draw: random.Random) -> str:
    """Up to three operations on a difference, as a bias, a table's index or a condition."""
    term = f"({draw.choice(DIFFERENCES)})"
    for _ in range(draw.randint(1, 3)):
        if draw.random() < 0.5:
            term = f"{draw.choice(UNARY)}({term})"
        else:
            term = f"({draw.choice(BINARY).format(term, draw.choice(['3', '0.7', '(h + 2)']))})"
    return draw.choice(
        [
            f"score + clamp({term}, -4, 4)",
            f"score + bias[h, clamp(int({term}), 0, 31)]",
            f"where({term} > 0.5, score, score - 1)",
        ]
    )


def normal(*shape: int, transposed: bool = False) -> Any:
    """In bf16. A transposed one has its last two dimensions swapped in memory."""
    if transposed:
        return normal(*shape[:-2], shape[-1], shape[-2]).mT
    return fa.Tensor(GENERATOR.standard_normal(shape, np.float32)).to("bf16").torch()


class Call:
    def __init__(self, shape: str, transposed: str = "", **options: Any) -> None:
        queries, kv_heads = SHAPES[shape]
        q = normal(1, HEADS, queries, DIM)
        k, v = (normal(1, kv_heads, KEYS, DIM, transposed=name in transposed) for name in "kv")
        self.tensors = tuple(fa.Tensor(tensor) for tensor in (q, k, v))
        self.out = fa.Tensor.empty(q.shape, "bf16")
        self.plan = fa.Plan(*self.tensors, threads=1, q_offset=KEYS - queries, **options)
        self.seconds()

    def seconds(self) -> float:
        runs, start = 0, time.thread_time()
        while (elapsed := time.thread_time() - start) < LEAST_SECONDS:
            self.plan.run(*self.tensors, out=self.out)
            runs += 1
        return elapsed / runs

    def over(self, plain: Call) -> list[float]:
        return [self.seconds() / plain.seconds() for _ in range(ROUNDS)]


def measure(words: list[str]) -> dict[str, dict[str, list[float]]]:
    """For each row and shape, the ratio of each round."""
    rows: dict[str, dict[str, Any]] = {
        name: {"score_mod": fa.ScoreMod(text, TABLES)} for name, text in SCORE_MODS.items()
    }
    rows |= {name: {"mask_mod": fa.MaskMod(text, TABLES)} for name, text in MASK_MODS.items()}
    rows |= {name: {"transposed": which} for name, which in TRANSPOSED.items()}
    plain = {shape: Call(shape) for shape in SHAPES}
    return {
        name: {shape: Call(shape, **given).over(plain[shape]) for shape in SHAPES}
        for name, given in rows.items()
        if not words or any(word in name for word in words)
    }


def print_table(rows: dict[str, dict[str, list[float]]]) -> None:
    print(f"{'':26}" + "".join(f"{shape:>9}" for shape in SHAPES))
    for name, costs in rows.items():
        print(f"{name:26}" + "".join(f"{statistics.median(cost):9.1f}" for cost in costs.values()))


def print_dearest(count: int) -> None:
    draw, plain = random.Random(0), Call("chunk")
    found = []
    for _ in range(count):
        text = random_mod(draw)
        call = Call("chunk", score_mod=fa.ScoreMod(text, TABLES))
        slow = [line for line in call.plan.explain().splitlines() if line.startswith("slow")]
        found.append((statistics.median(call.over(plain)), text, slow))
    found.sort(reverse=True)
    for named in (True, False):
        for cost, text, slow in [each for each in found if bool(each[2]) == named][:6]:
            print(f"{cost:5.1f}  {text}", *slow, sep="\n       ")
    median = statistics.median(cost for cost, _, _ in found)
    print(f"median {median:.1f}; {sum(cost > 4 for cost, _, _ in found)} of {count} above 4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, metavar="COUNT")
    parser.add_argument("--json", action="store_true", help="print every round's ratio")
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    if arguments.random:
        print_dearest(arguments.random)
    elif arguments.json:
        print(json.dumps(measure(arguments.words)))
    else:
        print_table(measure(arguments.words))


if __name__ == "__main__":
    main()

"""Measures what calling from Python costs: on a repeated call, and on the first of its kind.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/python_overhead.py

It exits with status 1 if a figure misses its target.
"""

from __future__ import annotations

import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import flexattn as fa
from flexattn import _core

REPEATED_TARGET_US = 100
FIRST_TARGET_US = 5000
HEADS = 8
ROUNDS = 500

Convert = Callable[[Any], Any]


def microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - start) / 1000


def inputs(convert: Convert, q_len: int, kv_len: int) -> list[Any]:
    random = np.random.default_rng(0)
    shapes = [(1, HEADS, length, 64) for length in (q_len, kv_len, kv_len)]
    return [convert(random.standard_normal(shape, np.float32)) for shape in shapes]


def variants(convert: Convert) -> dict[str, dict[str, Any]]:
    slopes = convert(np.linspace(0.01, 0.1, HEADS, dtype=np.float32))
    doc = convert(np.arange(128) // 100)

    def alibi(score: fa.Expr, b: fa.Expr, h: fa.Expr, q: fa.Expr, kv: fa.Expr) -> Any:
        return score + slopes[h] * (kv - q)

    def packed(b: fa.Expr, h: fa.Expr, q: fa.Expr, kv: fa.Expr) -> Any:
        return (q >= kv) & (doc[q] == doc[kv])

    return {
        "No mod": {},
        "Soft cap, as text": {"score_mod": "50 * tanh(score / 50)"},
        "ALiBi, a `ScoreMod`": {"score_mod": fa.ScoreMod(alibi)},
        "ALiBi, a function": {"score_mod": alibi},
        "Document mask, a function": {"mask_mod": packed},
        "Both, as functions": {"score_mod": alibi, "mask_mod": packed},
    }


def repeated(convert: Convert, options: dict[str, Any]) -> tuple[float, float]:
    """The C++ time of a decode step, and what the package adds. The former is that of the
    extension's own function on views, an output and mods that were all made beforehand."""
    q, k, v = inputs(convert, 1, 128)
    queries, keys, values, out = map(_core.Tensor, (q, k, v, fa.attention(q, k, v)))
    kinds: dict[str, Any] = {"score_mod": fa.ScoreMod, "mask_mod": fa.MaskMod}
    fields = {key: kinds[key](mod)._handle for key, mod in options.items()}
    bare = partial(_core.attention, queries, keys, values, out, {**fields, "q_offset": 127})
    whole = partial(fa.attention, q, k, v, q_offset=127, **options)
    # In turns, so that both see the same load.
    pairs = [(microseconds(bare), microseconds(whole)) for _ in range(ROUNDS)]
    cxx, python = map(statistics.median, zip(*pairs, strict=True))
    return cxx, python - cxx


def first_extra(*arrays: Any, **options: Any) -> float:
    call = partial(fa.attention, *arrays, **options)
    return microseconds(call) - microseconds(call)


def first_calls() -> dict[str, list[float]]:
    alibi = variants(np.asarray)["ALiBi, a function"]
    arrays = inputs(np.asarray, 128, 128)
    new_functions = [
        eval(f"lambda s, b, h, q, kv: s + (kv - q) % {n} * 0.1" + " + s * h" * (n % 4))
        for n in range(2, 22)
    ]
    return {
        "The first call of the process": [first_extra(*arrays, **alibi)],
        "A new mod": [first_extra(*arrays, score_mod=mod) for mod in new_functions],
        "A new shape": [
            first_extra(*inputs(np.asarray, 5 + 11 * n, 130 + 17 * n), **alibi) for n in range(20)
        ],
    }


def main() -> int:
    print("| First call less second | Median, µs | Worst, µs |\n|---|---|---|")
    met = True
    for name, extras in first_calls().items():
        print(f"| {name} | {statistics.median(extras):.0f} | {max(extras):.0f} |")
        met &= max(extras) < FIRST_TARGET_US

    kinds: dict[str, Convert] = {"NumPy": np.asarray}
    if importlib.util.find_spec("torch") is not None:
        kinds["PyTorch"] = importlib.import_module("torch").from_numpy
    print("\n| Repeated call | C++, µs |", *(f"Added with {kind}, µs |" for kind in kinds))
    print("|---|---|" + "---|" * len(kinds))
    for name in variants(np.asarray):
        results = [repeated(convert, variants(convert)[name]) for convert in kinds.values()]
        print(f"| {name} | {results[0][0]:.0f} |", *(f"{added:.0f} |" for _, added in results))
        met &= all(added < REPEATED_TARGET_US for _, added in results)

    print("\nThe targets are", "met" if met else "missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times whole models in transformers: with SDPA, with flexattn, frozen too, and compiled.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/transformers_speed.py [--help]

"compiled" is SDPA under torch.compile with freezing and max-autotune, which takes minutes to start.
In bfloat16, the table is followed by exit status 1 if flexattn or the frozen model misses its
target against SDPA.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import flexattn.torch
import flexattn.transformers

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = ("sdpa", "flexattn", "frozen", "compiled")
LEAST_SPEEDUPS = {"flexattn": 0.98, "frozen": 1.25}
LEAST_FROZEN_MEAN = 1.7
# A short workload is repeated for so many seconds, and its median is one round's time.
ROUND_SECONDS = 0.2


class Workload(NamedTuple):
    model: str
    batch: int
    tokens: int
    new_tokens: int = 0


WORKLOADS = {
    "minilm-1x12": Workload(ENCODER, 1, 12),
    "minilm-8x256": Workload(ENCODER, 8, 256),
    "smollm-12+24": Workload(DECODER, 1, 12, 24),
    "smollm-2048": Workload(DECODER, 1, 2048),
    "smollm-2048+64": Workload(DECODER, 1, 2048, 64),
}


@functools.cache
def load(name: str, way: str, dtype: str) -> Any:
    kind: Any = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    attention = "flexattn" if way in ("flexattn", "frozen") else "sdpa"
    model = kind.from_pretrained(name, dtype=dtype, attn_implementation=attention)
    if way == "frozen":
        flexattn.torch.freeze(model)
    elif way == "compiled":
        options: dict[str, Any] = {"freezing": True, "max_autotune": True}
        # A decoder's lengths change in every step.
        model.forward = torch.compile(model.forward, dynamic=name == DECODER, options=options)
    return model


def runner(workload: Workload, model: Any) -> Callable[[], object]:
    generator = torch.Generator().manual_seed(0)
    shape = (workload.batch, workload.tokens)
    ids = torch.randint(1000, 30000, shape, generator=generator)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if workload.model == ENCODER:
        return lambda: model(**inputs)
    count = max(workload.new_tokens, 1)  # A prefill ends with the first new token.
    return lambda: model.generate(
        **inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False
    )


def one_round(run: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(workload: Workload, ways: list[str], dtype: str, rounds: int) -> list[dict[str, float]]:
    """The seconds of each way in each round. They take turns, so a slow spell hits all."""
    models = {way: load(workload.model, way, dtype) for way in ways}
    for model in models.values():
        runner(workload._replace(new_tokens=min(workload.new_tokens, 3)), model)()
    runs = {way: runner(workload, model) for way, model in models.items()}
    return [{way: one_round(run) for way, run in runs.items()} for _ in range(rounds)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--ways", nargs="+", default=WAYS[1:3], choices=WAYS[1:])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print every round's seconds")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    torch.set_grad_enabled(False)
    ways = ["sdpa", *options.ways]
    measured = (
        (name, measure(WORKLOADS[name], ways, options.dtype, options.rounds))
        for name in options.workloads
    )
    if options.json:
        print(json.dumps({"torch": torch.__version__, **dict(measured)}))
        return 0

    speedups: dict[str, list[float]] = {way: [] for way in options.ways}
    print(f"{options.dtype}, {torch.get_num_threads()} threads: SDPA's time, and speedups over it")
    print(f"{'':15} {'sdpa, ms':>9}", *(f"{way:>9}" for way in speedups))
    for name, rounds in measured:
        for way, ratios in speedups.items():
            ratios.append(statistics.median(each["sdpa"] / each[way] for each in rounds))
        seconds = statistics.median(each["sdpa"] for each in rounds)
        latest = (f"{ratios[-1]:9.2f}" for ratios in speedups.values())
        print(f"{name:15} {seconds * 1e3:9.1f}", *latest, flush=True)
    means = {way: statistics.geometric_mean(ratios) for way, ratios in speedups.items()}
    print(f"{'geometric mean':25}", *(f"{mean:9.2f}" for mean in means.values()))

    missed = any(min(ratios) < LEAST_SPEEDUPS.get(way, 0) for way, ratios in speedups.items())
    if len(options.workloads) == len(WORKLOADS):
        missed |= means.get("frozen", LEAST_FROZEN_MEAN) < LEAST_FROZEN_MEAN
    return int(missed and options.dtype == "bfloat16")


if __name__ == "__main__":
    sys.exit(main())

"""Times a whole language model's prefill and decode in transformers, with flexattn and with SDPA.

Usage: PYTHONPATH=build/python .venv-test/bin/python bench/transformers_speed.py [--help]
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

import flexattn.transformers  # noqa: F401

IMPLEMENTATIONS = ("sdpa", "flexattn")
WARM_UP_STEPS = 2


def timed(model: Any, name: str, ids: torch.Tensor, cache: Any) -> tuple[float, torch.Tensor]:
    """The seconds that one forward pass takes, and the last token's logits."""
    model.set_attn_implementation(name)
    start = time.perf_counter()
    logits = model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits
    return time.perf_counter() - start, logits


def prefill(model: Any, ids: torch.Tensor, rounds: int) -> Any:
    """Reports the speeds, and returns the last cache. An empty dynamic cache is SDPA's best case:
    it needs no mask."""
    times: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    logits = {}
    for name in IMPLEMENTATIONS * rounds:
        cache = transformers.DynamicCache(config=model.config)
        seconds, logits[name] = timed(model, name, ids, cache)
        times[name].append(seconds)
    for name in IMPLEMENTATIONS:
        print(f"prefill  {name:9} {ids.numel() / statistics.median(times[name]):8.1f} tokens/s")
    print(f"largest difference of logits: {(logits['sdpa'] - logits['flexattn']).abs().max():.1e}")
    return cache


def filled(cache: Any, source: Any, tokens: int) -> Any:
    """Gives `cache` that many tokens, by repeating those of `source` if it has fewer."""
    for number, layer in enumerate(source.layers):
        index = torch.arange(tokens) % layer.keys.shape[2]
        cache.update(layer.keys[:, :, index], layer.values[:, :, index], number)
    return cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096, help="the prompt's length")
    parser.add_argument("--steps", type=int, default=12, help="decode steps for each set-up")
    parser.add_argument("--rounds", type=int, default=1, help="prefills for each implementation")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--decode-only", action="store_true", help="repeat a short prompt's keys")
    options = parser.parse_args()
    if min(options.tokens, options.steps, options.rounds) < 1:
        parser.error("--tokens, --steps and --rounds must be at least 1")

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype
    )
    config = model.config
    ids = torch.randint(config.vocab_size, (1, options.tokens))
    print(f"{options.model}, {options.dtype}, {options.tokens} tokens, ", end="")
    print(f"{torch.get_num_threads()} threads")

    for name in IMPLEMENTATIONS:
        prompt = transformers.DynamicCache(config=config)
        timed(model, name, ids[:, :64], prompt)
    if not options.decode_only:
        prompt = prefill(model, ids, options.rounds)

    needed = options.tokens + WARM_UP_STEPS + options.steps
    for label, room in (("dynamic", None), ("static, full", needed), ("static, half", 2 * needed)):
        caches = {
            name: filled(
                transformers.DynamicCache(config=config)
                if room is None
                else transformers.StaticCache(config=config, max_cache_len=room),
                prompt,
                options.tokens,
            )
            for name in IMPLEMENTATIONS
        }
        # The implementations take turns, so that a change in the machine's speed hits both.
        steps: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
        for name in IMPLEMENTATIONS * (WARM_UP_STEPS + options.steps):
            steps[name].append(timed(model, name, ids[:, -1:], caches[name])[0])
        for name, times in steps.items():
            speed = 1 / statistics.median(times[WARM_UP_STEPS:])
            print(f"decode   {name:9} {speed:8.1f} tokens/s  {label}")


if __name__ == "__main__":
    main()

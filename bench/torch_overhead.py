"""What flexattn.torch adds to the C++ time of a call, on the first call and on later ones.

The C++ time is that of the extension's entry point, given finished mods and tensor views. Exits
with 1 if a first call adds 5 ms to the second, or a later call 5 microseconds to the C++ time.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from flexattn import _core
from flexattn.torch import create_block_mask, flex_attention

HEADS, KEYS = 8, 128
slopes = torch.rand(HEADS)
bias = torch.rand(1, HEADS, 1, KEYS)
documents = torch.arange(KEYS) // 50
offset = torch.tensor(KEYS - 1)

layer = torch.nn.Module()
layer.register_buffer("slopes", slopes)


def neighborhood(b: Any, h: Any, q: Any, kv: Any) -> Any:
    rows = ((q // 16).clamp(3, 4) - kv // 16).abs() <= 3
    return rows & (((q % 16).clamp(3, 12) - kv % 16).abs() <= 3)


class Grid(torch.nn.Module):
    width, radius = 16, 3

    def __init__(self) -> None:
        super().__init__()
        self.bias = torch.rand(HEADS, 2 * self.radius + 1, 2 * self.radius + 1)

    def step(self, x: Any, y: Any) -> Any:
        return (x - y).clamp(-self.radius, self.radius) + self.radius

    def score_mod(self, score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        row = self.step(q // self.width, kv // self.width)
        column = self.step(q % self.width, kv % self.width)
        return 50 * torch.tanh(score / 50) + self.bias[h, row, column]


CASES: dict[str, tuple[Any, Any]] = {
    "alibi, from a module": (lambda s, b, h, q, kv: s + layer.slopes[h] * (kv - q), None),
    "softcap and 2D bias, a method": (Grid().score_mod, None),
    "2D neighborhood": (None, neighborhood),
    "softcap": (lambda s, b, h, q, kv: 50 * torch.tanh(s / 50), None),
    "alibi": (lambda s, b, h, q, kv: s + slopes[h] * (kv - q), None),
    "chained bias": (lambda s, b, h, q, kv: s + bias[b][h][q][kv], None),
    "causal with an offset": (None, lambda b, h, q, kv: q + offset >= kv),
    "alibi, causal documents": (
        lambda s, b, h, q, kv: s + slopes[h] * (kv - q),
        lambda b, h, q, kv: (q >= kv) & (documents[q] == documents[kv]),
    ),
}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object]) -> float:
    return statistics.median(seconds(call) for _ in range(201))


def measure(score_mod: Any, mask_mod: Any, dim: int) -> tuple[float, float, float]:
    """The first call's excess over the second, and the median C++ time and whole time."""
    q, k = torch.randn(1, HEADS, 1, dim), torch.randn(1, HEADS, KEYS, dim)
    mask = mask_mod and create_block_mask(mask_mod, None, None, 1, KEYS, "cpu")

    def whole() -> None:
        flex_attention(q, k, k, score_mod, mask)

    first = seconds(whole) - seconds(whole)
    # Under a mode, a call takes the long way, which shows what it gives the extension.
    with mock.patch.object(_core, "attention") as spy, torch.device("cpu"):
        whole()
    *tensors, options = spy.call_args.args
    views = [_core.Tensor(tensor) for tensor in tensors]

    def native() -> None:
        _core.attention(views[0], views[1], views[2], views[3], options)

    # Shared machines drift, so the two alternate, and the best median of each is kept.
    rounds = [(median_seconds(native), median_seconds(whole)) for _ in range(10)]
    return first, min(pair[0] for pair in rounds), min(pair[1] for pair in rounds)


def main() -> int:
    print("| Mods | First call adds, ms | C++, µs | Later calls add, µs |\n|---|---|---|---|")
    missed = False
    for index, (name, (score_mod, mask_mod)) in enumerate(CASES.items()):
        first, native, whole = measure(score_mod, mask_mod, 32 + 8 * index)
        print(f"| {name} | {first * 1e3:.2f} | {native * 1e6:.0f} | {(whole - native) * 1e6:.1f} |")
        missed |= first >= 5e-3 or whole - native > 5e-6
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

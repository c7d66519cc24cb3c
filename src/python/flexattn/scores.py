"""Ready-made score mods. Tables hold floats, and are read at call time."""

from __future__ import annotations

from numbers import Integral

from flexattn import _core
from flexattn._arrays import ArrayLike
from flexattn._expr import Captured
from flexattn._mods import ScoreMod, ScoreModLike, leaves

__all__ = ["alibi", "bias_table", "compose", "dense_bias", "relative_position", "softcap"]


def _table(values: Captured | ArrayLike, name: str) -> _core.Captured:
    return (values if isinstance(values, Captured) else Captured(values, name))._handle


def alibi(slopes: int | Captured | ArrayLike) -> ScoreMod:
    """score + slopes[h] * (kv - q). A number of heads gives the standard slopes."""
    given = int(slopes) if isinstance(slopes, int | Integral) else _table(slopes, "slopes")
    return ScoreMod(_core.alibi(given))


def softcap(cap: float) -> ScoreMod:
    """cap * tanh(score / cap)"""
    return ScoreMod(_core.softcap(cap))


def relative_position() -> ScoreMod:
    """score + (q - kv)"""
    return ScoreMod(_core.relative_position())


def bias_table(table: Captured | ArrayLike, center: int | None = None) -> ScoreMod:
    """score + table[h, clamp(kv - q + center, 0, size - 1)], for `[heads, size]` or `[size]`.
    The default center is size // 2."""
    return ScoreMod(_core.bias_table(_table(table, "table"), center))


def dense_bias(bias: Captured | ArrayLike) -> ScoreMod:
    """score + bias[b, h, q, kv], of which the first two may be left out."""
    return ScoreMod(_core.dense_bias(_table(bias, "bias")))


def compose(*mods: ScoreModLike) -> ScoreMod:
    """Applies each mod to the result of the one before it."""
    score, *position = leaves()
    for mod in mods:
        score = ScoreMod(mod)(score, *position)
    return ScoreMod(score)

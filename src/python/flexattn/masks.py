"""Ready-made mask mods. They combine with `&`, `|` and `~`.

Arrays are viewed, not copied, and a batch or head dimension of size 1 broadcasts.
"""

from __future__ import annotations

from numbers import Integral

from flexattn import _core
from flexattn._arrays import ArrayLike
from flexattn._memory import view_of
from flexattn._mods import MaskMod

__all__ = [
    "causal",
    "chunked",
    "dense",
    "dilated",
    "document",
    "neighborhood_2d",
    "padding",
    "prefix_lm",
    "sliding_window",
    "window",
]


def causal() -> MaskMod:
    """kv <= q"""
    return MaskMod(_core.causal())


def sliding_window(size: int) -> MaskMod:
    """The last `size` keys, the current one included."""
    return MaskMod(_core.sliding_window(size))


def window(left: int, right: int) -> MaskMod:
    """q - left <= kv <= q + right"""
    return MaskMod(_core.window(left, right))


def prefix_lm(length: int | ArrayLike) -> MaskMod:
    """Causal, except that every query sees the first `length`, or `length[b]`, keys."""
    given = int(length) if isinstance(length, Integral) else view_of(length)
    return MaskMod(_core.prefix_lm(given))


def document(ids: ArrayLike) -> MaskMod:
    """Keys with the query's id, before or after it. `ids` is `[length]` or `[batch, length]`."""
    return MaskMod(_core.document(view_of(ids)))


def chunked(size: int) -> MaskMod:
    """Keys in the query's chunk of `size` positions, before or after it."""
    return MaskMod(_core.chunked(size))


def dilated(step: int) -> MaskMod:
    """Keys a multiple of `step` away from the query, before or after it."""
    return MaskMod(_core.dilated(step))


def padding(lengths: ArrayLike) -> MaskMod:
    """kv < lengths[b]"""
    return MaskMod(_core.padding(view_of(lengths)))


def neighborhood_2d(height: int, width: int, kernel_height: int, kernel_width: int) -> MaskMod:
    """For tokens that are an image's pixels, row by row: the patch centred on the query, moved
    inwards at the borders, as in NATTEN."""
    return MaskMod(_core.neighborhood_2d(height, width, kernel_height, kernel_width))


def dense(visible: ArrayLike) -> MaskMod:
    """Booleans `[batch, heads, q_len, kv_len]`, of which the first two may be left out."""
    return MaskMod(_core.dense(view_of(visible)))

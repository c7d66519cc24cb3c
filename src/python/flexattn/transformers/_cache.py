"""Layers of the dynamic cache that append in place.

transformers makes every DynamicCache from the layer classes that are registered by `_layer_type`,
and tells them nothing of the model. So these do just what their base classes do, until flexattn's
attention is seen to follow one of their updates.
"""

from __future__ import annotations

import abc
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from flexattn import _core
from flexattn.torch._recording import is_recorded

# A copy leaves room for this share of its tokens, and for at least so many.
_GROWTH = 0.25
_LEAST_ROOM = 64
# torch.cat copies fewer bytes sooner than an append is checked.
_LEAST_APPENDED_TO = 1 << 16


def _with_room(old: Tensor, new: Tensor) -> Tensor:
    """`torch.cat((old, new), 2)`, at the start of a storage that has room for more."""
    batch, heads, length, dim = old.shape
    used = length + new.shape[2]
    memory = new.new_empty(batch, heads, used + max(int(used * _GROWTH), _LEAST_ROOM), dim)
    memory[:, :, :length], memory[:, :, length:used] = old, new
    memory[:, :, used:] = 0  # torch.save writes a whole storage.
    # A storage's attributes are shared by its views, and are neither copied nor pickled.
    memory.untyped_storage().flexattn_room = _core.Room(memory, used)  # type: ignore[attr-defined]
    return memory[:, :, :used]


def _is_worth_room(old: Tensor, new: Tensor) -> bool:
    """Whether a later step could use it, and torch.cat would neither promote nor refuse."""
    if torch.is_grad_enabled() or type(new) is not Tensor or is_recorded():
        return False
    x, y = old.shape, new.shape
    return (
        len(x) == len(y) == 4
        and (x[0], x[1], x[3], old.dtype) == (y[0], y[1], y[3], new.dtype)
        and old.is_cpu
        and new.is_cpu
    )


def _extended(old: Tensor, new: Tensor) -> Any:
    """The values of `torch.cat((old, new), -2)`."""
    if type(old) is Tensor and torch._C._has_storage(old):
        room = getattr(old.untyped_storage(), "flexattn_room", None)
        if room is not None and (whole := room.extend(old, new)) is not None:
            return whole
        if _is_worth_room(old, new):
            return _with_room(old, new)
    return torch.cat((old, new), -2)


class _Latest(threading.local):
    layer: weakref.ref[InPlaceLayer] | None = None


_LATEST = _Latest()


def note_attention() -> None:
    """The layer that this thread has just updated is a flexattn model's."""
    if not torch.compiler.is_compiling() and (latest := _LATEST.layer) is not None:
        _LATEST.layer = None
        if (layer := latest()) is not None:
            layer.serves_flexattn = True


class _EqualToItsBase(abc.ABCMeta):
    """transformers exports only a cache for which `type(layer) in (DynamicLayer, ...)`."""

    def __eq__(cls, other: object) -> bool:
        is_windowed = any(kind is DynamicSlidingWindowLayer for kind in cls.__mro__)
        base = DynamicSlidingWindowLayer if is_windowed else DynamicLayer
        return other is cls or (other is base and cls.__module__ == __name__)

    __hash__ = abc.ABCMeta.__hash__


class InPlaceLayer(DynamicLayer, metaclass=_EqualToItsBase):
    _layer_type = "full_attention"
    serves_flexattn = False
    keys: Any
    values: Any

    def _appends(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.serves_flexattn:
            _LATEST.layer = weakref.ref(self)
            return False
        keys = self.keys
        return self.is_initialized and bool(keys.numel() * keys.itemsize >= _LEAST_APPENDED_TO)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._appends():
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = _extended(self.keys, key_states)
        self.values = _extended(self.values, value_states)
        return self.keys, self.values


class InPlaceWindowLayer(DynamicSlidingWindowLayer, InPlaceLayer):
    _layer_type = "sliding_attention"

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A cache that records its past is cropped in every step, and would be copied anyway.
        if self.record_past or not self._appends():
            return super().update(key_states, value_states, *args, **kwargs)
        self.cumulative_length += key_states.shape[-2]
        keys, values = _extended(self.keys, key_states), _extended(self.values, value_states)
        first = -self.sliding_window + 1
        self.keys, self.values = keys[:, :, first:], values[:, :, first:]
        return keys, values


class InPlaceChunkLayer(InPlaceWindowLayer):
    _layer_type = "chunked_attention"

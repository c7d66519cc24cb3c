"""Continuous batching: ragged calls that read transformers' paged cache where it lies.

transformers has no registry for this, and its manager refuses every implementation but its own. So
`install` wraps that check, and the first flexattn model to pass it wraps the cache's `update`. For
a model with another implementation, both do just what they did.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from flexattn._errors import UnsupportedError
from flexattn._options import KeyValues, RaggedBatch

from ._call import Call, RaggedStep

NAMES = ("flexattn", "paged|flexattn")
# The keywords under which the cache's `update` hands attention a Layer, and the layer's window.
LAYER = "flexattn_layer"
WINDOW = "flexattn_window"


class Group:
    """The layers of one cache that share a page table."""

    def __init__(self, allocator: Any) -> None:
        self.window: int | None = getattr(allocator, "sliding_window", None)
        # Each layer's [pages, page_size, kv_heads, dim] keys and values. Latents have none.
        self.pages: dict[int, tuple[Tensor, Tensor]] = getattr(allocator, "_kv_page_views", {})
        # A model may transform what the cache returns, and then needs all of it. A layer gets an
        # entry here once it has been seen to pass that straight on to attention.
        self.direct: dict[int, KeyValues] = {}
        self._plans: dict[bool, RaggedStep] = {}

    def allow_direct(self, layer: int) -> None:
        if layer in self.pages and layer not in self.direct:
            # The layers' views start at different places in one buffer, and a plan has one size.
            count = min(len(keys) for keys, _ in self.pages.values())
            keys, values = (x[:count] for x in self.pages[layer])
            if self.window is None:
                self.direct[layer] = KeyValues(keys.transpose(1, 2), values.transpose(1, 2))
            else:
                # A window is a ring that starts anywhere in a page, so each token is a page.
                self.direct[layer] = KeyValues(
                    *(x.flatten(0, 1)[:, :, None] for x in (keys, values))
                )

    def start_step(self) -> None:
        self._plans.clear()

    def plans(self, q_starts: Tensor, kv_starts: Tensor, slots: Any = None) -> RaggedStep:
        """For packed keys, or with `slots`, which are the read and write indices, for pages."""
        paged = slots is not None
        if paged not in self._plans:
            keys = self._page_table(kv_starts, *slots) if paged else {"kv_starts": kv_starts}
            batch = RaggedBatch(q_starts, window=self.window, **keys)
            self._plans[paged] = RaggedStep(batch)
        return self._plans[paged]

    def _page_table(self, kv_starts: Tensor, reads: Tensor, writes: Tensor) -> dict[str, Any]:
        page_size = next(iter(self.direct.values())).k.shape[2]
        lengths = kv_starts.diff()
        if self.window is not None:
            # In place of each request's one new token, a window's read index has a marker.
            reads = reads.index_put((kv_starts[1:] - 1,), writes)
        firsts = kv_starts[:-1, None] + torch.arange(0, int(lengths.max()), page_size)
        table = reads[firsts.clamp(max=len(reads) - 1)] // page_size
        return {"kv_lens": lengths, "page_table": table}


class Layer(NamedTuple):
    """What the cache returned for one layer. With `slots`, that is only the new tokens."""

    group: Group
    number: int
    key: Tensor
    value: Tensor
    slots: tuple[Tensor, Tensor] | None


def attend(call: Call, layer: Layer, q_starts: Tensor, kv_starts: Tensor) -> Tensor:
    """A plain, causal call of a step."""
    group = layer.group
    unchanged = call.key is layer.key and call.value is layer.value
    if layer.slots is None:
        if unchanged:
            group.allow_direct(layer.number)
        keys = KeyValues(call.key[0].transpose(0, 1), call.value[0].transpose(0, 1))
    elif unchanged:
        keys = group.direct[layer.number]
    else:
        raise changed_midway(layer)
    return group.plans(q_starts, kv_starts, layer.slots).run(call, keys)


def changed_midway(layer: Layer) -> UnsupportedError:
    return UnsupportedError(
        f"layer {layer.number} calls attention differently than in earlier steps of continuous "
        "batching, and can no longer read the paged cache in place"
    )


def _is_unpadded(key: Tensor, kwargs: dict[str, Any]) -> bool:
    return int(kwargs["cu_seq_lens_q"][-1]) == key.shape[2]


def _wrap_update(update: Any) -> Any:
    @functools.wraps(update)
    def wrapper(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if self.config._attn_implementation not in NAMES:
            return update(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        kwargs[WINDOW] = getattr(allocator, "sliding_window", None)
        if torch.compiler.is_compiling() or not (
            key_states.is_cpu and _is_unpadded(key_states, kwargs)
        ):
            return update(self, key_states, value_states, layer_idx, kwargs)

        group = vars(allocator).get("flexattn_group")
        if group is None:
            group = allocator.flexattn_group = Group(allocator)
        if layer_idx == allocator.layer_indices[0]:
            group.start_step()
        reads, writes = (kwargs[name][allocator.index] for name in ("read_index", "write_index"))
        # Several new tokens would overwrite keys in a ring that the first of them still sees.
        fits = group.window is None or kwargs["max_length_q"] == 1
        slots = (reads, writes) if layer_idx in group.direct and len(reads) and fits else None
        if slots is not None:
            # With nothing to read, the cache only writes.
            kwargs["read_index"] = [reads[:0]] * len(kwargs["read_index"])
        key, value = update(self, key_states, value_states, layer_idx, kwargs)
        kwargs[LAYER] = Layer(group, layer_idx, key, value, slots)
        return key, value

    return wrapper


@functools.cache
def _wrap_the_cache() -> None:
    cache = continuous_batching.PagedAttentionCache
    cache.update = _wrap_update(cache.update)


def install() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def wrapper(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation in NAMES:
            _wrap_the_cache()
        else:
            switch(self, model, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = wrapper

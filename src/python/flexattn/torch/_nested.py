"""Attention on nested tensors, whose sequences have lengths of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._tracer import Mod

# Attention on ordinary tensors, with a mask mod or None, and whether it is causal.
Dense = Callable[[Tensor, Tensor, Tensor, Mod | None, bool], Tensor]


def _bounds(tensor: Any) -> tuple[Tensor, Tensor]:
    """Where each sequence begins and ends among the values. There may be gaps between them."""
    offsets, lengths = tensor.offsets(), tensor.lengths()
    return offsets[:-1], offsets[1:] if lengths is None else offsets[:-1] + lengths


def _own_sequence(query: Any, key: Any, causal: bool) -> Mod:
    (q_begins, q_ends), (kv_begins, kv_ends) = _bounds(query), _bounds(key)
    rows = torch.arange(query.values().shape[-2], device=query.device)
    owners = (torch.searchsorted(q_begins, rows, right=True) - 1).clamp(min=0)
    first, begins, ends = q_begins[owners], kv_begins[owners], kv_ends[owners]
    if causal:
        ends = torch.minimum(ends, begins + rows - first + 1)
    ends = torch.where((rows >= first) & (rows < q_ends[owners]), ends, begins)
    return lambda b, h, q, kv: (kv >= begins[q]) & (kv < ends[q])


def _jagged(dense: Dense, query: Any, key: Any, value: Any, causal: bool) -> Tensor:
    """One call on all the values, whose mask keeps the sequences apart."""
    ragged = query._ragged_idx
    if not ragged == key._ragged_idx == value._ragged_idx or ragged == query.dim() - 1:
        raise ValueError(
            "query, key and value must be ragged in one dimension, which is not the last: "
            f"{query.shape}, {key.shape} and {value.shape}"
        )
    is_length = ragged == query.dim() - 2
    for other in (value,) if is_length else (value, query):
        # Equal offsets in different tensors give different sizes.
        if other.shape[ragged] != key.shape[ragged] and not all(
            map(torch.equal, _bounds(other), _bounds(key))
        ):
            raise ValueError(f"the sequences of {key.shape} and {other.shape} have other lengths")
    mask = _own_sequence(query, key, causal) if is_length else None
    out = dense(query.values(), key.values(), value.values(), mask, causal and not is_length)
    return torch.nested.nested_tensor_from_jagged(
        out,
        query.offsets(),
        query.lengths(),
        ragged,
        query._maybe_min_seqlen,
        query._maybe_max_seqlen,
    )


def attend(dense: Dense, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """`causal` aligns the first query of each sequence with its first key."""
    tensors = (query, key, value)
    if not all(t.is_nested and t.layout is query.layout for t in tensors):
        raise ValueError("query, key and value must all be nested, with one layout, or none be")
    if not query.size(0) == key.size(0) == value.size(0):
        raise ValueError(
            f"query, key and value have {[t.size(0) for t in tensors]} sequences, not one number"
        )
    if query.layout is torch.jagged:
        return _jagged(dense, query, key, value, causal)
    parts = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    return torch.nested.as_nested_tensor([dense(q, k, v, None, causal) for q, k, v in parts])

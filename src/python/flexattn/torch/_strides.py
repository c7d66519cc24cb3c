"""The strides that PyTorch gives the results of its own attention."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _is_traced() -> bool:
    """Strides are then symbols, or those of another tensor, and the compiler's to choose."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _dense(shape: Sequence[int], innermost_first: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def _with_strides(out: Tensor, strides: Sequence[int]) -> Tensor:
    own, shape = out.stride(), out.shape
    if own == strides or 0 in shape:
        return out
    if all(size == 1 or x == y for size, x, y in zip(shape, own, strides, strict=True)):
        return out.as_strided(shape, strides)
    return out.new_empty_strided(shape, strides).copy_(out)


def like_flex_attention(out: Tensor, query: Tensor) -> Tensor:
    """In the order of the query's strides, but with contiguous rows."""
    if _is_traced():
        return out
    order = sorted((3, 2, 1, 0), key=query.stride().__getitem__)
    strides = _dense(out.shape, order)
    if strides[3] != 1:
        strides = _dense(out.shape, [3, *(dim for dim in order if dim != 3)])
    return _with_strides(out, strides)


def like_sdpa(out: Tensor, inputs: Sequence[Tensor], mask: object, dropout: float) -> Tensor:
    """Those of `empty_like(query)` where PyTorch's fused CPU kernel would run, and else row-major.
    On a GPU PyTorch's depend on the kernel that it picks, and ours follow the query."""
    query, key, value = inputs
    if query.is_cuda:
        return out
    is_fused = (
        query.is_cpu
        and not dropout
        and query.dim() in (3, 4)
        and query.shape == out.shape
        and key.shape[:-3] == value.shape[:-3] == query.shape[:-3]
        and key.dim() == value.dim() == query.dim()
        and key.shape[-3] == value.shape[-3]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and not (
            isinstance(mask, Tensor) and (mask.requires_grad or mask.dim() not in (2, query.dim()))
        )
    )
    if _is_traced():
        return out if is_fused else out.contiguous()
    if is_fused:
        return _with_strides(out, torch.empty_like(query, device="meta").stride())
    return _with_strides(out, _dense(out.shape, range(out.dim() - 1, -1, -1)))

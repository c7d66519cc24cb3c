"""scaled_dot_product_attention: PyTorch's broadcasting rules around `attend`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from . import _nested
from ._attend import attend, autocast
from ._native import Problem
from ._repeats import recall, remember
from ._strides import like_sdpa
from ._tracer import Mod


def _leading_shape(*shapes: Sequence[int]) -> list[int]:
    """What the dimensions before the last two broadcast to. The shapes have one rank."""
    common = list(shapes[0][:-2])
    for shape in shapes[1:]:
        for dim in range(len(common)):
            if common[dim] == 1:
                common[dim] = shape[dim]
            elif shape[dim] != 1 and shape[dim] != common[dim]:
                raise RuntimeError(f"query, key and value do not broadcast: {shapes}")
    return common


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _as_4d(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    if tensor.shape[-3] != heads and tensor.shape[-3] != 1:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    shape = (*batch, heads, *tensor.shape[-2:])
    if tensor.shape != shape:
        tensor = tensor.expand(shape)
    return tensor if len(batch) == 1 else tensor.flatten(0, -4)


def _reader(mask: Tensor, scores: list[int]) -> Mod:
    """Reads a mask that broadcasts to the shape `scores`, whose batch dimensions are flattened."""
    rank = mask.dim()
    if rank > len(scores) or any(
        size != 1 and size != scores[dim - rank] for dim, size in enumerate(mask.shape)
    ):
        raise RuntimeError(f"attn_mask of shape {list(mask.shape)} does not broadcast to {scores}")
    batch = tuple(scores[:-3]) if len(scores) > 4 else ()

    def read(b: Any, h: Any, q: Any, kv: Any) -> Any:
        outer = [b // math.prod(batch[d + 1 :]) % size for d, size in enumerate(batch)]
        index = [*outer, h, q, kv] if batch else [b, h, q, kv]
        return mask[tuple(0 if n == 1 else index[d - rank] for d, n in enumerate(mask.shape))]

    return read


def _causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return q >= kv


def _causal_bias(bias: Any, scores: list[int]) -> Mod:
    """As in PyTorch, the sizes count only where the bias differs from `is_causal`."""
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if rows == columns or bias.variant.name == "UPPER_LEFT":
        return _causal
    if rows not in (1, scores[-2]) or columns not in (1, scores[-1]):
        raise RuntimeError(f"a CausalBias of {rows} x {columns} does not broadcast to {scores}")
    q_step, kv_step = int(rows != 1), int(columns != 1)
    return lambda b, h, q, kv: q * q_step + (columns - rows) >= kv * kv_step


def _is_causal_bias(mask: object) -> bool:
    """A torch.nn.attention.bias.CausalBias is a tensor without values. Its module is slow to
    import."""
    return any(kind.__name__ == "CausalBias" for kind in type(mask).__mro__)


def _mods(mask: Tensor | None, scores: list[int], causal: bool) -> tuple[Mod | None, Mod | None]:
    if mask is None:
        return None, _causal if causal else None
    if _is_causal_bias(mask):
        if causal:
            raise ValueError("a CausalBias does not go with is_causal=True")
        return None, _causal_bias(mask, scores)
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"attn_mask must be boolean or a float, not {mask.dtype}")
    # A view gives a mask without memory, such as flexattn.transformers makes, its values.
    read = _reader(mask if type(mask) is Tensor else mask.view(mask.shape), scores)
    if 0 in scores:
        return None, None
    if mask.dtype is not torch.bool:
        return lambda score, *at: score + read(*at), _causal if causal else None
    return None, (lambda *at: _causal(*at) & read(*at)) if causal else read


def _needs_other_derivatives(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a forward-mode derivative is being taken, or a second one by torch.func."""
    if torch.compiler.is_compiling():
        return False
    levels = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    if _functorch.TransformType.Jvp in levels or levels.count(_functorch.TransformType.Grad) > 1:
        return True
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def _unfused(
    inputs: Sequence[Tensor], mask: Any, causal: bool, dropout: float, **options: Any
) -> Any:
    """PyTorch's own formula, which has every derivative, and holds all the scores."""
    query, key, value = inputs
    rows = torch.arange(query.shape[-2], device=query.device)[:, None]
    columns = torch.arange(key.shape[-2], device=query.device)
    if _is_causal_bias(mask):
        mask = _causal_bias(mask, [len(rows), len(columns)])
    if mask is not None and not isinstance(mask, Tensor):
        mask = mask(0, 0, rows, columns)
    bias = query.new_zeros(()) if mask is None or mask.dtype is torch.bool else mask
    if mask is not None and mask.dtype is torch.bool:
        bias = torch.where(mask, bias, -math.inf)
    if causal:
        bias = torch.where(rows >= columns, bias, -math.inf)
    formula = torch.ops.aten._scaled_dot_product_attention_math
    return formula(query, key, value, bias, dropout, **options)[0]


def _dense(
    inputs: Sequence[Tensor],
    mask: Tensor | Mod | None,
    is_causal: bool,
    dropout: float,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, Problem | None]:
    """The output, and the problem from `attend`. `mask` is the caller's, or a mask mod of the
    query and the key alone."""
    inputs = query, key, value = autocast(*inputs)
    if query.dtype is not key.dtype or query.dtype is not value.dtype:
        raise RuntimeError(
            f"query, key and value must have one dtype: {query.dtype}, {key.dtype}, {value.dtype}"
        )
    ranks = (query.dim(), key.dim(), value.dim())
    if min(ranks) < 2:
        raise RuntimeError(f"query, key and value must have 2 dimensions or more, not {ranks}")
    rank = max(4, *ranks)
    query, key, value = _with_rank(query, rank), _with_rank(key, rank), _with_rank(value, rank)

    q, k, v = query.shape, key.shape, value.shape
    if q[-1] != k[-1] or k[-2] != v[-2]:
        raise RuntimeError(f"query, key and value do not fit together: {q}, {k} and {v}")
    if enable_gqa:
        if 0 in (k[-3], v[-3]) or q[-3] % k[-3] != 0 or q[-3] % v[-3] != 0:
            raise RuntimeError(f"{k[-3]} key and {v[-3]} value heads must divide {q[-3]} heads")
        batch, heads = _leading_shape(q[:-1], k[:-1], v[:-1]), q[-3]
    else:
        *batch, heads = _leading_shape(q, k, v)
    kv_heads = k[-3] if k[-3] == v[-3] else heads
    scores = [*batch, heads, q[-2], k[-2]]

    table = mask if isinstance(mask, Tensor) else None
    score_mod, mask_mod = _mods(table, scores, is_causal)
    if _needs_other_derivatives((*inputs, None if _is_causal_bias(table) else table)):
        return _unfused(inputs, mask, is_causal, dropout, scale=scale, enable_gqa=enable_gqa), None
    out, _, _, problem = attend(
        _as_4d(query, batch, heads),
        _as_4d(key, batch, kv_heads),
        _as_4d(value, batch, kv_heads),
        score_mod=score_mod,
        mask_mod=mask_mod if mask is None or isinstance(mask, Tensor) else mask,
        scale=scale,
        dropout=dropout,
    )
    if max(ranks) != 4:
        out = out.view([*batch, heads, q[-2], v[-1]][-max(ranks) :])
    return like_sdpa(out, inputs, table, dropout), problem


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention.

    The tensors are `[..., heads, length, dim]`, of rank 2 or more, and broadcast, or are nested.
    `attn_mask` is boolean, true where a key is visible, or a float that is added to the scores.
    `is_causal` aligns the first query with the first key.
    """
    settings = (attn_mask, is_causal, dropout_p, scale, enable_gqa)
    found = recall(query, key, value, settings)
    if type(found) is Tensor:
        return found

    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not a {type(attn_mask).__name__}")
    if not (query.is_nested or key.is_nested or value.is_nested):
        out, problem = _dense((query, key, value), *settings)
        if found is not None:
            remember(found, (query, key, value), settings, problem, (out,))
        return out
    if attn_mask is not None:
        raise ValueError("attn_mask does not go with nested tensors")

    def dense(q: Tensor, k: Tensor, v: Tensor, mask: Mod | None, causal: bool) -> Tensor:
        return _dense((q, k, v), mask, causal, dropout_p, scale, enable_gqa)[0]

    return _nested.attend(dense, query, key, value, is_causal)

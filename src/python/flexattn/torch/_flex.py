"""flex_attention: PyTorch's checks and results around `attend`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.attention.flex_attention as torch_flex
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

from ._attend import attend, autocast
from ._block_mask import TorchBlockMask, operands_of
from ._repeats import recall, remember
from ._strides import like_flex_attention
from ._tracer import Mod

# PyTorch's mask for "no mask" has one block of this size, and fits tensors of any length.
_UNBOUNDED_BLOCK = 1 << 30


def _check_tensors(
    query: Tensor, key: Tensor, value: Tensor, block_mask: TorchBlockMask | None, enable_gqa: bool
) -> None:
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError(
            "flex_attention takes no nested tensors, nor does PyTorch's: use "
            "scaled_dot_product_attention, or a document mask"
        )
    q, k, v = query.shape, key.shape, value.shape
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        raise NotImplementedError(f"query, key and value must be 4D, but are {q}, {k} and {v}")
    if q[3] != k[3]:
        raise ValueError(f"query and key must have the same embedding dimension: {q} and {k}")
    if q[1] != k[1] and not enable_gqa:
        raise ValueError(f"query has {q[1]} heads and key {k[1]}: pass enable_gqa=True")
    if q[1] != k[1] and (k[1] == 0 or q[1] % k[1] != 0):
        raise ValueError(f"the {q[1]} query heads are not a multiple of the {k[1]} key heads")
    if q[0] != k[0] and k[0] != 1:
        raise ValueError(f"key must have the query's batch size or 1: {q} and {k}")
    if block_mask is None:
        return
    if not isinstance(block_mask, TorchBlockMask):
        raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
    if block_mask.mask_mod is torch_flex._sliced_mask_mod_error:
        raise RuntimeError(
            "a sliced BlockMask has no mask_mod: assign one that adds the offset of its first row"
        )
    q_len, kv_len = block_mask.seq_lengths
    q_block, kv_block = block_mask.BLOCK_SIZE
    if (q_len != q[2] or kv_len != k[2]) and not q_block == kv_block == _UNBOUNDED_BLOCK:
        raise _LengthError(
            f"block_mask was created for lengths {q_len} x {kv_len}, but the tensors have "
            f"{q[2]} x {k[2]}: create another, or crop it with _adjust(q_len, kv_len)"
        )


class _LengthError(ValueError, RuntimeError):
    """PyTorch raises one or the other, depending on its version."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: TorchBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0,  # Dynamo would make a symbol of a float.
) -> Any:
    """softmax(mask(score_mod(query key^T * scale))) value, fused and without compiling anything.

        query   [batch, heads, q_len, qk_dim]
        key     [batch or 1, kv_heads, kv_len, qk_dim]
        value   [batch or 1, kv_heads, kv_len, v_dim]

    The result is the output, or with `return_lse` (output, lse), or with `return_aux`
    (output, AuxOutput). `kernel_options` are hints, which never change a result. `dropout_p`,
    which PyTorch's function lacks, is the probability that an attention weight is dropped.
    """
    mask: Any = block_mask
    if mask is not None and isinstance(mask, TorchBlockMask):
        mask = mask.mask_mod, mask.seq_lengths, mask.BLOCK_SIZE, operands_of(mask)
    wanted = None if return_aux is None else (return_aux.lse, return_aux.max_scores)
    settings = (score_mod, mask, scale, enable_gqa, return_lse, wanted, kernel_options, dropout_p)
    found = recall(query, key, value, settings)
    if type(found) is Tensor and wanted is None:
        return found
    if found is not None and type(found) is not bytes:
        out, lse, max_scores = found if type(found) is tuple else (found, None, None)
        return (out, lse) if wanted is None else (out, AuxOutput(lse, max_scores))

    inputs = query, key, value
    _check_tensors(query, key, value, block_mask, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options must be a dict, not {type(kernel_options).__name__}")
    query, key, value = autocast(query, key, value)
    dtype = query.dtype
    if key.dtype is not dtype or value.dtype is not dtype:
        if max(key.dtype.itemsize, value.dtype.itemsize) > dtype.itemsize:
            raise ValueError(f"key is {key.dtype} and value {value.dtype}, but query is {dtype}")
        # Neither float16 nor bfloat16 holds all of the other's values.
        mixed = {dtype, key.dtype, value.dtype} >= {torch.float16, torch.bfloat16}
        query, key, value = (t.to(torch.float32 if mixed else dtype) for t in (query, key, value))
    want_lse = return_lse if return_aux is None else return_aux.lse
    want_max = return_aux is not None and return_aux.max_scores
    out, lse, max_scores, problem = attend(
        query,
        key,
        value,
        score_mod=score_mod,
        block_mask=block_mask,
        scale=scale,
        dropout=dropout_p,
        lse=want_lse,
        max_scores=want_max,
    )
    out = like_flex_attention(out, query)
    if found is not None:
        remember(found, inputs, settings, problem, (out, lse, max_scores))
    if query.dtype is not dtype:
        out = out.to(dtype)
    if return_aux is not None:
        return out, AuxOutput(lse if want_lse else None, max_scores if want_max else None)
    return (out, lse) if return_lse else out

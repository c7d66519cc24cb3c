"""The one way from mods and tensors to a result, for every entry point."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from flexattn._errors import UnsupportedError

from . import _ops
from ._block_mask import TorchBlockMask, check_planes, operands_of
from ._native import Problem
from ._tracer import Mod, trace_mod


def autocast(*tensors: Tensor) -> list[Tensor]:
    """The tensors as autocast would hand them to an operator that runs in lower precision."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [
        t.to(dtype) if t.is_floating_point() and t.dtype is not torch.float64 else t
        for t in tensors
    ]


def fixed_scale(scale: Any) -> float | None:
    """A scale that is a tensor, as the number that it holds now."""
    if not isinstance(scale, Tensor):
        return scale
    if scale.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            "scale is a tensor that requires a gradient, but it would get none: pass scale=1.0, "
            "and multiply the query by the tensor"
        )
    return scale.item()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    block_mask: TorchBlockMask | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lse: bool = False,
    max_scores: bool = False,
) -> tuple[Tensor, Any, Any]:
    """The output, lse and largest scores of attention on tensors of rank 4 and one dtype.

    Give a bare `mask_mod`, which decides every pair, or a `block_mask`, which need only cover the
    tensors' lengths. Query heads may be grouped, and K and V may have a batch of 1. `sinks` is one
    more logit per query head. The statistics that were not asked for are meaningless.
    """
    scale = fixed_scale(scale)
    blocks: list[Tensor] = []
    block_size = (1, 1)
    if block_mask is not None:
        check_planes(block_mask, query)
        blocks, block_size = operands_of(block_mask), block_mask.BLOCK_SIZE
        mask_mod = block_mask.mask_mod
    if torch.compiler.is_dynamo_compiling():
        from . import _compile

        rest = (blocks, block_size, scale, sinks)
        return _compile.attend(query, key, value, score_mod, mask_mod, rest, (max_scores, lse))
    device = query.device
    # After a graph break in a mod, Dynamo would go on to compile the tracer's own frames.
    compiler = set_eval_frame(None)
    try:
        score = trace_mod(score_mod, device, True, query.requires_grad or key.requires_grad)
        mask = trace_mod(mask_mod, device, False)
        problem = Problem(query, key, value, score, mask, blocks, block_size, scale, sinks)
        return _ops.run(problem, lse, max_scores)
    finally:
        set_eval_frame(compiler)

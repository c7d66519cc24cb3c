"""The one way from mods and tensors to a result, for every entry point."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from flexattn._errors import InvalidArgumentError, UnsupportedError

from . import _ops, _pairs
from . import _transforms as _transforms  # Importing it registers its rules.
from ._block_mask import TorchBlockMask, check_planes, operands_of
from ._native import Problem
from ._tracer import KnownProgram, Mod, trace_mod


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


def dropout_of(probability: float | None, query: Tensor) -> tuple[float, Tensor | None]:
    """A Problem's `dropout` and `seed`. The seed comes from PyTorch's generator for the CPU, so it
    is the same when a checkpoint is recomputed, and follows the `randomness` of torch.vmap."""
    if not probability:
        return 0.0, None
    if not 0 <= probability <= 1:
        raise InvalidArgumentError(f"dropout must be a probability, but is {probability}")
    if (
        query.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise UnsupportedError("a CUDA graph would repeat one dropout mask in every replay")
    return float(probability), torch.randint(2**63 - 1, (), device="cpu")


def _in_float64(score_mod: Mod) -> Mod:
    """As in PyTorch, the mod of float64 inputs gets a float64 score."""
    return lambda score, b, h, q, kv: score_mod(score.double(), b, h, q, kv)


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
    dropout: float | None = None,
    lse: bool = False,
    max_scores: bool = False,
) -> tuple[Tensor, Any, Any, Problem | None]:
    """The output, lse and largest scores of attention on tensors of rank 4 and one dtype, and
    the problem, if a description of these arguments is enough to know it again.

    Give a bare `mask_mod`, which decides every pair, or a `block_mask`, which need only cover the
    tensors' lengths. Query heads may be grouped, and K and V may have a batch of 1. `sinks` is one
    more logit per query head. The statistics that were not asked for are meaningless.
    """
    is_repeatable = not dropout and not isinstance(scale, Tensor)
    scale = fixed_scale(scale)
    if score_mod is not None and query.dtype is torch.float64:
        score_mod = _in_float64(score_mod)
    blocks: list[Tensor] = []
    block_size = (1, 1)
    if block_mask is not None:
        check_planes(block_mask, query)
        blocks, block_size = operands_of(block_mask), block_mask.BLOCK_SIZE
        mask_mod = block_mask.mask_mod
    rest = (blocks, block_size, scale, sinks, *dropout_of(dropout, query))
    if torch.compiler.is_dynamo_compiling():
        from . import _compile

        found = _compile.attend(query, key, value, score_mod, mask_mod, rest, (max_scores, lse))
        return found[0], found[1], found[2], None
    device = query.device
    # After a graph break in a mod, Dynamo would go on to compile the tracer's own frames.
    compiler = set_eval_frame(None)
    try:
        learns, sizes = query.requires_grad or key.requires_grad, (*query.shape[:3], key.shape[2])
        score = trace_mod(score_mod, device, True, learns, sizes=sizes)
        mask = trace_mod(mask_mod, device, False, sizes=sizes)
        problem = Problem(query, key, value, score, mask, *rest)
        for mod, program in ((score_mod, score), (mask_mod, mask)):
            is_repeatable &= mod is None or type(program) is KnownProgram
        results = _pairs.in_parts(lambda part: _ops.run(part, lse, max_scores), problem)
        return results[0], results[1], results[2], problem if is_repeatable else None
    finally:
        set_eval_frame(compiler)

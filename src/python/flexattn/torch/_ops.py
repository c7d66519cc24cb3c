"""The PyTorch operators, through which calls reach compiled graphs and autograd.

Every tensor that a mod reads is an operand, and the text is all else that a mod needs. A graph
therefore holds no captured value, and means the same in any process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flexattn._errors import UnsupportedError

from . import _native
from ._dtypes import PLAIN_TENSORS
from ._native import Problem
from ._program import Program

_LIBRARY = torch.library.Library("flexattn", "DEF")
# Block lists pass through the host, which a CUDA graph cannot replay.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


def _define(schema: str, real: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flexattn::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.flexattn, name).default


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    score_tables: list[Tensor],
    mask_tables: list[Tensor],
    blocks: list[Tensor],
    score_text: str,
    mask_text: str,
    block_size: Sequence[int],
    scale: float | None,
    max_scores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    score, mask = Program(score_text, score_tables), Program(mask_text, mask_tables)
    problem = Problem(query, key, value, score, mask, blocks, block_size, scale, sinks)
    out, lse, largest = _native.run(problem, True, max_scores)
    return out, lse, largest if max_scores else lse.new_empty(0)


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The results' shapes. The last argument says whether the largest scores are wanted."""
    lse = _native.empty_statistic(query)
    return _native.empty_output(query, value), lse, lse.new_empty(lse.shape if rest[-1] else 0)


_attention_op = _define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] score_tables, "
    "Tensor[] mask_tables, Tensor[] blocks, str score_text, str mask_text, SymInt[] block_size, "
    "float? scale, bool max_scores) -> (Tensor, Tensor, Tensor)",
    _attention,
    _fake_attention,
)


def _refuse_gradients(*_: Any) -> list[Tensor]:
    raise UnsupportedError(
        "flexattn.torch has no backward pass: it is for inference. Detach the inputs and the "
        "tensors that the score mod reads if no gradient is to flow through attention"
    )


# An operator of its own, since torch.compile traces the backward pass even if it never runs.
_attention_backward = _define(
    "attention_backward(Tensor grad_out, Tensor grad_lse, Tensor[] wanted) -> Tensor[]",
    _refuse_gradients,
    lambda grad_out, grad_lse, wanted: [torch.empty_like(tensor) for tensor in wanted],
)


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    query, key, value, sinks, score_tables, mask_tables, blocks = inputs[:7]
    ctx.save_for_backward(query, key, value, sinks, *score_tables)
    ctx.mark_non_differentiable(output[2])
    ctx.no_gradients = ([None] * len(mask_tables), [None] * len(blocks), *[None] * len(inputs[7:]))


def _gradients(ctx: Any, needed: Sequence[bool], grad_out: Tensor, grad_lse: Tensor) -> list[Any]:
    """One for each saved tensor: query, key, value, sinks, and the score mod's tables."""
    wanted = [tensor for tensor, need in zip(ctx.saved_tensors, needed, strict=True) if need]
    found = iter(_attention_backward(grad_out, grad_lse, wanted))
    return [next(found) if need else None for need in needed]


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    needed = [*ctx.needs_input_grad[:4], *ctx.needs_input_grad[4]]
    grads = _gradients(ctx, needed, grad_out, grad_lse)
    return *grads[:4], grads[4:], *ctx.no_gradients


class _EagerAttention(torch.autograd.Function):
    """The operator's autograd, without the dispatcher's cost of a few hundred microseconds."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, max_scores: bool, *tensors: Tensor | None) -> Any:
        ctx.save_for_backward(*tensors)
        results = _native.run(problem, True, max_scores)
        if max_scores:
            ctx.mark_non_differentiable(results[2])
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> tuple[Any, ...]:
        return None, None, *_gradients(ctx, ctx.needs_input_grad[2:], grad_out, grad_lse)


torch.library.register_autograd(
    "flexattn::attention", _backward, setup_context=_save_for_backward, lib=_LIBRARY
)


def _empty_lists(grid: Sequence[int], device: torch.device) -> list[Tensor]:
    shapes = (grid[:3], grid, grid[:3], grid)
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes]


def grid_of(sizes: Sequence[int], block_size: Sequence[int]) -> tuple[int, int, int, int]:
    """The shape of a mask's `kv_indices`."""
    rows = (sizes[2] + block_size[0] - 1) // block_size[0]
    return sizes[0], sizes[1], rows, (sizes[3] + block_size[1] - 1) // block_size[1]


_build_lists = _define(
    "build_lists(str text, Tensor[] tables, SymInt[] sizes, SymInt[] block_size, Device device) "
    "-> Tensor[]",
    lambda text, tables, sizes, block_size, device: _native.lists_of(
        _native.build_blocks(Program(text, tables), sizes, block_size), device
    ),
    lambda text, tables, sizes, block_size, device: _empty_lists(
        grid_of(sizes, block_size), device
    ),
)


def lists_for(
    mask: Program, sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> list[Tensor]:
    tables = [table.detach() for table in mask.tables]
    return _build_lists(mask.text, tables, sizes, block_size, device)


lists_of_handle = _define(
    "lists_of_handle(Tensor handle, SymInt[] grid, Device device) -> Tensor[]",
    lambda handle, grid, device: _native.lists_of(_native.blocks_of(handle), device),
    lambda handle, grid, device: _empty_lists(grid, device),
)


def is_recorded() -> bool:
    """Whether something watches PyTorch's operators, and would miss a direct call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def through_operator(problem: Problem, max_scores: bool) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, score, mask, blocks, block_size, scale, sinks = problem
    mask_tables = [table.detach() for table in mask.tables]
    tensors = (query, key, value, sinks, score.tables, mask_tables, list(blocks))
    return _attention_op(*tensors, score.text, mask.text, block_size, scale, max_scores)


def run(problem: Problem, lse: bool, max_scores: bool) -> tuple[Tensor, Any, Any]:
    """The output, lse and largest scores. Those not asked for are meaningless."""
    tensors = (problem.query, problem.key, problem.value, problem.sinks, *problem.score.tables)
    plain, needs_gradient = not problem.query.is_meta, False
    for tensor in tensors:
        if tensor is None:
            continue
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError("flexattn.torch has no forward-mode derivatives")
        plain &= type(tensor) in PLAIN_TENSORS
        needs_gradient |= tensor.requires_grad
    if not plain or is_recorded():
        return through_operator(problem, max_scores)
    if needs_gradient and torch.is_grad_enabled():
        return _EagerAttention.apply(problem, max_scores, *tensors)
    return _native.run(problem, lse, max_scores)

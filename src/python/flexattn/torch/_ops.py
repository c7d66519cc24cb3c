"""The PyTorch operators, through which calls reach compiled graphs and autograd.

Every tensor that a mod reads is an operand, and the text is all else that a mod needs. A graph
therefore holds no captured value, and means the same in any process. Saved programs name
these operators, so none may go or change its schema.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flexattn._errors import UnsupportedError

from . import _blocks, _native
from ._dtypes import PLAIN_TENSORS
from ._handles import HANDLE_SIZE, HOST
from ._native import Problem
from ._program import Program, traced_without_grad
from ._recording import is_recorded

_LIBRARY = torch.library.Library("flexattn", "DEF")
# Block lists pass through the host, which a CUDA graph cannot replay.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


def _define(schema: str, real: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flexattn::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.flexattn, name).default


# The operands that describe a Problem, in all operators of attention.
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] score_tables, "
    "Tensor[] mask_tables, Tensor[] blocks, str score_text, str mask_text, SymInt[] block_size, "
    "float? scale"
)


def _operands_of(problem: Problem) -> tuple[Any, ...]:
    query, key, value, score, mask, blocks, block_size, scale, sinks = problem
    mask_tables = [table.detach() for table in mask.tables]
    tensors = (query, key, value, sinks, score.tables, mask_tables, list(blocks))
    return *tensors, score.text, mask.text, block_size, scale


def _problem_of(operands: Sequence[Any]) -> Problem:
    query, key, value, sinks, score_tables, mask_tables, blocks = operands[:7]
    score_text, mask_text, block_size, scale = operands[7:]
    score, mask = Program(score_text, score_tables), Program(mask_text, mask_tables)
    return Problem(query, key, value, score, mask, blocks, block_size, scale, sinks)


def _attention(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, largest = _native.run(_problem_of(operands[:-1]), True, operands[-1])
    return out, lse, lse.new_empty(0) if largest is None else largest


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The results' shapes. The last argument says whether the largest scores are wanted."""
    lse = _native.empty_statistic(query)
    return _native.empty_output(query, value), lse, lse.new_empty(lse.shape if rest[-1] else 0)


_attention_op = _define(
    f"attention({_PROBLEM}, bool max_scores) -> (Tensor, Tensor, Tensor)",
    _attention,
    _fake_attention,
)


# Without the lse, which takes time, and so without a backward pass.
_output_op = _define(
    f"attention_output({_PROBLEM}) -> Tensor",
    lambda *operands: _native.run(_problem_of(operands), False, False)[0],
    lambda query, key, value, *_: _native.empty_output(query, value),
)


def _attention_backward(*operands: Any) -> list[Tensor]:
    out, lse, grad_out, grad_lse, wanted = operands[-5:]
    problem = _problem_of(operands[:-5])
    return _native.run_backward(problem, (out, lse), (grad_out, grad_lse), wanted)


def _fake_backward(*operands: Any) -> list[Tensor]:
    sources = _native.sources_of(_problem_of(operands[:-5]))
    return [torch.empty_like(sources[index]) for index in operands[-1]]


_backward_op = _define(
    f"attention_backward({_PROBLEM}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
    "int[] wanted) -> Tensor[]",
    _attention_backward,
    _fake_backward,
)


def _refuse_second_derivatives(*_: Any) -> None:
    raise UnsupportedError(
        "flexattn.torch has no double backward: the gradients of attention have no gradients"
    )


def _save(ctx: Any, problem: Problem, results: Sequence[Tensor], blocks: Sequence[Tensor]) -> None:
    """Every tensor that could change goes through autograd, which then notices if it has."""
    mask_tables = [table.detach() for table in problem.mask.tables]
    tensors = (*results[:2], *_native.sources_of(problem), *mask_tables, *blocks)
    # A tensor made under inference_mode has no version counter.
    ctx.save_for_backward(
        *(t.clone() if t is not None and t.is_inference() else t for t in tensors)
    )
    ctx.counts = len(problem.score.tables), len(mask_tables)
    ctx.constants = problem.score.text, problem.mask.text, problem.block_size, problem.scale
    ctx.fixed_blocks = [] if blocks else problem.blocks
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, needed: Sequence[bool], grad_out: Any, grad_lse: Any) -> list[Any]:
    """One for each of `sources_of` the problem."""
    out, lse, query, key, value, sinks, *rest = ctx.saved_tensors
    middle, end = ctx.counts[0], sum(ctx.counts)
    tables = rest[:middle], rest[middle:end], [*rest[end:], *ctx.fixed_blocks]
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    wanted = [index for index, need in enumerate(needed) if need]
    tensors = (query, key, value, sinks, *tables[0], out, grad_out, grad_lse)
    # With create_graph, the operator leaves a node that refuses to be differentiated.
    direct = not torch.is_grad_enabled() and _are_plain(tensors) and not is_recorded()
    call = _attention_backward if direct else _backward_op
    operands = (query, key, value, sinks, *tables, *ctx.constants)
    found = iter(call(*operands, out, lse, grad_out, grad_lse, wanted))
    return [next(found) if need else None for need in needed]


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    problem = _problem_of(inputs[:-1])
    _save(ctx, problem, output, problem.blocks)
    ctx.mark_non_differentiable(output[2])
    lists = ([None] * len(problem.mask.tables), [None] * len(problem.blocks))
    ctx.no_gradients = (*lists, *[None] * len(inputs[7:]))


def _backward(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Any, ...]:
    needed = [*ctx.needs_input_grad[:4], *ctx.needs_input_grad[4]]
    grads = _gradients(ctx, needed, grad_out, grad_lse)
    return *grads[:4], grads[4:], *ctx.no_gradients


class _EagerAttention(torch.autograd.Function):
    """The operator's autograd, without the dispatcher's cost of a few hundred microseconds."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, max_scores: bool, *sources: Tensor | None) -> Any:
        problem = _native.with_fixed_blocks(problem)
        results = _native.run(problem, True, max_scores)
        _save(ctx, problem, results, ())
        if max_scores:
            ctx.mark_non_differentiable(results[2])
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Any, ...]:
        return None, None, *_gradients(ctx, ctx.needs_input_grad[2:], grad_out, grad_lse)


torch.library.register_autograd(
    "flexattn::attention", _backward, setup_context=_save_for_backward, lib=_LIBRARY
)
torch.library.register_autograd(
    "flexattn::attention_backward", _refuse_second_derivatives, lib=_LIBRARY
)


def _empty_lists(grid: Sequence[int], device: torch.device) -> list[Tensor]:
    shapes = (grid[:3], grid, grid[:3], grid)
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes]


def grid_of(sizes: Sequence[int], block_size: Sequence[int]) -> tuple[int, int, int, int]:
    """The shape of a mask's `kv_indices`."""
    rows = (sizes[2] + block_size[0] - 1) // block_size[0]
    return sizes[0], sizes[1], rows, (sizes[3] + block_size[1] - 1) // block_size[1]


def _empty_handle(*_: Any) -> Tensor:
    return torch.empty(HANDLE_SIZE, dtype=torch.int64, device=HOST)


def _new_handle(text: str, tables: list[Tensor], sizes: Any, block_size: Any) -> Tensor:
    return _blocks.new_handle(Program(text, tables), sizes, block_size)


_MASK = "str text, Tensor[] tables, SymInt[] sizes, SymInt[] block_size"
_new_handle_op = _define(f"new_handle({_MASK}) -> Tensor", _new_handle, _empty_handle)


def new_handle(mask: Program, sizes: Sequence[int], block_size: Sequence[int]) -> Tensor:
    tables = [table.detach() for table in mask.tables]
    return _new_handle_op(mask.text, tables, sizes, block_size)


lists_of_handle = _define(
    "lists_of_handle(Tensor handle, SymInt[] grid, Device device) -> Tensor[]",
    lambda handle, grid, device: _blocks.first_lists(handle, device),
    lambda handle, grid, device: _empty_lists(grid, device),
)

handle_for_lists = _define(
    "handle_for_lists(Tensor[] blocks, Tensor[] lists) -> Tensor",
    _blocks.handle_for_lists,
    _empty_handle,
)

# Programs that were saved before there was `new_handle` make their masks with this.
_define(
    f"build_lists({_MASK}, Device device) -> Tensor[]",
    lambda text, tables, sizes, block_size, device: _blocks.first_lists(
        _new_handle(text, tables, sizes, block_size), device
    ),
    lambda text, tables, sizes, block_size, device: _empty_lists(
        grid_of(sizes, block_size), device
    ),
)


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    return all(t is None or (type(t) in PLAIN_TENSORS and not t.is_meta) for t in tensors)


def through_operator(
    problem: Problem, max_scores: bool, lse: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `run`, by an operator."""
    if torch.is_grad_enabled():
        return _attention_op(*_operands_of(problem), max_scores)
    if torch.compiler.is_compiling() and not (lse or max_scores or torch.compiler.is_exporting()):
        out = _output_op(*_operands_of(problem))
        return out, out.new_empty(0), out.new_empty(0)
    # The graph may run with gradients later, but the text then lacks what stopped them in the mod.
    problem = problem._replace(score=traced_without_grad(problem.score))
    return _attention_op(*_operands_of(problem), max_scores)


def run(problem: Problem, lse: bool, max_scores: bool) -> tuple[Tensor, Any, Any]:
    """The output, lse and largest scores. Those not asked for are meaningless."""
    tensors = _native.sources_of(problem)
    plain, needs_gradient = not problem.query.is_meta, False
    for tensor in tensors:
        if tensor is None:
            continue
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError("flexattn.torch has no forward-mode derivatives")
        plain &= type(tensor) in PLAIN_TENSORS
        needs_gradient |= tensor.requires_grad
    for tensor in problem.mask.tables:
        plain &= type(tensor) in PLAIN_TENSORS
    if not plain or is_recorded():
        return through_operator(problem, max_scores, lse)
    if needs_gradient and torch.is_grad_enabled():
        return _EagerAttention.apply(problem, max_scores, *tensors)
    return _native.run(problem, lse, max_scores)

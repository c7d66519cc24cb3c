"""The PyTorch operators, through which calls reach compiled graphs and autograd.

Every tensor that a mod reads is an operand, and the text is all else that a mod needs. A graph
therefore holds no captured value, and means the same in any process. Saved programs name
these operators, so none may go, and a schema may only gain operands with defaults, at its end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _pytree

from flexattn._errors import UnsupportedError

from . import _blocks, _native
from ._dtypes import PLAIN_TENSORS
from ._handles import HANDLE_SIZE, HOST
from ._native import Problem
from ._program import Program, traced_without_grad
from ._recording import in_func_grad, is_recorded, legacy_vmap_level

LIBRARY = torch.library.Library("flexattn", "DEF")
# Block lists pass through the host, which a CUDA graph cannot replay.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


def define(schema: str, real: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema, tags=_TAGS)
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flexattn::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.flexattn, name).default


# The operands that describe a Problem, in all operators of attention.
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] score_tables, "
    "Tensor[] mask_tables, Tensor[] blocks, str score_text, str mask_text, SymInt[] block_size, "
    "float? scale"
)
PROBLEM_OPERANDS = 11
# They come last, after each operator's own. The dispatcher leaves out those with their defaults.
_DROPOUT = "float dropout=0., Tensor? seed=None"


def _operands_of(problem: Problem, *own: Any) -> tuple[Any, ...]:
    query, key, value, score, mask, blocks, block_size, scale, sinks, *dropout = problem
    mask_tables = [table.detach() for table in mask.tables]
    tensors = (query, key, value, sinks, score.tables, mask_tables, list(blocks))
    return *tensors, score.text, mask.text, block_size, scale, *own, *dropout


def problem_of(operands: Sequence[Any], own: int) -> Problem:
    """From all operands of an operator that has so many of its own."""
    query, key, value, sinks, score_tables, mask_tables, blocks = operands[:7]
    score_text, mask_text, block_size, scale = operands[7:PROBLEM_OPERANDS]
    score, mask = Program(score_text, score_tables), Program(mask_text, mask_tables)
    dropout = operands[PROBLEM_OPERANDS + own :]
    return Problem(query, key, value, score, mask, blocks, block_size, scale, sinks, *dropout)


def _attention(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, largest = _native.run(problem_of(operands, 1), True, operands[PROBLEM_OPERANDS])
    return out, lse, lse.new_empty(0) if largest is None else largest


def _fake_attention(*operands: Any) -> tuple[Tensor, ...]:
    query, _, value = operands[:3]
    lse = _native.empty_statistic(query)
    largest = lse.new_empty(lse.shape if operands[PROBLEM_OPERANDS] else 0)
    return _native.empty_output(query, value), lse, largest


_attention_op = define(
    f"attention({_PROBLEM}, bool max_scores, {_DROPOUT}) -> (Tensor, Tensor, Tensor)",
    _attention,
    _fake_attention,
)


# Without the lse, which takes time, and so without a backward pass.
_output_op = define(
    f"attention_output({_PROBLEM}, {_DROPOUT}) -> Tensor",
    lambda *operands: _native.run(problem_of(operands, 0), False, False)[0],
    lambda query, key, value, *_: _native.empty_output(query, value),
)


def _attention_backward(*operands: Any) -> list[Tensor]:
    out, lse, grad_out, grad_lse, wanted = operands[PROBLEM_OPERANDS:][:5]
    return _native.run_backward(problem_of(operands, 5), (out, lse), (grad_out, grad_lse), wanted)


def _fake_backward(*operands: Any) -> list[Tensor]:
    sources = _native.sources_of(problem_of(operands, 5))
    return [torch.empty_like(sources[index]) for index in operands[PROBLEM_OPERANDS + 4]]


_backward_op = define(
    f"attention_backward({_PROBLEM}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
    f"int[] wanted, {_DROPOUT}) -> Tensor[]",
    _attention_backward,
    _fake_backward,
)


def _refuse_second_derivatives(*_: Any) -> None:
    raise UnsupportedError(
        "flexattn.torch has no double backward: the gradients of attention have no gradients"
    )


def save_for_backward(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    # A tensor made under inference_mode has no version counter.
    ctx.save_for_backward(
        *(t.clone() if t is not None and t.is_inference() else t for t in tensors)
    )


def _save(ctx: Any, problem: Problem, results: Sequence[Tensor], blocks: Sequence[Tensor]) -> None:
    """Every tensor that could change goes through autograd, which then notices if it has."""
    mask_tables = [table.detach() for table in problem.mask.tables]
    tensors = (*results[:2], problem.seed, *_native.sources_of(problem), *mask_tables, *blocks)
    save_for_backward(ctx, tensors)
    ctx.counts = len(problem.score.tables), len(mask_tables)
    ctx.constants = problem.score.text, problem.mask.text, problem.block_size, problem.scale
    ctx.dropout = problem.dropout
    ctx.fixed_blocks = [] if blocks else problem.blocks
    ctx.set_materialize_grads(False)


def _for_each_gradient(ctx: Any, needed: Sequence[bool], *given: Any) -> list[Any]:
    """`_gradients` for `is_grads_batched`, whose older vmap takes no rules for operators."""
    level = legacy_vmap_level()
    stacks = [None if g is None else torch._remove_batch_dim(g, level, 1, 0) for g in given]
    count = max(len(stack) for stack in stacks if stack is not None)
    each = [
        _gradients(ctx, needed, *(g if g is None else g[index % len(g)] for g in stacks))
        for index in range(count)
    ]
    return [
        torch._add_batch_dim(torch.stack(parts), 0, level) if need else None
        for need, parts in zip(needed, zip(*each, strict=True), strict=True)
    ]


def _gradients(ctx: Any, needed: Sequence[bool], grad_out: Any, grad_lse: Any) -> list[Any]:
    """One for each of `sources_of` the problem."""
    if any(g is not None and _functorch.is_legacy_batchedtensor(g) for g in (grad_out, grad_lse)):
        return _for_each_gradient(ctx, needed, grad_out, grad_lse)
    out, lse, seed, query, key, value, sinks, *rest = ctx.saved_tensors
    middle, end = ctx.counts[0], sum(ctx.counts)
    tables = rest[:middle], rest[middle:end], [*rest[end:], *ctx.fixed_blocks]
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    wanted = [index for index, need in enumerate(needed) if need]
    tensors = (query, key, value, sinks, *tables[0], out, grad_out, grad_lse)
    call: Any = _backward_op  # With create_graph, it leaves a node that refuses a derivative.
    if in_func_grad():
        call = _TransformedBackward.on
    elif not torch.is_grad_enabled() and _are_plain(tensors) and not is_recorded():
        call = _attention_backward
    operands = (query, key, value, sinks, *tables, *ctx.constants)
    found = iter(call(*operands, out, lse, grad_out, grad_lse, wanted, ctx.dropout, seed))
    return [next(found) if need else None for need in needed]


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    problem = problem_of(inputs, 1)
    _save(ctx, problem, output, problem.blocks)
    ctx.mark_non_differentiable(output[2])
    ctx.no_gradients = [None] * len(problem.mask.tables), [None] * len(problem.blocks)


def _backward(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Any, ...]:
    needed = [*ctx.needs_input_grad[:4], *ctx.needs_input_grad[4]]
    grads = _gradients(ctx, needed, grad_out, grad_lse)
    return *grads[:4], grads[4:], *ctx.no_gradients, *[None] * len(ctx.needs_input_grad[7:])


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


class _Transformed(torch.autograd.Function):
    """An operator for torch.func. Its inputs are a function that nests the others, and those."""

    generate_vmap_rule = True

    @classmethod
    def on(cls, *operands: Any) -> Any:
        leaves, nesting = _pytree.tree_flatten(operands)
        return cls.apply(lambda flat: _pytree.tree_unflatten(flat, nesting), *leaves)


class _TransformedAttention(_Transformed):
    @staticmethod
    def forward(nest: Callable[[Any], Any], *leaves: Any) -> Any:
        return _attention_op(*nest(leaves))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_operands(ctx, inputs[0](inputs[1:]), output)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Any, ...]:
        needed, count = ctx.needs_input_grad[1:], 4 + ctx.counts[0]
        grads = _gradients(ctx, needed[:count], grad_out, grad_lse)
        return None, *grads, *[None] * len(needed[count:])


class _TransformedBackward(_Transformed):
    @staticmethod
    def forward(nest: Callable[[Any], Any], *leaves: Any) -> Any:
        return tuple(_backward_op(*nest(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Its backward needs nothing."""

    backward = staticmethod(_refuse_second_derivatives)


torch.library.register_autograd(
    "flexattn::attention", _backward, setup_context=_save_operands, lib=LIBRARY
)
torch.library.register_autograd(
    "flexattn::attention_backward", _refuse_second_derivatives, lib=LIBRARY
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
_new_handle_op = define(f"new_handle({_MASK}) -> Tensor", _new_handle, _empty_handle)


def new_handle(mask: Program, sizes: Sequence[int], block_size: Sequence[int]) -> Tensor:
    tables = [table.detach() for table in mask.tables]
    return _new_handle_op(mask.text, tables, sizes, block_size)


lists_of_handle = define(
    "lists_of_handle(Tensor handle, SymInt[] grid, Device device) -> Tensor[]",
    lambda handle, grid, device: _blocks.first_lists(handle, device),
    lambda handle, grid, device: _empty_lists(grid, device),
)

handle_for_lists = define(
    "handle_for_lists(Tensor[] blocks, Tensor[] lists) -> Tensor",
    _blocks.handle_for_lists,
    _empty_handle,
)

# Programs that were saved before there was `new_handle` make their masks with this.
define(
    f"build_lists({_MASK}, Device device) -> Tensor[]",
    lambda text, tables, sizes, block_size, device: _blocks.first_lists(
        _new_handle(text, tables, sizes, block_size), device
    ),
    lambda text, tables, sizes, block_size, device: _empty_lists(
        grid_of(sizes, block_size), device
    ),
)


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """What torch.func.vjp has saved is not, though its transform has ended."""
    return all(
        t is None or (type(t) in PLAIN_TENSORS and not t.is_meta and torch._C._has_storage(t))
        for t in tensors
    )


def through_operator(
    problem: Problem, max_scores: bool, lse: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `run`, by an operator."""
    if torch.is_grad_enabled():
        call = _TransformedAttention.on if in_func_grad() else _attention_op
        return call(*_operands_of(problem, max_scores))
    if torch.compiler.is_compiling() and not (lse or max_scores or torch.compiler.is_exporting()):
        out = _output_op(*_operands_of(problem))
        return out, out.new_empty(0), out.new_empty(0)
    # The graph may run with gradients later, but the text then lacks what stopped them in the mod.
    problem = problem._replace(score=traced_without_grad(problem.score))
    return _attention_op(*_operands_of(problem, max_scores))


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

"""Runs a score mod that reads tables of both `q` and `kv`, as an MLP of both positions becomes.

Such a table would be as large as the scores. So the call is cut into parts of a few queries, and
each part's rows are made when it runs, and again in the backward pass.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import _blocks
from ._lists import round_up
from ._native import Problem
from ._program import PAIR_KEY, POSITIONS, PairProgram, Program, pair_query, table_name
from ._recording import is_recorded
from ._steps import real_tensors
from ._tabulate import tabulate

Run = Callable[[Problem], Sequence[Any]]

# Of a part's largest intermediate value. A graph holds every part's operations, so has few parts.
_PART_ELEMENTS = 1 << 21
_RECORDED_PART_ELEMENTS = 1 << 28
_OUT_OF_RANGE = 1 << 40
_QUERY = re.compile(r"\bq\b")


def _shifted(program: Program, begin: int) -> Program:
    return Program(_QUERY.sub(f"(q+{begin})", program.text), list(program.tables))


def _sizes_of(problem: Problem) -> tuple[int, ...]:
    return *problem.query.shape[:3], problem.key.shape[2]


def _score_of(whole: Problem, queries: Tensor, keys: Tensor, first: tuple[int, int]) -> Program:
    """The score mod of a part, whose tables have these positions, which start at `first`."""
    assert type(whole.score) is PairProgram
    text, tables = _shifted(whole.score, first[0])
    sizes, column = _sizes_of(whole), f"kv-{first[1]}"
    grid = {
        name: torch.arange(max(n, 1), device=keys.device)
        for name, n in zip("bh", sizes, strict=False)
    }
    grid |= {"q": queries, "kv": keys}
    for slot, step, _ in whole.score.pairs:
        axes = [name for name in POSITIONS if name in step.leaves]
        values, is_sound = tabulate(step, sizes, {name: grid[name] for name in axes})
        tables[slot] = values.permute(*range(len(axes), values.dim()), *range(len(axes)))
        tables[slot], row = tables[slot].contiguous(), "q"
        if is_sound is not None:  # Where the part read out of range, so does the kernel.
            test = f"{table_name(len(tables))}[{','.join(axes[:-1])},{column}]"
            row = f"where({test},q,{_OUT_OF_RANGE})"
            tables.append(is_sound)
        text = text.replace(pair_query(slot), row)
    return Program(text.replace(PAIR_KEY, column), tables)


def _run_part(run: Run, whole: Problem, part: Problem, begin: int, *_: Tensor) -> Sequence[Any]:
    """A checkpoint notices changes of the tensors that follow."""
    sizes, device = _sizes_of(part), part.query.device
    first, end = 0, sizes[3]
    if part.query is not whole.query and not (is_recorded() or part.query.is_meta):
        first, end = _blocks.visible_keys(part.blocks, part.mask, sizes, part.block_size)
    queries = torch.arange(torch.sym_max(sizes[2], 1), device=device) + begin
    keys = torch.arange(torch.sym_max(end - first, 1), device=device) + first
    return run(part._replace(score=_score_of(whole, queries, keys, (begin, first))))


def _rows_of_a_part(problem: Problem, pairs: Sequence[Any]) -> Any:
    batch, heads, _, kv_len = _sizes_of(problem)
    elements = sum(
        width * math.prod(n for name, n in (("b", batch), ("h", heads)) if name in step.leaves)
        for _, step, width in pairs
    )
    most = _RECORDED_PART_ELEMENTS if torch.compiler.is_compiling() else _PART_ELEMENTS
    return torch.sym_max(most // torch.sym_max(elements * kv_len, 1), 1)


def in_parts(run: Run, problem: Problem) -> Sequence[Any]:
    """`run(problem)`, for a problem whose score mod may be a PairProgram."""
    score = problem.score
    if type(score) is not PairProgram:
        return run(problem)
    rows, height = _rows_of_a_part(problem, score.pairs), problem.block_size[0]
    if problem.query.shape[2] <= rows or (lists := _blocks.fixed_lists(problem.blocks)) is None:
        return _run_part(run, problem, problem, 0)

    rows = round_up(int(rows), height if lists else 1)
    sources = [*problem[1:3], *score.tables, *problem.mask.tables, *lists]
    sources += (tensor for _, step, _ in score.pairs for tensor in real_tensors(step))
    run_part: Any = _run_part
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in (problem.query, *sources))
    if learns and not is_recorded():
        run_part = functools.partial(checkpoint, _run_part, use_reentrant=False)
    sources = [tensor for tensor in sources if not tensor.is_inference()]
    results = []
    for number, query in enumerate(problem.query.split(rows, 2)):
        begin = number * rows
        own = slice(begin // height, (begin + rows) // height)
        part = problem._replace(
            query=query,
            mask=_shifted(problem.mask, begin),
            blocks=[x[..., own, :] if i % 2 else x[..., own] for i, x in enumerate(lists)],
            seed=None if problem.seed is None else problem.seed + number,
        )
        results.append(run_part(run, problem, part, begin, *sources))
    # A statistic that was not asked for is None or empty.
    return [
        torch.cat(x, 2) if getattr(x[0], "ndim", 0) > 1 else x[0]
        for x in zip(*results, strict=True)
    ]

"""Calls that are like an earlier one, and so need none of its checks, tracing or parsing.

An entry point gives all its arguments but the query, key and value as `settings`. The extension
describes those as it does a mod, with the layouts of all tensors, and looks the call up.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flexattn import _core

from . import _native
from ._native import Problem
from ._purity import describer
from ._selection import Split

# Comparing more bytes than this takes so long that the time to get there does not matter.
_MOST_WATCHED = 1 << 20

_REPEATS = _core.Repeats(describer())
_run = _REPEATS.run


def recall(query: Any, key: Any, value: Any, settings: tuple[Any, ...]) -> Any:
    """The output, or with statistics the results of `attend`. For a call that is not known it is
    bytes, to be given to `remember`, or None if it cannot be remembered."""
    return None if is_dynamo_compiling() else _run(query, key, value, settings)


def _maker(result: Tensor, query: Tensor) -> Any:
    """A function that makes such a tensor from such a query."""
    if (result.shape, result.dtype) == (query.shape, query.dtype) and (
        result.stride() == torch.empty_like(query, device="meta").stride()
    ):
        return torch.empty_like
    layout = tuple(result.shape), result.stride()
    dtype = {} if result.dtype is query.dtype else {"dtype": result.dtype}
    return operator.methodcaller("new_empty_strided", *layout, **dtype)


def remember(
    ticket: bytes,
    inputs: Sequence[Tensor],
    settings: tuple[Any, ...],
    problem: Problem | None,
    results: Sequence[Tensor | None],
) -> None:
    """After a call for which `recall` gave `ticket`. `problem` is from `attend`, and `results` are
    the output, the lse and the largest scores that the caller gets, or None."""
    if problem is None or not all(map(operator.is_, inputs, problem[:3])):
        return
    if type(blocks := _native.blocks_of(problem)) is Split:
        return
    watched = [*problem.blocks, *(() if blocks is None else problem.mask.tables)]
    if sum(tensor.untyped_storage().nbytes() for tensor in watched) > _MOST_WATCHED:
        return
    tensors = [*problem.score.tables, *problem.mask.tables, *problem.blocks]
    makers = zip(("new_out", "new_lse", "new_max_scores"), results, strict=False)
    forget = _REPEATS.forget
    storages: list[Any] = []
    fields = {
        "options": _native.options_of(problem, blocks, storages),
        "tensors": tensors,
        "watched": watched,
        "kv_len": inputs[1].shape[2] if tensors else None,
        "storages": storages,
        "on_freed": lambda _: forget(ticket),
        **{name: _maker(result, inputs[0]) for name, result in makers if result is not None},
    }
    _REPEATS.remember(ticket, inputs[0], inputs[1], inputs[2], settings, fields)

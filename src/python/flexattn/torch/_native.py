"""Runs programs on real tensors, through the extension."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn import _core
from flexattn._errors import ModFaultError, UnsupportedError

from ._blocks import blocks_for, pinned
from ._lists import one_partial_block
from ._parsing import explain, parse
from ._program import Program, check_derivative, table_name
from ._selection import Blocks, Selection, Split

_SOURCE_NAMES = ("q", "k", "v", "sinks")


class Problem(NamedTuple):
    """One attention call.

    `blocks` is empty, and `mask` then decides every pair, or is a mask as `_blocks` describes.
    With `dropout`, `seed` is an integer of rank 0 on the host.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    score: Program
    mask: Program
    blocks: Sequence[Tensor]
    block_size: Sequence[int]
    scale: float | None
    sinks: Tensor | None
    dropout: float = 0.0
    seed: Any = None


def blocks_of(problem: Problem) -> Blocks | None:
    return blocks_for(problem.blocks, problem.mask, problem.query, problem.key, problem.block_size)


def with_fixed_blocks(problem: Problem) -> Problem:
    """The same problem, which later edits of its block lists do not reach."""
    return problem._replace(blocks=pinned(blocks_of(problem)))


@functools.cache
def why_not_cuda() -> str | None:
    cuda = _core.system_info()["backends"].get("cuda")
    if cuda is None:
        return "this build has no CUDA backend"
    return None if cuda["available"] else cuda["detail"]


def _stream_for(device: torch.device) -> int:
    if device.type != "cuda":
        raise UnsupportedError(f"flexattn runs on the CPU and on CUDA, not on {device}")
    if (reason := why_not_cuda()) is not None:
        raise UnsupportedError(
            f"the tensors are on {device}, but flexattn cannot use CUDA: {reason}. "
            "It takes a package built with -DFLEXATTN_WITH_CUDA=ON"
        )
    return torch.cuda.current_stream(device).cuda_stream


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    """Its dimensions lie in memory in the order of the query's, as in PyTorch."""
    batch, heads, length, _ = query.shape
    shape = (batch, heads, length, value.shape[3])
    if query.is_contiguous():
        return query.new_empty(shape)
    strides = query.stride()
    order = sorted(range(3), key=lambda dim: (strides[dim] != 0, -strides[dim]))
    return torch.empty_permuted(shape, (*order, 3), dtype=query.dtype, device=query.device)


def empty_statistic(query: Tensor) -> Tensor:
    dtype = torch.float64 if query.dtype is torch.float64 else torch.float32
    return query.new_empty(query.shape[:3], dtype=dtype)


def options_of(problem: Problem, blocks: Any, held: list[Any]) -> dict[str, Any]:
    """They borrow the storages that this adds to `held`."""
    query, key, _, score, mask, _, _, scale, sinks, dropout, seed = problem
    device, on_host = query.device, query.is_cpu
    options: dict[str, Any] = {"threads": torch.get_num_threads()}
    if not on_host:
        options["stream"] = _stream_for(device)
    if scale is not None:
        options["scale"] = scale
    if sinks is not None:
        options["sinks"] = sinks
    if dropout:
        options["dropout"], options["dropout_seed"] = dropout, seed.item()
    if score.text:
        options["score_mod"] = parse(_core.ScoreMod, score.text, score.tables, device, held)
    if type(blocks) is Selection:
        options["selected"], options["selected_block"] = blocks.entries, blocks.block
        mask, blocks = mask._replace(text=blocks.rest), None
    mod = parse(_core.MaskMod, mask.text or "True", mask.tables, device, held)
    if blocks is None and mask.tables and not on_host:
        # On a GPU, only a block mask's mod can read tables that lie there.
        blocks = one_partial_block(query.size(2), key.size(2))
    if blocks is not None:
        options["block_mask"] = blocks.with_mask_mod(mod, True)
        options["kv_offset"] = 0  # With an offset, the padded mask need only cover the tensors.
    elif mask.text:
        options["mask_mod"] = mod
    return options


def run(problem: Problem, lse: bool, max_scores: bool) -> tuple[Tensor, Any, Any]:
    """The output, and the lse and the largest scores or None."""
    query, key, value, score, mask = problem[:5]
    blocks = blocks_of(problem) if problem.blocks else None
    if type(blocks) is Split:
        return blocks.forward(
            lambda way: run(problem._replace(blocks=pinned(way)), lse, max_scores)
        )
    held: list[Any] = []
    options = options_of(problem, blocks, held)
    if lse:
        options["lse"] = empty_statistic(query)
    if max_scores:
        options["max_scores"] = empty_statistic(query)
    out = empty_output(query, value)
    try:
        _core.attention(query, key, value, out, options)
    except ModFaultError as error:
        raise explain(error, score=score, mask=mask) from None
    return out, options.get("lse"), options.get("max_scores")


def sources_of(problem: Problem) -> tuple[Any, ...]:
    """The tensors that can have gradients. The sinks may be None."""
    return problem.query, problem.key, problem.value, problem.sinks, *problem.score.tables


def _readable(gradient: Tensor) -> Tensor:
    """Autograd may hand over a lazy negation, or zeros that have no memory."""
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def run_backward(
    problem: Problem, results: Sequence[Tensor], given: Sequence[Any], wanted: Sequence[int]
) -> list[Tensor]:
    """The gradients of the `wanted` ones of `sources_of(problem)`, each laid out by `empty_like`.

    `results` are the output and the lse. `given` are their gradients, of which the lse's may be
    None.
    """
    query, key, value, score, mask = problem[:5]
    check_derivative(score)
    if type(blocks := blocks_of(problem)) is Split:
        return blocks.backward(
            lambda way, own: run_backward(
                problem._replace(blocks=pinned(way)), results, own, wanted
            ),
            given,
        )
    held: list[Any] = []
    options = options_of(problem, blocks, held) | {"lse": results[1]}
    # A table that cannot change the score, as in `where(False, t[h], score)`, is not among these.
    read = {c.name(): c for c in options["score_mod"].captures()} if score.text else {}
    places: dict[str, Any] = {
        "grad_out": _readable(given[0]),
        "grad_lse": None if given[1] is None else _readable(given[1]),
        "captures": [],
    }
    sources, gradients = sources_of(problem), []
    for index in wanted:
        source = sources[index]
        dtype = torch.float32 if source.dtype.itemsize == 1 else source.dtype
        gradient = torch.empty_like(source, dtype=dtype, device=query.device)
        if index < len(_SOURCE_NAMES):
            places[_SOURCE_NAMES[index]] = gradient
        elif (name := table_name(index - len(_SOURCE_NAMES))) in read:
            places["captures"].append((read[name], gradient))
        else:
            gradient.zero_()
        gradients.append(gradient)
    try:
        _core.attention_backward(query, key, value, results[0], places, options)
    except ModFaultError as error:
        raise explain(error, score=score, mask=mask) from None
    return [gradient.to(sources[i]) for i, gradient in zip(wanted, gradients, strict=True)]

"""Runs programs on real tensors, through the extension."""

from __future__ import annotations

import functools
import re
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flexattn import _core
from flexattn._errors import InvalidArgumentError, ModFaultError, UnsupportedError

from ._parsing import parse
from ._program import Program, check_derivative, table_name

LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_SOURCE_NAMES = ("q", "k", "v", "sinks")
_HOST = torch.device("cpu")


class Problem(NamedTuple):
    """One attention call.

    `blocks` is empty, or one handle from `make_handle`, or the first two or all four of
    LIST_NAMES. With blocks, `mask` decides the partial ones; without, every pair.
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


def _explain(error: ModFaultError, **programs: Program) -> ModFaultError:
    """Says which tensors the generated names in a fault's message stand for."""
    notes = [
        f"{table_name(index)} of the {role} mod is a {table.dtype} of shape {list(table.shape)}"
        for role, program in programs.items()
        for index, table in enumerate(program.tables)
    ]
    return ModFaultError(f"{error} ({'; '.join(notes)})" if notes else str(error))


def _round_up(length: int, block: int) -> int:
    return -(-length // block) * block


def build_blocks(mask: Program, sizes: Sequence[int], block_size: Sequence[int]) -> _core.BlockMask:
    """The blocks of a mask of `[batch, heads, q_len, kv_len]`, without its mod.

    As in PyTorch, a size of 1 stands for any batch entry or head, and ragged blocks are padded
    with hidden pairs: they are never full, so a mod that changes later still decides them.
    """
    batch, heads, q_len, kv_len = sizes
    if min(sizes) < 0 or min(block_size) < 1:
        raise InvalidArgumentError(
            f"a block mask cannot have sizes {list(sizes)} and blocks of {list(block_size)}"
        )
    text = mask.text
    for name, size in (("b", batch), ("h", heads)):
        if size == 1:
            text = re.sub(rf"\b{name}\b", "0", text)
    options = {
        "batch": None if batch == 1 else batch,
        "heads": None if heads == 1 else heads,
        "q_len": _round_up(q_len, block_size[0]),
        "kv_len": _round_up(kv_len, block_size[1]),
        "q_block": block_size[0],
        "kv_block": block_size[1],
        "threads": torch.get_num_threads(),
    }
    mod = parse(_core.MaskMod, f"({text})&(q<{q_len})&(kv<{kv_len})", mask.tables, _HOST)
    try:
        blocks = _core.BlockMask.create(mod, options)
    except ModFaultError as error:
        raise _explain(error, mask=mask) from None
    return blocks.with_mask_mod(parse(_core.MaskMod, "True", (), _HOST), True)


def lists_of(blocks: _core.BlockMask, device: torch.device) -> list[Tensor]:
    tables = blocks.to_indices()
    return [torch.from_dlpack(tables[name].exporter()).to(device) for name in LIST_NAMES]


class _Owner:
    def __init__(self, blocks: _core.BlockMask) -> None:
        self.blocks = blocks


_OWNERS: weakref.WeakValueDictionary[int, _Owner] = weakref.WeakValueDictionary()


def make_handle(blocks: _core.BlockMask) -> Tensor:
    """A tensor that stands for `blocks` and keeps them alive, so they can be a graph's input."""
    # A random number means nothing in another process, where a saved graph might take it.
    number = secrets.randbits(63)
    with torch.inference_mode(False):  # A backward pass may have to save it.
        handle = torch.tensor([number], device=_HOST)
    handle.flexattn_owner = _OWNERS[number] = _Owner(blocks)
    return handle


def blocks_of(handle: Tensor) -> _core.BlockMask:
    owner = _OWNERS.get(handle.item())
    if owner is None:
        raise InvalidArgumentError(
            "this graph holds a BlockMask that no longer exists: pass the mask as an input, or "
            "read its kv_indices before exporting"
        )
    return owner.blocks


def _import_lists(lists: Sequence[Tensor], layout: Sequence[int]) -> _core.BlockMask:
    batch, heads, kv_len, q_block, kv_block = layout
    tables = {}
    for name, table in zip(LIST_NAMES, lists, strict=False):
        missing = (4 if name.endswith("indices") else 3) - table.dim()
        if missing > 0:
            table = table[(None,) * missing]
        if table.shape[0] > batch or table.shape[1] > heads:
            table = table[:batch, :heads]
        tables[name] = table
    indices = tables["kv_indices"]
    options = {
        "q_len": indices.shape[2] * q_block,
        "kv_len": max(indices.shape[-1] * kv_block, _round_up(kv_len, kv_block)),
        "q_block": q_block,
        "kv_block": kv_block,
    }
    return _core.BlockMask.from_indices(tables, None, options)


_IMPORTED = WeakIdKeyDictionary()


def _import_gpu_lists(lists: Sequence[Tensor], layout: Sequence[int]) -> _core.BlockMask:
    """Reuses the last import, and so its copy on the GPU, if the lists have the same values.

    Version counters would save the comparison, but miss writes by kernels and through `.data`.
    """
    copies = [table.to(_HOST, copy=True) for table in lists]
    known_layout, known, blocks = _IMPORTED.get(lists[1], (None, (), None))
    if (
        known_layout != layout
        or len(known) != len(copies)
        or not all(map(torch.equal, known, copies))
    ):
        blocks = _import_lists(copies, layout)
        _IMPORTED[lists[1]] = (layout, copies, blocks)
    return blocks


def _blocks_for(problem: Problem) -> _core.BlockMask:
    batch, heads, _, _ = problem.query.shape
    q_block, kv_block = problem.block_size
    lists = problem.blocks
    if len(lists) == 1:
        blocks = blocks_of(lists[0])
        if (
            blocks.batch() in (None, batch)
            and blocks.heads() in (None, heads)
            and (blocks.q_block(), blocks.kv_block()) == (q_block, kv_block)
        ):
            return blocks
        lists = lists_of(blocks, _HOST)
    layout = (batch, heads, problem.key.shape[2], q_block, kv_block)
    return _import_lists(lists, layout) if lists[1].is_cpu else _import_gpu_lists(lists, layout)


def with_fixed_blocks(problem: Problem) -> Problem:
    """The same problem, which later edits of its block lists do not reach."""
    if len(problem.blocks) < 2:
        return problem
    return problem._replace(blocks=[make_handle(_blocks_for(problem))])


@functools.lru_cache(maxsize=16)
def _one_partial_block(q_len: int, kv_len: int) -> _core.BlockMask:
    lists = (torch.ones(1, dtype=torch.int32, device=_HOST), torch.tensor([[0]], device=_HOST))
    return _import_lists(lists, (1, 1, kv_len, max(q_len, 1), max(kv_len, 1)))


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
    return query.new_empty(query.shape[:3], dtype=torch.float32)


def _options_of(problem: Problem) -> dict[str, Any]:
    query, key, _, score, mask, blocks, _, scale, sinks = problem
    device, on_host = query.device, query.is_cpu
    options: dict[str, Any] = {"threads": torch.get_num_threads()}
    if not on_host:
        options["stream"] = _stream_for(device)
    if scale is not None:
        options["scale"] = scale
    if sinks is not None:
        options["sinks"] = sinks
    if score.text:
        options["score_mod"] = parse(_core.ScoreMod, score.text, score.tables, device)
    mod = parse(_core.MaskMod, mask.text or "True", mask.tables, device)
    if blocks or (mask.tables and not on_host):
        # On a GPU, only a block mask's mod can read tables that lie there.
        listed = _blocks_for(problem) if blocks else _one_partial_block(query.size(2), key.size(2))
        options["block_mask"] = listed.with_mask_mod(mod, True)
        options["kv_offset"] = 0  # With an offset, the padded mask need only cover the tensors.
    elif mask.text:
        options["mask_mod"] = mod
    return options


def run(problem: Problem, lse: bool, max_scores: bool) -> tuple[Tensor, Any, Any]:
    """The output, and the lse and the largest scores or None."""
    query, key, value, score, mask = problem[:5]
    options = _options_of(problem)
    if lse:
        options["lse"] = empty_statistic(query)
    if max_scores:
        options["max_scores"] = empty_statistic(query)
    out = empty_output(query, value)
    try:
        _core.attention(query, key, value, out, options)
    except ModFaultError as error:
        raise _explain(error, score=score, mask=mask) from None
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
    options = _options_of(problem) | {"lse": results[1]}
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
        raise _explain(error, score=score, mask=mask) from None
    return [gradient.to(sources[i]) for i, gradient in zip(wanted, gradients, strict=True)]

"""Chooses the blocks that a call visits.

A mask is one of three lists of tensors:

    [handle]          It follows its mod.
    [handle, *lists]  The same, unless the lists have been edited since the handle was made.
    [*lists]          The lists are the mask. They are the partial ones, or those and the full ones.

A mask that follows its mod hides just what the mod hides now. Its blocks only save work, and are
built again when the mod, its tables' values or the call's sizes are no longer theirs. If the mod
lets each query choose its keys, a selection may take their place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import _core
from flexattn._errors import InvalidArgumentError, ModFaultError
from flexattn._memory import check_memory

from ._handles import HOST, NO_DIGEST, Fit, Owner, make_handle, read_handle
from ._lists import digest_of, import_lists, lists_of, round_up
from ._parsing import explain, parse
from ._program import Program, table_name
from ._recording import is_recorded, unrecorded
from ._selection import Blocks, Call, Choice, Split, choice_in, selections

# With so few queries, the CPU bounds a bare mod sooner than it could compare the mod's tables.
_FEW_QUERIES = 16
# Comparing this many bytes of a table takes less time than attention takes for one pair.
_BYTES_PER_PAIR = 8
_MOST_FITS = 4
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LONG_TABLE = 1024
_KEY_BLOCK = 128


def _distinct(table: Tensor) -> Tensor:
    """The table with its broadcast elements once."""
    table = table.detach().resolve_neg()
    check_memory(table)
    if 0 in table.stride():
        return table[tuple(slice(None if stride else 1) for stride in table.stride())]
    return table


def _bits(table: Tensor) -> Tensor:
    """The distinct elements as integers, so that NaN equals itself."""
    table = _distinct(table)
    start = table.storage_offset() * table.itemsize
    if table.numel() >= _LONG_TABLE and table.is_contiguous() and not (start | table.nbytes) % 8:
        return table.view(-1).view(torch.int64)  # Wide elements compare sooner.
    return table.view(_INTEGERS[table.itemsize])


def _is_worth_keeping(values: Sequence[Tensor], sizes: Sequence[int]) -> bool:
    return sum(table.nbytes for table in values) <= _BYTES_PER_PAIR * math.prod(sizes)


def _key(
    mask: Program, sizes: Sequence[int], block_size: Sequence[int], call: Call | None = None
) -> tuple[Any, ...]:
    """What blocks fit. A selection fits only its `call`."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in mask.tables]
    return mask.text, *sizes[2:], *block_size, call, *layouts


def _has_planes(blocks: Blocks, sizes: Sequence[int]) -> bool:
    if not isinstance(blocks, _core.BlockMask):
        return True
    return blocks.batch() in (None, sizes[0]) and blocks.heads() in (None, sizes[1])


def _build(
    mask: Program, sizes: Sequence[int], block_size: Sequence[int], padded: bool
) -> _core.BlockMask:
    """Blocks without a mod. If `padded` they are PyTorch's: they have its batch and heads, and a
    ragged block is filled with hidden pairs."""
    batch, heads, q_len, kv_len = sizes
    text = mask.text
    if padded:
        text = f"({text})&(q<{q_len})&(kv<{kv_len})"
        q_len, kv_len = round_up(q_len, block_size[0]), round_up(kv_len, block_size[1])
    held: list[Any] = []
    mod = parse(_core.MaskMod, text, mask.tables, HOST, held)
    options = {
        "batch": batch if mod.reads("b") or (padded and batch != 1) else None,
        "heads": heads if mod.reads("h") or (padded and heads != 1) else None,
        "q_len": q_len,
        "kv_len": kv_len,
        "q_block": block_size[0],
        "kv_block": block_size[1],
        "threads": torch.get_num_threads(),
    }
    try:
        blocks = _core.BlockMask.create(mod, options)
    except ModFaultError as error:
        raise explain(error, mask=mask) from None
    return blocks.with_mask_mod(parse(_core.MaskMod, "True", (), HOST, held), True)


def new_handle(mask: Program, sizes: Sequence[int], block_size: Sequence[int]) -> Tensor:
    """Builds a mask of `[batch, heads, q_len, kv_len]`."""
    if min(sizes) < 0 or min(block_size) < 1:
        raise InvalidArgumentError(
            f"a block mask cannot have sizes {list(sizes)} and blocks of {list(block_size)}"
        )
    if any(table.is_meta for table in mask.tables):
        return make_handle(Owner(None))
    values = [_bits(table) for table in mask.tables]
    is_kept = _is_worth_keeping(values, sizes)
    if is_kept and sizes[2] > _FEW_QUERIES and choice_in(mask, block_size):
        # Calls are unlikely to use these blocks, and finding them may take longer than a call.
        tables = [_distinct(table).clone().expand(table.shape) for table in mask.tables]
        owner = Owner(None)
        owner.make = functools.partial(_build, Program(mask.text, tables), sizes, block_size, True)
        return make_handle(owner)
    copies = [table.clone() for table in values] if is_kept else None
    blocks = _build(mask, sizes, block_size, padded=True)
    owner = Owner(blocks)
    if copies is not None:
        owner.fits = [Fit(_key(mask, sizes, block_size), copies, blocks)]
    return make_handle(owner)


def made_with(handle: Tensor) -> _core.BlockMask | None:
    """The blocks that the mask was made with, unless it has been saved and loaded."""
    owner = read_handle(handle)[0]
    if (make := owner.make) is not None:
        with unrecorded():
            owner.made, owner.make = make(), None
    return owner.made


def first_lists(handle: Tensor, device: torch.device) -> list[Tensor]:
    """The index tensors of the blocks that the mask was made with."""
    made = made_with(handle)
    if made is None:
        raise InvalidArgumentError(
            "this graph reads the index tensors of a BlockMask that no longer exists: pass the "
            "mask as an input, or read its kv_indices before exporting"
        )
    return lists_of(made, device)


def _split(operands: Sequence[Tensor]) -> tuple[Owner | None, Sequence[Tensor]]:
    """The owner of a mask that is not its lists, or None, and the lists."""
    if len(operands) % 2 == 0:
        return None, operands
    (owner, digest), lists = read_handle(operands[0]), operands[1:]
    return None if lists and digest != digest_of(lists) else owner, lists


def fixed_lists(operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """The lists of a mask that does not follow its mod, or None if only a graph's run can tell."""
    if len(operands) == 1:
        return ()
    if len(operands) % 2 and is_recorded():
        return None
    owner, lists = _split(operands)
    return lists if owner is None else ()


def visible_keys(
    lists: Sequence[Tensor], mask: Program, sizes: Sequence[int], block_size: Sequence[int]
) -> tuple[int, int]:
    """A range outside which the lists, or without any the mod, show no key."""
    if 0 in sizes or not (lists or mask.text):
        return 0, sizes[3]
    if not lists:
        block_size = sizes[2], _KEY_BLOCK
        lists = lists_of(_build(mask, sizes, block_size, padded=False), HOST)
    listed = [
        columns[torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]]
        for counts, columns in zip(lists[::2], lists[1::2], strict=True)
    ]
    if not len(columns := torch.cat(listed)):
        return 0, 0
    end = min((int(columns.max()) + 1) * block_size[1], sizes[3])
    return max(min(int(columns.min()) * block_size[1], end - 1), 0), end


def handle_for_lists(operands: Sequence[Tensor], lists: Sequence[Tensor]) -> Tensor:
    """The handle for lists that come from a mask. With it they follow the mod, if the mask does."""
    owner, _ = _split(operands)
    if owner is None:
        return make_handle(Owner(None), NO_DIGEST)
    return make_handle(owner, digest_of(lists))


def _with_selections(
    choice: Choice, mask: Program, call: Call, block_size: Sequence[int]
) -> Blocks:
    """Selections for the batch entries that gain by them, and blocks for the others."""
    detached = Program(mask.text, [table.detach() for table in mask.tables])
    with unrecorded():
        ways: list[Any] = selections(choice, detached, call, block_size)
        if not ways:
            return _build(mask, call[:4], block_size, padded=False)
        others = ~torch.stack([members for members, _ in ways]).any(0)
        if others.any():
            text = f"({mask.text})&{table_name(len(mask.tables))}[b]"
            only = Program(text, [*mask.tables, others])
            ways.append((others, _build(only, call[:4], block_size, padded=False)))
    return Split(ways) if len(ways) > 1 else ways[0][1]


def _fitted(
    owner: Owner, mask: Program, query: Tensor, key: Tensor, block_size: Sequence[int]
) -> Blocks | None:
    sizes, on_host = (*query.shape[:3], key.shape[2]), query.is_cpu
    if not mask.text or 0 in sizes or (on_host and sizes[2] <= _FEW_QUERIES):
        return None
    if any(t.is_cuda for t in mask.tables) and torch.cuda.is_current_stream_capturing():
        return None  # A replay may find any values in the tables.
    values = [_bits(table) for table in mask.tables]
    if not _is_worth_keeping(values, sizes):
        return None
    choice = choice_in(mask, block_size) if on_host else None
    call = choice and Call._make((*sizes, sizes[1] // max(key.shape[1], 1), query.dtype))
    wanted, others = _key(mask, sizes, block_size, call), []
    for fit in owner.fits:
        if fit.key != wanted or not _has_planes(fit.blocks, sizes):
            others.append(fit)
        elif all(map(torch.equal, fit.values, values)):
            return fit.blocks
    copies = [table.clone() for table in values]
    if choice and call:
        blocks = _with_selections(choice, mask, call, block_size)
    else:
        blocks = _build(mask, sizes, block_size, padded=False)
    owner.fits = [Fit(wanted, copies, blocks), *others[: _MOST_FITS - 1]]
    return blocks


def blocks_for(
    operands: Sequence[Tensor], mask: Program, query: Tensor, key: Tensor, block_size: Sequence[int]
) -> Blocks | None:
    """The blocks whose partial ones `mask` decides, or None if it is to decide every pair."""
    if not operands:
        return None
    owner, lists = _split(operands)
    if owner is None:
        return import_lists(lists, (*query.shape[:2], key.shape[2], *block_size))
    if owner.pinned:
        return owner.made
    return _fitted(owner, mask, query, key, block_size)


def pinned(blocks: Blocks | None) -> list[Tensor]:
    """The operands for which `blocks_for` gives `blocks`, whatever has changed."""
    return [] if blocks is None else [make_handle(Owner(blocks, pinned=True))]

"""PyTorch's index tensors, which list the blocks of each row: to and from the library's blocks."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flexattn import _core
from flexattn._memory import check_memory

from ._handles import HOST

_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def round_up(length: int, block: int) -> int:
    return -(-length // block) * block


def lists_of(blocks: _core.BlockMask, device: torch.device) -> list[Tensor]:
    tables = blocks.to_indices()
    return [torch.from_dlpack(tables[name].exporter()).to(device) for name in _NAMES]


def digest_of(lists: Sequence[Tensor]) -> tuple[int, ...]:
    """Two numbers that change with any edit. Version counters would miss writes by kernels, by
    NumPy and through `.data`."""
    digest = hashlib.sha256()
    for table in lists:
        check_memory(table)
        dense = table.cpu().contiguous()
        digest.update(struct.pack(f"<{dense.dim()}q", *dense.shape))
        digest.update(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    return struct.unpack_from("<2q", digest.digest())


def _import(lists: Sequence[Tensor], layout: Sequence[int]) -> _core.BlockMask:
    batch, heads, kv_len, q_block, kv_block = layout
    tables = {}
    for name, table in zip(_NAMES, lists, strict=False):
        missing = (4 if name.endswith("indices") else 3) - table.dim()
        if missing > 0:
            table = table[(None,) * missing]
        if table.shape[0] > batch or table.shape[1] > heads:
            table = table[:batch, :heads]
        tables[name] = table
    indices = tables["kv_indices"]
    options = {
        "q_len": indices.shape[2] * q_block,
        "kv_len": max(indices.shape[-1] * kv_block, round_up(kv_len, kv_block)),
        "q_block": q_block,
        "kv_block": kv_block,
    }
    return _core.BlockMask.from_indices(tables, None, options)


# By the storage of the indices.
_IMPORTED = WeakIdKeyDictionary()


def import_lists(lists: Sequence[Tensor], layout: Sequence[int]) -> _core.BlockMask:
    """`layout` is the call's batch, heads and key length, and the two block sizes.

    Lists on a GPU reuse their last import, and so its copy there, if they have the same values.
    """
    if lists[1].is_cpu:
        return _import(lists, layout)
    for table in lists:
        check_memory(table)
    copies = [table.to(HOST, copy=True) for table in lists]
    storage = lists[1].untyped_storage()
    known_layout, known, blocks = _IMPORTED.get(storage, (None, (), None))
    if (
        known_layout != layout
        or len(known) != len(copies)
        or not all(map(torch.equal, known, copies))
    ):
        blocks = _import(copies, layout)
        _IMPORTED[storage] = (layout, copies, blocks)
    return blocks


@functools.lru_cache(maxsize=16)
def one_partial_block(q_len: int, kv_len: int) -> _core.BlockMask:
    lists = (torch.ones(1, dtype=torch.int32, device=HOST), torch.tensor([[0]], device=HOST))
    return _import(lists, (1, 1, kv_len, max(q_len, 1), max(kv_len, 1)))

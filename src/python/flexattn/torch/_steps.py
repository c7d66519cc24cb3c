"""A quicker form of the block mask of a decode step.

A ragged block is never full, so with few queries the kernels would ask the mod about every key. As
a bare mod, the same mask is bounded anew in each call, from its tensors' present values, and most
blocks turn out wholly visible.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn import _arrays

from . import _ops
from ._native import LIST_NAMES, Problem, blocks_of
from ._program import Program, table_name

# With more queries or fewer keys, asking the mod costs less than bounding it.
_MOST_QUERIES = 16
_LEAST_KEYS = 1024
# Bounding copies and scans the mod's tensors, so they must be like offsets and lengths.
_MOST_ELEMENTS = 512


def _listed(handle: Tensor) -> tuple[str, list[Tensor]] | None:
    """The index of a table that is true in listed blocks, and that table unless all are listed.
    None if a block is full."""
    lists = blocks_of(handle).to_indices()
    counts, indices, full = (
        _arrays.Tensor(lists[name]).numpy()[:, :, 0] for name in LIST_NAMES[:3]
    )
    if full.any():
        return None
    used = np.arange(indices.shape[2]) < counts[..., None]
    if used.all():
        return "", []
    table = np.zeros_like(used)
    table[(*used.nonzero()[:2], indices[used])] = True
    index = ",".join(
        "0" if size == 1 else name for name, size in zip("bh", used.shape, strict=False)
    )
    return index, [torch.from_numpy(table)]


def with_bare_mask(problem: Problem) -> Problem:
    """An equal problem, without its blocks if they are one row of partial ones."""
    batch, heads, q_len, _ = problem.query.shape
    if len(problem.blocks) != 1 or q_len > _MOST_QUERIES or not problem.query.is_cpu:
        return problem
    kv_len = problem.key.shape[2]
    if kv_len < _LEAST_KEYS or _ops.is_recorded():
        return problem
    if sum(table.numel() for table in problem.mask.tables) > _MOST_ELEMENTS:
        return problem
    handle: Any = problem.blocks[0]
    blocks = blocks_of(handle)
    q_block, kv_block = problem.block_size
    if not (
        q_len <= blocks.q_len() == blocks.q_block() == q_block
        and kv_len <= blocks.kv_len()
        and kv_block == blocks.kv_block()
        and blocks.batch() in (None, batch)
        and blocks.heads() in (None, heads)
    ):
        return problem
    if not hasattr(handle, "flexattn_listed"):
        handle.flexattn_listed = _listed(handle)
    if handle.flexattn_listed is None:
        return problem
    index, tables = handle.flexattn_listed
    mask = problem.mask
    if tables:
        listed = f"{table_name(len(mask.tables))}[{index},kv//{kv_block}]"
        mask = Program(f"{listed}&({mask.text or True})", [*mask.tables, *tables])
    return problem._replace(mask=mask, blocks=())

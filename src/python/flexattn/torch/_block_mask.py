"""PyTorch's BlockMask, with index tensors that exist only once they are asked for."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.attention.flex_attention as torch_flex
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask
from torch.utils import _pytree

from . import _native, _ops
from ._tracer import Mod, trace_mod

__all__ = ["BlockMask", "TorchBlockMask", "create_block_mask", "operands_of"]

# What newer versions of PyTorch keep for their own backward pass.
_WRITE_ORDER = ("dq_write_order", "dq_write_order_full", "dq_kv_order", "dq_kv_order_spt")


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each row of blocks and each column, 1 if the lists name it."""
    slots = torch.arange(indices.shape[-1], device=indices.device)
    used = (slots < counts[..., None]) & (indices >= 0) & (indices < columns)
    grid = indices.new_zeros((*indices.shape[:-1], columns + 1))
    return grid.scatter(-1, torch.where(used, indices, columns).long(), 1)[..., :columns]


def _lists(grid: Tensor) -> list[Tensor]:
    order = grid.argsort(dim=-1, descending=True, stable=True)
    return [grid.sum(-1).int().contiguous(), order.int().contiguous()]


def _list_property(group: str, position: int) -> Any:
    def get(self: BlockMask) -> Any:
        return (self._kv_lists() if group == "kv" else self._q_lists())[position]

    def put(self: BlockMask, tensor: Tensor | None) -> None:
        lists = list(self._kv_lists() if group == "kv" else self._q_lists())
        lists[position] = tensor
        if group == "kv":
            self._kv = lists
        else:
            self._q = lists

    return property(get, put)


class BlockMask(TorchBlockMask):
    """A torch.nn.attention.flex_attention.BlockMask that `create_block_mask` makes as runs of
    blocks. Once an index tensor has been read, the tensors are the mask, and calls see edits."""

    # The defaults are for the base class's constructor, which assigns all eight tensors.
    _kv: Sequence[Any] | None = (None,) * 4
    _q: Sequence[Any] | None = (None,) * 4
    # While `_kv` is None: the blocks, the shape of `kv_indices`, and where it is to lie.
    _handle: Any = None
    _grid: tuple[int, int, int, int]
    _device: torch.device

    dq_write_order = dq_write_order_full = dq_kv_order = None
    dq_kv_order_spt: bool | None = None

    kv_num_blocks = _list_property("kv", 0)
    kv_indices = _list_property("kv", 1)
    full_kv_num_blocks = _list_property("kv", 2)
    full_kv_indices = _list_property("kv", 3)
    q_num_blocks = _list_property("q", 0)
    q_indices = _list_property("q", 1)
    full_q_num_blocks = _list_property("q", 2)
    full_q_indices = _list_property("q", 3)

    def _kv_lists(self) -> Sequence[Any]:
        if self._kv is None:
            self._kv = _ops.lists_of_handle(self._handle, self._grid, self._device)
        return self._kv

    def _q_lists(self) -> Sequence[Any]:
        if self._q is None:
            counts, indices, full_counts, full_indices = self._kv_lists()
            columns = (self.seq_lengths[1] + self.BLOCK_SIZE[1] - 1) // self.BLOCK_SIZE[1]
            full: list[Any] = [None, None]
            if full_counts is not None:
                full = _lists(_listed(full_counts, full_indices, columns).mT)
            self._q = _lists(_listed(counts, indices, columns).mT) + full
        return self._q

    def _twin(self) -> BlockMask:
        """A shallow copy, on which tensors can be made without turning this mask into them."""
        twin = _mask_of(self._kv, self.seq_lengths, self.BLOCK_SIZE, self.mask_mod)
        twin._q = self._q
        if self._kv is None:
            twin._handle, twin._grid, twin._device = self._handle, self._grid, self._device
        return _with_write_order(twin, self)

    __copy__ = _twin

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kv": self._twin()._kv_lists(), "_handle": None}

    @property
    def shape(self) -> tuple[int, ...]:
        grid = self._grid if self._kv is None else self._kv[1].shape
        return (*grid[:-2], *self.seq_lengths)

    def __getitem__(self, index: Any) -> BlockMask:
        self._kv_lists()  # A decode loop slices at every step, so the tensors are kept.
        whole = self._twin()
        lazy = whole._q is None and whole.dq_write_order is None
        if lazy:
            whole._q = (None,) * 4
        part = TorchBlockMask.__getitem__(whole, index)
        lists = [part.kv_num_blocks, part.kv_indices, part.full_kv_num_blocks, part.full_kv_indices]
        result = _mask_of(lists, part.seq_lengths, part.BLOCK_SIZE, part.mask_mod)
        if not lazy and part.q_indices is None:
            result._q = (None,) * 4
        return _with_write_order(result, part)

    def to(self, device: torch.device | str) -> BlockMask:
        """The same mask, with its index tensors on `device`."""
        moved = self._twin()
        moved._device = torch.device(device)
        moved._kv, moved._q = _moved(self._kv, device), _moved(self._q, device)
        for name in _WRITE_ORDER[:3]:
            if getattr(self, name) is not None:
                setattr(moved, name, getattr(self, name).to(device))
        return moved

    def sparsity(self) -> float:
        """The percentage of blocks that are not computed."""
        if self._kv is None and self._grid == _ops.grid_of(self.shape, self.BLOCK_SIZE):
            return _native.blocks_of(self._handle).sparsity()
        return TorchBlockMask.sparsity(self._twin())

    def to_dense(self) -> Tensor:
        """1 for each block that is computed, and 0 for the others."""
        counts, indices, full_counts, full_indices = self._twin()._kv_lists()
        grid = _listed(counts, indices, indices.shape[-1])
        if full_counts is not None:
            grid = grid | _listed(full_counts, full_indices, indices.shape[-1])
        return grid.int().contiguous()

    def __repr__(self) -> str:
        return TorchBlockMask.__repr__(self._twin())


def _moved(lists: Sequence[Any] | None, device: Any) -> list[Any] | None:
    return None if lists is None else [None if t is None else t.to(device) for t in lists]


def _with_write_order(mask: BlockMask, source: TorchBlockMask) -> BlockMask:
    for name in _WRITE_ORDER:
        if getattr(source, name, None) is not None:
            setattr(mask, name, getattr(source, name))
    return mask


def _mask_of(lists: Sequence[Any] | None, lengths: Any, block_size: Any, mod: Mod) -> BlockMask:
    mask = object.__new__(BlockMask)
    mask._kv, mask._q = lists, None
    mask.seq_lengths, mask.BLOCK_SIZE, mask.mask_mod = lengths, block_size, mod
    return mask


_pytree.register_pytree_node(
    BlockMask,
    BlockMask._flatten,
    BlockMask._unflatten,
    flatten_with_keys_fn=BlockMask._flatten_with_keys,
    serialized_type_name="flexattn.torch.BlockMask",
)


def operands_of(mask: TorchBlockMask) -> list[Tensor]:
    """The `blocks` of a Problem."""
    if isinstance(mask, BlockMask) and mask._kv is None:
        return [mask._handle]
    if mask.full_kv_num_blocks is None:
        return [mask.kv_num_blocks, mask.kv_indices]
    return [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Finds the empty, partial and full blocks of `mask_mod`, without evaluating every pair.

    `B` or `H` may be None or 1 if the blocks are the same for all. With `separate_full_blocks`
    false, full blocks are listed as partial. The last two arguments serve PyTorch's own backward.
    """
    if torch_flex._get_mod_type(mask_mod) != torch_flex._ModificationType.MASK_MOD:
        raise AssertionError(f"create_block_mask takes a mask mod, not the score mod {mask_mod}")
    if not isinstance(dq_kv_order, bool):
        raise ValueError(f"dq_kv_order must be a bool, not {dq_kv_order!r}")
    if _compile and not torch.compiler.is_compiling():
        warnings.warn("_compile has no effect", DeprecationWarning, stacklevel=2)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    block_size = BLOCK_SIZE if isinstance(BLOCK_SIZE, Sequence) else (BLOCK_SIZE, BLOCK_SIZE)
    sizes = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    mask = _mask_of(None, (Q_LEN, KV_LEN), tuple(block_size), mask_mod)

    if torch.compiler.is_dynamo_compiling():
        from ._compile import build_lists

        mask._kv = build_lists(mask_mod, sizes, mask.BLOCK_SIZE, device)
    elif _ops.is_recorded():
        mask._kv = _ops.lists_for(trace_mod(mask_mod, device, False), sizes, block_size, device)
    else:
        sizes = (int(sizes[0]), int(sizes[1]), int(Q_LEN), int(KV_LEN))
        blocks = _native.build_blocks(trace_mod(mask_mod, device, False), sizes, block_size)
        mask._handle = _native.make_handle(blocks)
        mask._grid, mask._device = _ops.grid_of(sizes, block_size), device

    if not separate_full_blocks:
        mask._kv = [*_lists(mask.to_dense()), None, None]
    if compute_dq_write_order and hasattr(torch_flex, "_compute_dq_write_order_from_block_mask"):
        orders = torch_flex._compute_dq_write_order_from_block_mask(mask, dq_kv_order)
        mask.dq_write_order, mask.dq_write_order_full = orders
        mask.dq_kv_order_spt = dq_kv_order
    return mask

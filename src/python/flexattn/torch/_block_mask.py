"""PyTorch's BlockMask, with index tensors that exist only once they are asked for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.attention.flex_attention as torch_flex
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask
from torch.utils import _pytree

from flexattn._errors import InvalidArgumentError

from . import _blocks, _ops
from ._handles import Owner, make_handle, read_handle
from ._recording import is_recorded, unrecorded
from ._tracer import Mod, trace_mod

__all__ = ["BlockMask", "TorchBlockMask", "check_planes", "create_block_mask", "operands_of"]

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


def _to_keep(make: Callable[[], Any], sources: Sequence[Any]) -> Any:
    """Tensors for a mask to hold. A mask of real tensors outlasts any tracer that is running."""
    if torch.compiler.is_dynamo_compiling() or any(
        t is not None and type(t) is not Tensor for t in sources
    ):
        return make()
    with unrecorded():
        return make()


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

    return property(get, put, doc="As in PyTorch. It is made when it is first read.")


class BlockMask(TorchBlockMask):
    """A torch.nn.attention.flex_attention.BlockMask.

    One from `create_block_mask` hides what its `mask_mod` hides at the time of each call. Once its
    index tensors are edited or sliced they are the mask, as are those that the caller gives.
    """

    # The defaults are for the base class's constructor, which assigns all eight tensors.
    _kv: Sequence[Any] | None = (None,) * 4
    _q: Sequence[Any] | None = (None,) * 4
    # None unless the mask comes from `create_block_mask`: see `_blocks`.
    _handle: Any = None
    # While `_kv` is None: the shape of `kv_indices`, and where it is to lie.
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
            self._handle, self._kv = _to_keep(self._make_kv_lists, [self._handle])
        return self._kv

    def _make_kv_lists(self) -> tuple[Tensor, list[Tensor]]:
        lists = _ops.lists_of_handle(self._handle, self._grid, self._device)
        return _ops.handle_for_lists([self._handle], lists), lists

    def _q_lists(self) -> Sequence[Any]:
        if self._q is None:
            self._q = _to_keep(self._make_q_lists, self._kv_lists())
        return self._q

    def _make_q_lists(self) -> list[Any]:
        counts, indices, full_counts, full_indices = self._kv_lists()
        columns = (self.seq_lengths[1] + self.BLOCK_SIZE[1] - 1) // self.BLOCK_SIZE[1]
        full: list[Any] = [None, None]
        if full_counts is not None:
            full = _lists(_listed(full_counts, full_indices, columns).mT)
        return _lists(_listed(counts, indices, columns).mT) + full

    def _twin(self) -> BlockMask:
        """A shallow copy, on which tensors can be made without this mask keeping them."""
        twin = _mask_of(self._kv, self.seq_lengths, self.BLOCK_SIZE, self.mask_mod)
        twin._q, twin._handle = self._q, self._handle
        if self._kv is None:
            twin._grid, twin._device = self._grid, self._device
        return _with_write_order(twin, self)

    __copy__ = _twin

    def __getstate__(self) -> dict[str, Any]:
        twin = self._twin()
        state = {**self.__dict__, "_kv": twin._kv_lists(), "_handle": twin._handle}
        if type(twin._handle) is Tensor and not twin._handle.is_meta:
            # The copy has tables of its own, so the blocks that fit one would not fit the other.
            with unrecorded():
                state["_handle"] = make_handle(Owner(None), read_handle(twin._handle)[1])
        return state

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        cropped = TorchBlockMask._adjust(self, new_q_len, new_kv_len)
        if self._handle is not None:
            cropped._handle = _ops.handle_for_lists(operands_of(self), operands_of(cropped))
        return cropped

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch, the heads, and the two lengths."""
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
            made = _blocks.made_with(self._handle)
            if made is not None:
                return made.sparsity()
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


def _flatten(mask: BlockMask) -> tuple[list[Any], Any]:
    """The handle is one more leaf, which only masks that follow their mod have."""
    leaves, context = mask._flatten()
    handles = [] if mask._handle is None else [mask._handle]
    return [*leaves, *handles], (context, len(leaves))


def _flatten_with_keys(mask: BlockMask) -> tuple[list[Any], Any]:
    leaves, context = _flatten(mask)
    keys = [key for key, _ in mask._flatten_with_keys()[0]]
    return list(zip([*keys, _pytree.GetAttrKey("_handle")], leaves, strict=False)), context


def _unflatten(leaves: Any, context: Any) -> BlockMask:
    leaves, (inner, count) = tuple(leaves), context
    mask = BlockMask._unflatten(leaves[:count], inner)
    if len(leaves) > count:
        mask._handle = leaves[count]
    return mask


_pytree.register_pytree_node(
    BlockMask,
    _flatten,
    _unflatten,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="flexattn.torch.BlockMask",
)


def _handles_of(mask: TorchBlockMask) -> list[Tensor]:
    return [mask._handle] if isinstance(mask, BlockMask) and mask._handle is not None else []


def operands_of(mask: TorchBlockMask) -> list[Tensor]:
    """The `blocks` of a Problem."""
    if isinstance(mask, BlockMask) and mask._kv is None:
        return [mask._handle]
    operands = [*_handles_of(mask), mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is None:
        return operands
    return [*operands, mask.full_kv_num_blocks, mask.full_kv_indices]


def check_planes(mask: TorchBlockMask, query: Tensor) -> None:
    """A mask that was made for fewer batch entries or heads was made for another call."""
    if not _handles_of(mask):
        return
    sizes = mask.shape[:-2]
    for what, size, needed in zip(("batch entries", "heads"), sizes, query.shape, strict=False):
        if size != 1 and size < needed:
            raise InvalidArgumentError(
                f"block_mask was created for {size} {what}, but the query has {needed}"
            )


def _is_mask_mod(mod: Mod) -> bool:
    # PyTorch counts a method's `self` among its arguments.
    if type(mod) is MethodType and mod.__code__.co_argcount - len(mod.__defaults__ or ()) == 5:
        return True
    return torch_flex._get_mod_type(mod) == torch_flex._ModificationType.MASK_MOD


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

    A `B` or `H` of None or 1 serves any number. A call builds the blocks again if the mod or the
    values that it reads have changed. With `separate_full_blocks` false, full blocks are listed as
    partial. The last two arguments serve PyTorch's own backward.
    """
    if not _is_mask_mod(mask_mod):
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
        from ._compile import new_handle

        mask._handle = new_handle(mask_mod, sizes, mask.BLOCK_SIZE, device)
    elif is_recorded():
        program = trace_mod(mask_mod, device, False, sizes=sizes)
        mask._handle = _ops.new_handle(program, sizes, block_size)
    else:
        sizes = (int(sizes[0]), int(sizes[1]), int(Q_LEN), int(KV_LEN))
        program = trace_mod(mask_mod, device, False, sizes=sizes)
        mask._handle = _blocks.new_handle(program, sizes, block_size)
    mask._grid, mask._device = _ops.grid_of(sizes, block_size), device

    if not separate_full_blocks:
        partial = _lists(mask.to_dense())
        mask._kv = [*partial, None, None]
        mask._handle = _ops.handle_for_lists([mask._handle], partial)
    if compute_dq_write_order and hasattr(torch_flex, "_compute_dq_write_order_from_block_mask"):
        orders = torch_flex._compute_dq_write_order_from_block_mask(mask, dq_kv_order)
        mask.dq_write_order, mask.dq_write_order_full = orders
        mask.dq_kv_order_spt = dq_kv_order
    return mask

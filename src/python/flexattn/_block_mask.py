"""Block masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias

from flexattn import _core
from flexattn._arrays import ArrayLike, Immutable, NumpyArray, Tensor
from flexattn._memory import check_views
from flexattn._mods import MaskMod, MaskModLike, compile_mod

BlockKind: TypeAlias = Literal["empty", "partial", "full"]
_KINDS: tuple[BlockKind, ...] = ("empty", "partial", "full")
_MAX_TITLE = 320


def _options(
    q_len: int,
    kv_len: int,
    batch: int | None,
    heads: int | None,
    block_size: int | tuple[int, int],
    threads: int | None,
) -> dict[str, object]:
    q_block, kv_block = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    lengths = {"q_len": q_len, "kv_len": kv_len, "q_block": q_block, "kv_block": kv_block}
    return {**lengths, "batch": batch, "heads": heads, "threads": threads}


def _as_it_is_now(mask_mod: MaskModLike) -> _core.MaskMod:
    """The mod for a snapshot, which reads its arrays once."""
    mod = compile_mod(_core.MaskMod, mask_mod, "snapshot")
    check_views(mod)
    return mod


class BlockMask(Immutable):
    """Which blocks of the positions [0, q_len) x [0, kv_len) are empty, partial or full, with the
    mod that decides the partial ones. It is a snapshot of the mod's arrays. Immutable.

    Make one with `create` or `from_indices`.
    """

    __slots__ = ("_handle",)

    def __init__(self, handle: _core.BlockMask) -> None:
        if not isinstance(handle, _core.BlockMask):
            raise TypeError("make a BlockMask with BlockMask.create or BlockMask.from_indices")
        self._handle = handle

    @staticmethod
    def create(
        mask_mod: MaskModLike,
        q_len: int,
        kv_len: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        block_size: int | tuple[int, int] = 128,
        threads: int | None = None,
    ) -> BlockMask:
        """Without `batch` or `heads`, one mask serves them all, and the mod must not read `b` or
        `h`. `block_size` is one size, or that of queries and that of keys."""
        options = _options(q_len, kv_len, batch, heads, block_size, threads)
        return BlockMask(_core.BlockMask.create(_as_it_is_now(mask_mod), options))

    @staticmethod
    def from_indices(
        indices: Mapping[str, ArrayLike | None],
        mask_mod: MaskModLike | None,
        q_len: int,
        kv_len: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        block_size: int | tuple[int, int] = 128,
        threads: int | None = None,
    ) -> BlockMask:
        """Imports block lists under the names that PyTorch and `to_indices` give them, in any
        order. Entries past a row's count, and -1, are skipped."""
        options = _options(q_len, kv_len, batch, heads, block_size, threads)
        mod = None if mask_mod is None else _as_it_is_now(mask_mod)
        return BlockMask(_core.BlockMask.from_indices(dict(indices), mod, options))

    def to_indices(self) -> dict[str, NumpyArray]:
        """PyTorch's eight index tensors, as int32: kv_num_blocks, kv_indices, q_num_blocks and
        q_indices for the partial blocks, and the same after `full_` for the full ones."""
        return {name: Tensor(table).numpy() for name, table in self._handle.to_indices().items()}

    def slice(self, begin: int, end: int) -> BlockMask:
        """The query blocks [begin, end) as a mask of their own, whose rows count from 0."""
        return BlockMask(self._handle.slice(begin, end))

    def with_mask_mod(self, mask_mod: MaskModLike) -> BlockMask:
        """The same blocks, with another mod for the partial ones."""
        return BlockMask(self._handle.with_mask_mod(_as_it_is_now(mask_mod), False))

    def with_live_mask_mod(self, mask_mod: MaskModLike) -> BlockMask:
        """The same, but no snapshot: each call reads the mod's arrays as they are then."""
        return BlockMask(self._handle.with_mask_mod(MaskMod(mask_mod)._handle, True))

    @property
    def batch(self) -> int | None:
        """None if the mask serves any number."""
        return self._handle.batch()

    @property
    def heads(self) -> int | None:
        """None if the mask serves any number."""
        return self._handle.heads()

    @property
    def q_len(self) -> int:
        """It covers the queries from 0 up to this."""
        return self._handle.q_len()

    @property
    def kv_len(self) -> int:
        """It covers the keys from 0 up to this."""
        return self._handle.kv_len()

    @property
    def block_size(self) -> tuple[int, int]:
        """Queries and keys in a block."""
        return self._handle.q_block(), self._handle.kv_block()

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of blocks."""
        return self._handle.q_blocks(), self._handle.kv_blocks()

    @property
    def mask_mod(self) -> MaskMod:
        """The mod that decides the partial blocks."""
        return MaskMod(self._handle.mask_mod())

    @property
    def nbytes(self) -> int:
        """The memory that it holds, copies of tables included."""
        return self._handle.bytes()

    def block(self, b: int, h: int, q_block: int, kv_block: int) -> BlockKind:
        """Whether one block is empty, partial or full."""
        return _KINDS[self._handle.block(b, h, q_block, kv_block)]

    def sparsity(self) -> float:
        """The percentage, 0 to 100, of query-key pairs that lie in empty blocks."""
        return self._handle.sparsity()

    def to_text(self, b: int = 0, h: int = 0, *, max_cells: int = 32) -> str:
        """A picture of one batch entry and head, with at most `max_cells` cells each way."""
        return self._handle.draw(b, h, max_cells, None)

    def to_svg(self, b: int = 0, h: int = 0, *, max_cells: int = 64, title: str = "") -> str:
        """The same as an SVG image. The default title is the mod's text."""
        title = title or str(self.mask_mod)
        if len(title) > _MAX_TITLE:
            title = title[: _MAX_TITLE - 3] + "..."
        return self._handle.draw(b, h, max_cells, title)

    def _has_blocks(self) -> bool:
        return 0 not in (self.batch, self.heads, *self.grid)

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if self._has_blocks() else None

    def __str__(self) -> str:
        return f"{self!r}\n{self.to_text().rstrip()}" if self._has_blocks() else repr(self)

    def __repr__(self) -> str:
        return (
            f"BlockMask(q_len={self.q_len}, kv_len={self.kv_len}, batch={self.batch}, "
            f"heads={self.heads}, block_size={self.block_size}, sparsity={self.sparsity():.2f}%)"
        )

"""The paged KV cache, and access to pages that the caller manages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, overload

import numpy as np

from flexattn import _core
from flexattn._arrays import (
    Array,
    ArrayLike,
    ArrayT,
    DTypeLike,
    NumpyArray,
    Tensor,
    dtype_name,
    shape_of,
)
from flexattn._attention import compute
from flexattn._autograd import History, recorded
from flexattn._memory import view_of
from flexattn._options import Execution, KeyValues, RaggedBatch, fields_of

if TYPE_CHECKING:
    from typing_extensions import Required, Unpack

    from flexattn._attention import ResultOptions

    class CacheOptions(TypedDict, total=False):
        kv_heads: Required[int]
        qk_dim: Required[int]
        v_dim: int | None
        latent: bool
        dtype: DTypeLike
        v_dtype: DTypeLike
        center_keys: bool
        page_size: int
        memory: Array | None

    class StepOptions(ResultOptions, total=False):
        parents: ArrayLike | None
        positions: ArrayLike | None
        share_prefixes: bool


Step: TypeAlias = Mapping[int, int] | Iterable[tuple[int, int]]
"""Each request's sequence and number of new tokens, in the order of the batch."""


def write_slots(
    pages: KeyValues,
    slots: ArrayLike,
    k: Array,
    v: Array | None = None,
    **execution: Unpack[Execution],
) -> None:
    """Stores tokens `[tokens, kv_heads, dim]` in pages that the caller manages.

    A slot is page * page_size + offset, or -1 to skip a token. If it fails, nothing is written.
    """
    fields = fields_of(execution, k)
    recorded(lambda: _core.write_slots(vars(pages), slots, k, v, fields), vars(pages).values())


def read_slots(
    pages: KeyValues,
    slots: ArrayLike,
    k: Array | None,
    v: Array | None = None,
    **execution: Unpack[Execution],
) -> None:
    """The reverse: fills `k` and `v`, with the scales applied. The row of a -1 is left as it is."""
    fields = fields_of(execution, pages.k)
    recorded(lambda: _core.read_slots(vars(pages), slots, k, v, fields), (k, v))


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share a window, and so one pool of pages and one page table."""

    layers: Sequence[int]
    """The groups together name each of 0, 1, 2, ... once."""
    pages: int
    """Each holds `page_size` tokens of every layer of the group."""
    window: int | None = None
    """The default keeps every token."""
    first_tokens: int = 0
    """How many of a sequence's first tokens stay, and stay visible, when they leave the window."""


def _cache_fields(groups: Sequence[LayerGroup], given: Any) -> tuple[list[Any], dict[str, Any]]:
    names = {
        key: dtype_name(given[key]) for key in ("dtype", "v_dtype") if given.get(key) is not None
    }
    return [vars(group) for group in groups], {**given, **names}


def _pairs(step: Step) -> list[tuple[int, int]]:
    return list(step.items() if isinstance(step, Mapping) else step)


class KvCache:
    """The paged keys and values of a whole model.

    A step is one `reserve`, then for each layer a `write` and an `attention`. It lasts until the
    next `reserve`, `cancel`, `release`, `truncate`, `keep`, `fork` or `restore`. A call that fails
    changes nothing. Reading a token that was reserved and never written is an error, and so are a
    plan, batch and slots of another step. Any thread may call any method: one that changes the
    cache waits for the others.

    `dtype` is f32, bf16 (the default), f16, i8, fp8_e4m3, q8_0 or q4_0. `v_dtype` defaults to it,
    `v_dim` to `qk_dim`, and `page_size` to 32. With `latent` it stores keys alone, whose first
    `v_dim` elements are the values. `memory` is a contiguous array of `bytes_needed` to use in
    place of its own. Set `center_keys=False` if your own code reads the codes of quantized keys.
    """

    def __init__(self, groups: Sequence[LayerGroup], **options: Unpack[CacheOptions]) -> None:
        layers, fields = _cache_fields(groups, options)
        if fields.get("memory") is not None:
            fields["memory"] = view_of(fields["memory"], "the cache's memory")
        self._history = History(_core.guards(fields.get("memory")))
        self._unchecked = _core.KvCache(layers, fields)
        self._v_dim = self._handle.layer(0)["v"].layout()[1][-1]

    @property
    def _handle(self) -> _core.KvCache:
        self._history.check()
        return self._unchecked

    @staticmethod
    def bytes_needed(groups: Sequence[LayerGroup], **options: Unpack[CacheOptions]) -> int:
        """The size that `memory` must have, for a cache of these arguments."""
        return _core.KvCache.bytes_needed(*_cache_fields(groups, options))

    @property
    def layers(self) -> int:
        """How many layers it has."""
        return self._handle.layers()

    def group_of(self, layer: int) -> int:
        """The index of the layer's group."""
        return self._handle.group_of(layer)

    def add(self, position: int = 0) -> int:
        """A new, empty sequence, whose first token will be at `position`. That is then its length.
        No number is given out twice."""
        return self._handle.add(position)

    def fork(self, parent: int, length: int | None = None) -> int:
        """A new sequence of the first `length` tokens of `parent`, which shares its pages."""
        return self._handle.fork(parent, length)

    def release(self, sequence: int) -> None:
        """Ends a sequence, and frees the pages that no fork shares."""
        self._handle.release(sequence)

    def save(self, sequence: int) -> NumpyArray:
        """The tokens that the sequence holds, as raw uint8. It may then be released."""
        return Tensor(self._handle.save(sequence)).numpy()

    def restore(self, saved: Array | bytes | bytearray | memoryview) -> int:
        """A new sequence with the bits of one that a cache with the same options saved."""
        if isinstance(saved, bytes | bytearray | memoryview):
            saved = np.frombuffer(saved, np.uint8)
        return self._handle.restore(saved)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._handle.truncate(sequence, length)

    def keep(self, sequence: int, start: int, accepted: Iterable[int]) -> None:
        """Keeps the first `start` tokens, then those at start + accepted[i], which ascend."""
        self._handle.keep(sequence, start, list(accepted))

    def length(self, sequence: int) -> int:
        """The position of its next token. The current step's tokens count."""
        return self._handle.length(sequence)

    def first_held(self, sequence: int, group: int = 0) -> int:
        """The position from which the group holds every token."""
        return self._handle.first_held(sequence, group)

    def read(self, sequence: int, layer: int) -> tuple[NumpyArray, NumpyArray]:
        """f32 copies `[tokens, kv_heads, dim]` of the keys and values from `first_held` on."""
        k, v = self._handle.read(sequence, layer)
        return Tensor(k).numpy(), Tensor(v).numpy()

    def pages_free(self, group: int = 0) -> int:
        """How many of the group's pages no sequence holds."""
        return self._handle.pages_free(group)

    def trim(self) -> None:
        """Gives the memory of the free pages back to the system."""
        self._handle.trim()

    def pages_needed(self, step: Step, group: int = 0) -> int:
        """By how much `reserve(step)` would lower `pages_free`. It can be negative."""
        return self._handle.pages_needed(_pairs(step), group)

    def reserve(self, step: Step) -> None:
        """Starts a step: lengthens each sequence, or raises CacheFullError."""
        self._handle.reserve(_pairs(step))
        self._history.cut()

    def cancel(self) -> None:
        """Takes the current step back: each sequence has its length of before `reserve`."""
        self._handle.cancel()

    def write(
        self, layer: int, k: Array, v: Array | None = None, **execution: Unpack[Execution]
    ) -> None:
        """Stores one layer of the step's new tokens, `[tokens, kv_heads, dim]`."""
        recorded(lambda: self._handle.write(layer, k, v, execution), (self._history,))

    @overload
    def attention(
        self,
        layer: int,
        q: ArrayT,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[StepOptions],
    ) -> ArrayT: ...
    @overload
    def attention(
        self, layer: int, q: ArrayT, *, return_lse: Literal[True], **options: Unpack[StepOptions]
    ) -> tuple[ArrayT, ArrayT]: ...
    def attention(
        self, layer: int, q: Array, *, return_lse: bool = False, **options: Unpack[StepOptions]
    ) -> Any:
        """`ragged_attention` of the step's queries over one layer, during which no other thread
        changes the cache. It also takes RaggedBatch's parents, positions and share_prefixes."""
        fields = fields_of(options, q)
        more = {key: fields.pop(key, None) for key in ("parents", "positions", "share_prefixes")}
        return compute(
            q,
            lambda: (*shape_of(q, "q", 3)[:2], self._v_dim),
            fields,
            return_lse,
            lambda out: self._handle.attention(layer, q, out, more, fields),
            held=(self._history,),
        )

    def layer(self, layer: int) -> KeyValues:
        """A layer's pages as Tensor views: the same in every step. They keep the memory alive."""
        views = self._handle.layer(layer).items()
        return KeyValues(**{key: Tensor(view.guarded(self._history)) for key, view in views})

    def batch(self, group: int = 0) -> RaggedBatch:
        """A copy of the step's lengths and page table, for a Plan."""
        fields = self._handle.batch(group)
        for name, value in fields.items():
            if isinstance(value, _core.Tensor):
                fields[name] = Tensor(value).numpy()
        return RaggedBatch(**fields)

    def slots(self, group: int = 0) -> NumpyArray:
        """The slots of the step's new tokens. Code that fills `layer` itself calls this first."""
        return Tensor(self._handle.slots(group)).numpy()

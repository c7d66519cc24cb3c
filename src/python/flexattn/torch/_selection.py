"""Finds the blocks of keys that a mask lets each query choose, for the library's `selected`.

A mask chooses if it is a conjunction, and one of its terms reads a table and depends on the query
and on `kv // block`. That term may be a union, as of chosen blocks and a window. Terms that hold
for whole blocks are decided here, and the kernel is left with the others.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flexattn import _core

from ._graph import Node, Values, conjunction_text, graph_of
from ._program import Program

# Trying every block for every query takes as long as attention does, if blocks are shorter.
_LEAST_TRIED_BLOCK = 8
# So many pairs of a query and a block are tried at a time.
_MOST_TRIED = 1 << 21
# A query that chooses a greater share of the blocks ends the search.
_MOST_SHARE = 0.75
# The gain is estimated from every 16th row of the mask's blocks, or from more if those are few.
_MOST_STRIDE = 16
_LEAST_SAMPLED_ROWS = 2

# Beside a pair in a full block: what one costs in a partial block that reads a table, what one
# costs among regrouped queries, and what reading a key for a single token does.
_PARTIAL_PAIR = 2.0
_REGROUPED_PAIR = 1.7
_LONE_KEY = 16


class Selection(NamedTuple):
    """The options `selected` and `selected_block`, and the text of what is left of the mask."""

    entries: Tensor
    block: int
    rest: str


class Split(NamedTuple):
    """A batch whose entries run in different ways. Each way has a boolean for each entry, and
    hides all keys from the entries that are not its own."""

    ways: list[tuple[Tensor, _core.BlockMask | Selection]]

    def forward(self, run: Callable[[Blocks], Any]) -> Any:
        """Takes each entry of the results, which may be None, from the run of its own way."""
        results = run(self.ways[0][1])
        for members, blocks in self.ways[1:]:
            for result, part in zip(results, run(blocks), strict=True):
                if result is not None:
                    result[members] = part[members]
        return results

    def backward(
        self, run: Callable[[Blocks, list[Any]], list[Tensor]], given: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Adds up the ways' gradients. Each gets its own entries of the `given` ones."""

        def own(members: Tensor) -> list[Any]:
            return [
                x if x is None else x.where(members.view(-1, *[1] * (x.dim() - 1)), 0)
                for x in given
            ]

        totals = run(self.ways[0][1], own(self.ways[0][0]))
        for members, blocks in self.ways[1:]:
            for total, part in zip(totals, run(blocks, own(members)), strict=True):
                total += part
        return totals


Blocks: TypeAlias = _core.BlockMask | Selection | Split


class Call(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    group: int
    dtype: torch.dtype


class Choice(NamedTuple):
    """A mask that is the union of the `sources`, and the `others` as well."""

    root: Node
    sources: list[Node]
    others: list[Node]
    block: int


def _entry(node: Node, block: int) -> Node | None:
    """The `x` of `x == kv // block`, if it does not depend on the key."""
    if node.op == "Eq" and node.exact and node.grain("kv") == block:
        for x, y in (node.args, node.args[::-1]):
            if y.op == "position" and y.grain("kv") and not x.grain("kv"):
                return x if x.dtype is torch.int64 else None
    return None


def _chooses(node: Node) -> bool:
    block = node.grain("kv")
    is_coarse = block >= _LEAST_TRIED_BLOCK or _entry(node, block) is not None
    return node.exact and node.reads and node.grain("q") > 0 and is_coarse


def _is_whole(node: Node, block: int) -> bool:
    """Whether it can be evaluated for all the keys of a block at once."""
    return node.exact and node.grain("kv") % block == 0


@functools.lru_cache(maxsize=64)
def _choice_in(root: Node) -> Choice | None:
    terms = root.terms("BitAnd")
    for term in terms:
        sources = [x for x in term.terms("BitOr") if x.op != "number" or x.value]
        block = math.gcd(*(x.grain("kv") for x in sources if _chooses(x)))
        if block >= _LEAST_TRIED_BLOCK or (block and all(_entry(x, block) for x in sources)):
            return Choice(root, sources, [other for other in terms if other is not term], block)
    return None


def choice_in(mask: Program, block_size: Sequence[int]) -> Choice | None:
    """The choice in a mask's structure, if it is finer than blocks of `block_size`."""
    if not mask.tables or not all(table.is_cpu for table in mask.tables):
        return None
    root = graph_of(mask)
    choice = None if root is None else _choice_in(root)
    if choice is None or choice.block % block_size[1]:
        return choice
    return choice if any(x.grain("q") % block_size[0] for x in choice.sources) else None


class _Pairs:
    """Some queries of one batch entry, and some blocks for each, as `[heads, queries, blocks]`."""

    def __init__(self, mask: Program, block: int, at: dict[str, Tensor], blocks: Tensor) -> None:
        self._block = block
        self._keys = blocks * block
        self.values = Values(mask.tables, at | {"kv": self._keys})
        self._known: dict[Node, tuple[Tensor, Tensor] | None] = {}

    def may_show(self, terms: Sequence[Node]) -> Tensor:
        """False where one of the terms hides all of the block."""
        shown = sorted((self._upper(term) for term in terms), key=Tensor.numel)
        return functools.reduce(operator.and_, shown) if shown else torch.tensor(True)

    def _upper(self, node: Node) -> Tensor:
        bounds = self._bounds(node)
        return torch.tensor(True) if bounds is None else bounds[1]

    def _bounds(self, node: Node) -> tuple[Tensor, Tensor] | None:
        """Bounds of an integer or a boolean over the keys of each block, if any are known."""
        if _is_whole(node, self._block):
            return (self.values.of(node),) * 2
        if node not in self._known:
            self._known[node] = self._bounded(node)
        return self._known[node]

    def _bounded(self, node: Node) -> tuple[Tensor, Tensor] | None:
        op = node.op
        if op == "position" and node.exact:
            return self._keys // node.value, (self._keys + (self._block - 1)) // node.value
        if op in ("BitAnd", "BitOr") and node.dtype is torch.bool:
            join = operator.and_ if op == "BitAnd" else operator.or_
            return torch.tensor(False), join(*map(self._upper, node.args))
        if op not in ("Lt", "LtE", "Eq", "Add", "Sub", "abs"):
            return None
        operands = [self._bounds(arg) for arg in node.args if arg.dtype is torch.int64]
        known = [bounds for bounds in operands if bounds is not None]
        if len(known) < len(node.args):
            return None
        (low, high), (other_low, other_high) = known[0], known[-1]
        if op in ("Lt", "LtE"):
            return torch.tensor(False), low < other_high if op == "Lt" else low <= other_high
        if op == "Eq":
            return torch.tensor(False), (low <= other_high) & (other_low <= high)
        if low.min() < -(2**61) or high.max() > 2**61 or other_low.abs().max() > 2**61:
            return None  # It may wrap.
        if op == "abs":
            return torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
        if op == "Add":
            return low + other_low, high + other_high
        return low - other_high, high - other_low


def _packed(kept: Tensor, most: float, blocks: Tensor | None = None) -> Tensor:
    """The kept columns of each row, or their `blocks`, and then -1. Raises OverflowError if a row
    has more than `most`."""
    flags = kept.contiguous().numpy()  # NumPy finds them ten times as fast.
    rows, columns = math.prod(kept.shape[:-1]), kept.shape[-1]
    if np.count_nonzero(flags) > most * rows:
        raise OverflowError
    places = np.flatnonzero(flags)
    row_of = places // max(columns, 1)
    counts = np.bincount(row_of, minlength=rows)
    if (count := int(counts.max())) > most:
        raise OverflowError
    entries = np.full((rows, count), -1)
    found = places - row_of * columns if blocks is None else blocks.numpy().take(places)
    entries[np.arange(count) < counts[:, None]] = found
    return torch.from_numpy(entries).view(*kept.shape[:-1], count)


def _widened(entries: Tensor, count: int) -> Tensor:
    return functional.pad(entries, (0, count - entries.shape[-1]), value=-1)


class _Search:
    """Lists each query's blocks, for one batch entry at a time."""

    def __init__(self, choice: Choice, mask: Program, call: Call) -> None:
        self._choice, self._mask, self._call = choice, mask, call
        grain = choice.root.grain("h")
        self.sharing = call.heads if not grain else 1 if grain % call.group else call.group
        self.blocks = -(-call.kv_len // choice.block)

    def _pairs(self, b: int, queries: Tensor, blocks: Tensor) -> _Pairs:
        heads = torch.arange(0, self._call.heads, self.sharing)
        at = {"b": torch.tensor(b), "h": heads.view(-1, 1, 1), "q": queries.view(1, -1, 1)}
        return _Pairs(self._mask, self._choice.block, at, blocks)

    def _tried(self, b: int, queries: Tensor, source: Node) -> Tensor:
        """The blocks of which a source may show something, found by trying each."""
        q_len, grain = self._call.q_len, source.grain("q")
        step = min(grain, q_len) or q_len
        terms = [source, *(x for x in self._choice.others if x.grain("q") % step == 0)]
        blocks = torch.arange(self.blocks).view(1, 1, -1)
        rows = max(_MOST_TRIED * self.sharing // (self._call.heads * self.blocks), 1)
        firsts, places = (queries // step * step).unique_consecutive(return_inverse=True)
        parts = []
        for some in firsts.split(rows):
            shown = self._pairs(b, some, blocks).may_show(terms)
            shown = shown.expand(*shown.shape[:1] or (1,), len(some), self.blocks)
            parts.append(_packed(shown, _MOST_SHARE * self.blocks))
        count = max(part.shape[-1] for part in parts)
        entries = torch.cat([_widened(part, count) for part in parts], 1)
        return entries if step == 1 else entries[:, places]

    def _entries(self, b: int, queries: Tensor) -> Tensor | None:
        """`[heads, queries, n]`, or None if they are too many, or a read is out of range."""
        _, sources, others, block = self._choice
        shape = (self._call.heads // self.sharing, len(queries), -1)
        values = self._pairs(b, queries, torch.tensor(0)).values
        try:
            named = ((x, _entry(x, block)) for x in sources)
            parts = [
                values.of(entry) if entry else self._tried(b, queries, x) for x, entry in named
            ]
            found = torch.cat([torch.atleast_3d(part).expand(shape) for part in parts], -1)
            found = found.sort().values if len(parts) > 1 else found
            kept = (found >= 0) & (found < self.blocks)
            kept[..., 1:] &= found[..., 1:] != found[..., :-1]
            if kept.any():
                kept &= self._pairs(b, queries, found * kept).may_show(others)
            return _packed(kept, _MOST_SHARE * self.blocks, found)
        except (OverflowError, IndexError, NotImplementedError):  # The last for a rare dtype.
            return None

    def gainful_entries(self, b: int, block_size: Sequence[int]) -> Tensor | None:
        """Those of all queries, if some rows of the mask's blocks would gain by theirs."""
        call, block = self._call, self._choice.block
        queries = torch.arange(call.q_len)
        stride = min(max(call.q_len // block_size[0] // _LEAST_SAMPLED_ROWS, 1), _MOST_STRIDE)
        sample = self._entries(b, queries[queries // block_size[0] % stride == stride // 2])
        if sample is None:
            return None
        cost = _pair_cost(_rounded(sample.shape[-1]), block, self.sharing, call)
        pairs = block * int((sample >= 0).sum())
        if cost * pairs >= _cost_as_mask(sample, block, call, block_size):
            return None
        return sample if stride == 1 else self._entries(b, queries)


def _rounded(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12 and so on, so that few batch entries differ in it."""
    step = 1 << max(count.bit_length() - 2, 0)
    return max(-(-count // step) * step, 1)


def _pair_cost(count: int, block: int, sharing: int, call: Call) -> float:
    """It follows how `plan/selected_items.cc` picks the way to run a selection."""
    sharing = min(sharing, call.group)
    rows = min(call.q_len * call.group, 1024, (1 << 16) // count)
    is_regrouped = block >= 16 and rows * count * block >= 4 * sharing * call.kv_len
    if is_regrouped and sharing < 12 and (count <= 64 or call.dtype is not torch.float32):
        return _REGROUPED_PAIR
    return 1 + _LONE_KEY / sharing


def _cost_as_mask(entries: Tensor, block: int, call: Call, block_size: Sequence[int]) -> float:
    """That of the block mask's blocks in which the entries lie."""
    heads, q_len, _ = entries.shape
    height, width = min(block_size[0], q_len), max(min(block_size[1], call.kv_len), block)
    rows, columns = -(-q_len // height), -(-call.kv_len // width)
    lines = np.arange(heads)[:, None, None] * rows + np.arange(q_len)[:, None] // height
    blocks = entries.numpy()
    places = (lines * columns + blocks * block // width)[blocks >= 0]
    places, counts = np.unique(places, return_counts=True)
    pairs = np.minimum(q_len - places // columns % rows * height, height) * width
    return float(pairs.sum() + (_PARTIAL_PAIR - 1) * pairs[counts * block < pairs].sum())


def selections(
    choice: Choice, mask: Program, call: Call, block_size: Sequence[int]
) -> list[tuple[Tensor, Selection]]:
    """The selections that are faster than blocks of `block_size`, and the batch entries of each.

    An entry's bits depend on how it runs, and that on the length of its lists. So each entry
    decides for itself, and shares a selection only with those that decide alike.
    """
    search, block = _Search(choice, mask, call), choice.block
    by_count: dict[int, dict[int, Tensor]] = {}
    planes = call.batch if choice.root.grain("b") else 1
    for b in range(planes):
        if (entries := search.gainful_entries(b, block_size)) is not None:
            by_count.setdefault(_rounded(entries.shape[-1]), {})[b] = entries

    rest = [term for term in choice.root.terms("BitAnd") if not _is_whole(term, block)]
    found = []
    for count, members in by_count.items():
        shape = (planes, call.heads // search.sharing, call.q_len, count)
        selected = torch.full(shape, -1, dtype=torch.int32)
        for b, entries in members.items():
            selected[b, ..., : entries.shape[-1]] = entries
        chosen = torch.tensor([b in members for b in range(planes)]).expand(call.batch)
        selected = selected.expand(call.batch, -1, -1, -1)
        found.append((chosen, Selection(selected, block, conjunction_text(mask, rest))))
    return found

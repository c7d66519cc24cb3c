"""Leaves a part of a mod to PyTorch, which computes it for all positions. The kernel reads a table.

The part may depend on `b` and `h`, and on one of `q`, `kv` and `q - kv`, so that its table grows
with the lengths and not with their product. A long matrix product may also depend on both `q` and
`kv`: `_pairs` makes its table a few rows at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._contractions import CONTRACTIONS
from ._decompositions import decomposition
from ._primitives import position
from ._program import PAIR_KEY, POSITIONS, PairTable, Trace, TraceError, pair_query
from ._reductions import MAX_UNROLLED
from ._steps import (
    DISTANCE,
    Entry,
    Replayed,
    Step,
    ancestry,
    index_on,
    mapped,
    real_tensors,
    step_of,
)
from ._tabulate import tabulate
from ._values import Array, Scalar, Traced, index_text, view

# With fewer elements, a row's products take less time unrolled.
_LEAST_ROW = 8
# A table of so many elements is small enough, however long its rows are.
_MOST_UNCHECKED = 1 << 22


def _axes_of(step: Step) -> list[str]:
    """The dimensions of the step's table."""
    if "score" in step.leaves:
        raise TraceError("it depends on the score")
    axes = [name for name in POSITIONS if name in step.leaves] or ["h"]
    if axes[-2:] != ["q", "kv"]:
        return axes
    if step.slope != 0:
        raise TraceError("it depends on both q and kv, and not just on q - kv")
    return [*axes[:-2], DISTANCE]


def _range(axis: str, sizes: Mapping[str, int], device: torch.device) -> Tensor:
    if axis != DISTANCE:
        return torch.arange(sizes[axis], device=device)
    # Negative distances lie at the end, where a negative index finds them.
    count = sizes["q"] + sizes["kv"] - 1
    places = torch.arange(count, device=device)
    return places.where(places < sizes["q"], places - count)


def _computed(step: Step, axes: Sequence[str], sizes: Sequence[int], device: Any) -> Replayed:
    """The step's results and soundness, each with `axes` before its own dimensions."""
    lengths = {name: torch.sym_max(size, 1) for name, size in zip(POSITIONS, sizes, strict=True)}
    return tabulate(step, sizes, {axis: _range(axis, lengths, device) for axis in axes})


def _is_quadratic(trace: Trace, step: Step, operands: Sequence[Any]) -> bool:
    """Whether a product's table is large, with rows as long as a sequence, as that of
    `(keys @ x[q])[kv]` is."""
    if trace.sizes is None or any(type(size) is not int for size in trace.sizes):
        return False
    sizes = dict(zip(POSITIONS, trace.sizes, strict=True))
    sizes[DISTANCE] = sizes["q"] + sizes["kv"]
    axes = _axes_of(step)
    rows = math.prod(sizes[axis] for axis in axes)
    least = max(sizes["kv" if "q" in axes else "q"], _MOST_UNCHECKED // max(rows, 1))
    if not any(type(n) is int and n >= least for x in operands for n in getattr(x, "shape", ())):
        return False
    return bool(_computed(step, axes, (1, 1, 1, 1), trace.device).value.numel() >= least)


def _widest_matrix(step: Step) -> int:
    """The longest side of the real matrices that a step has been multiplied by, or 0."""
    matrices: list[Tensor] = []
    for product in ancestry(step):
        if product.entry is not None and product.entry.name in CONTRACTIONS:
            mapped((product.entry.args, product.entry.kwargs), Tensor, matrices.append)
            for operand in product.operands:
                matrices += real_tensors(operand) if operand.leaves <= {"b", "h"} else ()
    return max((int(max(x.shape[-2:])) for x in matrices if x.dim() > 1), default=0)


def _joins_long_rows(entry: Entry) -> bool:
    """Whether it is a product whose sum can only be a `dot`."""
    return entry.name == "mul" and all(
        type(x) is Array and x.numel() > MAX_UNROLLED for x in entry.args
    )


def may_be_view(name: str) -> bool:
    """Whether PyTorch's operation may give a view of its first operand."""
    schemas = torch._C._jit_get_schemas_for_operator(name if "::" in name else f"aten::{name}")
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return name.startswith("atleast_") or any(x is not None and not x.is_write for x in aliases)


class Tables:
    """Makes the tables of the mods that run under one mode.

    The mode notes each operation. Few mods need a table, so nothing reads the notes till then.
    """

    def __init__(self) -> None:
        self._log: list[tuple[Entry, str, Any]] = []
        self._is_used = False
        self._leaves: list[tuple[Scalar, str]] = []
        self._numbers = itertools.count()
        # By a traced value's id: itself, which keeps the id its own, and how it got its value.
        self._steps: dict[int, tuple[Traced, Step]] = {}

    def add_leaves(self, leaves: Sequence[Scalar]) -> None:
        self._leaves += ((leaf, leaf.text) for leaf in leaves)

    def note(self, entry: Entry, name: str, result: Any) -> None:
        """`name` is that of the attribute, if the call reads one."""
        if isinstance(result[0] if type(result) is tuple and result else result, Traced):
            self._log.append((entry, name, result))

    def _step(self, value: Traced) -> Step:
        return self._steps[id(value)][1]

    def _read_log(self) -> None:
        for leaf, name in self._leaves:
            slope = {"q": 1, "kv": 1, "score": None}.get(name, 0)
            step = Step(next(self._numbers), frozenset((name,)), slope, slope == 1, axes=(name,))
            self._steps[id(leaf)] = leaf, step
        for entry, name, results in self._log:
            is_one = isinstance(results, Traced)
            named = entry._replace(name=name)
            for item, result in enumerate((results,) if is_one else results):
                step = step_of(named, result.dtype, next(self._numbers), self._step)
                step.item = None if is_one else item
                self._steps[id(result)] = result, step
        self._leaves.clear()
        self._log.clear()

    def _step_of_call(self, entry: Entry) -> Step:
        self._read_log()
        return step_of(entry, None, next(self._numbers), self._step)

    def in_advance(self, trace: Trace, entry: Entry) -> Any:
        """The result of a call that would be long to unroll, or None if it can be no table."""
        is_long = entry.name in CONTRACTIONS and any(getattr(x, "ndim", 0) > 1 for x in entry.args)
        if (is_long or decomposition(entry.name, entry.args)) and not entry.is_in_place:
            with contextlib.suppress(TraceError):
                step = self._step_of_call(entry)
                if not is_long or not _is_quadratic(trace, step, entry.args):
                    return self._tabled(trace, step)
                self._is_used = True  # So that a sum over the whole row gets its table after all.
        return None

    def instead(self, trace: Trace, entry: Entry, refusal: TraceError) -> Any:
        """The result of a call that cannot be traced."""
        name = entry.name
        if entry.is_in_place or name.startswith("__") or name in ("item", "tolist", "numpy"):
            raise refusal
        try:
            return self._tabled(trace, self._step_of_call(entry))
        except TraceError as reason:
            raise TraceError(f"{refusal}. Nor can it be a table: {reason}") from reason.__cause__

    def of_pairs(self, trace: Trace, entry: Entry) -> Any:
        """The result of a call that has turned out to be long, or None if it is to be unrolled."""
        step = self._step_of_call(entry)
        axes = [name for name in POSITIONS if name in step.leaves]
        if (
            "score" in step.leaves
            or axes[-2:] != ["q", "kv"]
            or not (width := _widest_matrix(step))
        ):
            return None
        try:
            sample = _computed(step, axes, (1, 1, 1, 1), trace.device).value
        except TraceError:
            return None
        if not isinstance(sample, Tensor) or sample.numel() > MAX_UNROLLED:
            return None
        # It stands for the table, whose own dimensions come first, until that is made.
        shape, slot = sample.shape[len(axes) :], len(trace.tables)
        sample = sample.view((*shape, *[1] * len(axes)))
        trace.capture(sample)
        trace.pairs.append(PairTable(slot, step, max(width, sample.numel())))
        place = (*axes[:-2], pair_query(slot), PAIR_KEY)

        def at(index: Sequence[Any]) -> Any:
            return view(trace, sample, (*(index_text(trace, i) for i in index), *place))

        value = Array(trace, shape, sample.dtype, at) if shape else at(())
        self._steps[id(value)] = value, step
        return value

    def operands_for(self, entry: Entry) -> Sequence[Any]:
        """The arguments of a call. In a mod that has tables, a product takes its rows as tables."""
        if not self._is_used or not (entry.name in CONTRACTIONS or _joins_long_rows(entry)):
            return entry.args
        self._read_log()

        def row(value: Array) -> Any:
            if value.origin is None and value.numel() >= _LEAST_ROW:
                with contextlib.suppress(TraceError):
                    return self._tabled(value.trace, self._step(value))
            return value

        return mapped(entry.args, Array, row)

    def _tabled(self, trace: Trace, step: Step) -> Any:
        if trace.sizes is None:
            raise TraceError("the range of its positions is not known")
        axes = _axes_of(step)
        results, is_sound = _computed(step, axes, trace.sizes, trace.device)
        self._is_used = True
        positions = {name: position(trace, name) for name in POSITIONS}
        indices = [index_on(axis, positions).text for axis in axes]
        if is_sound is not None:
            # Where the part read out of range, so does the kernel.
            count = is_sound.shape[0]
            first = torch.arange(count, device=trace.device).view(-1, *[1] * (len(axes) - 1))
            indices[0] = view(trace, first.where(is_sound, count), tuple(indices)).text

        def traced(table: Tensor) -> Traced:
            value = view(trace, table, (*indices, *[None] * (table.dim() - len(axes))))
            leaves = step.leaves or frozenset(axes)
            slope = 0 if step.slope == 0 else None
            made = Step(next(self._numbers), leaves, slope, axes=axes, tables=(table, is_sound))
            self._steps[id(value)] = value, made
            return value

        if isinstance(results, Tensor):
            return traced(results)
        return (tuple if type(results) is list else type(results))([*map(traced, results)])

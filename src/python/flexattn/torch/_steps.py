"""The operations that a mod has called, kept so that PyTorch can run some again on real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._dtypes import INDEX_DTYPES
from ._values import Traced

# The operand at this place gives only its shape, dtype and device.
_MODELS = {
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_tensor"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), 0),
    **dict.fromkeys(("to", "type_as", "view_as", "reshape_as", "expand_as"), 1),
}
DISTANCE = "q - kv"
_COPIES = ("to", "type", "type_as", "int", "long", "float", "double", "clone", "detach")
_SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}


class Entry(NamedTuple):
    """One call, with traced values among its arguments."""

    name: str
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    is_in_place: bool
    has_grad: bool


@dataclasses.dataclass(eq=False)
class Step:
    """A value, and the entry that made it, whose arguments hold Steps for traced values.

    It depends on the mod's arguments in `leaves`. If `q` and `kv` both grow by 1, it grows by
    `slope`, unless that is None. It `is_position` if it holds one, in whatever dtype.
    """

    number: int
    leaves: frozenset[str]
    slope: int | None
    is_position: bool = False
    entry: Entry | None = None
    operands: Sequence[Step] = ()
    item: int | None = None  # Its place among the entry's results, if those are several.
    # Without an entry it is the position in `axes`, or with `tables` a read of those at `axes`.
    axes: Sequence[str] = ()
    tables: tuple[Any, ...] = ()  # Its values, and its soundness or None.


@dataclasses.dataclass(frozen=True)
class Source:
    """Stands for a real tensor in steps that do not hold theirs."""

    place: int


class Replayed(NamedTuple):
    """`is_sound` is a boolean, or None for true. It is false after a read out of range."""

    value: Any
    is_sound: Tensor | None


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Arguments, with `function` applied to each object of that kind."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(mapped(item, kind, function) for item in value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    return value


def step_of(
    entry: Entry, dtype: torch.dtype | None, number: int, known: Callable[[Traced], Step]
) -> Step:
    """`dtype` is the result's, if the call has been traced."""
    args, name = list(entry.args), entry.name.strip("_")
    place = _MODELS.get(name, len(args))
    if place < len(args) and isinstance(model := args[place], Traced):
        args[place] = torch.zeros(model.shape, dtype=model.dtype, device=model.device)
    arguments = mapped((args, entry.kwargs), Traced, known)
    operands: list[Step] = []
    mapped(arguments, Step, operands.append)
    entry = entry._replace(args=arguments[0], kwargs=arguments[1])
    leaves = frozenset[str]().union(*(operand.leaves for operand in operands))
    step = Step(number, leaves, None, entry=entry, operands=operands)
    if all(operand.slope == 0 for operand in operands):
        step.slope = 0
    elif dtype is not None and dtype.itemsize >= 4:
        step.is_position = name in _COPIES and operands[0].is_position
        step.slope = _slope(name, entry, dtype)
    return step


def _slope(name: str, entry: Entry, dtype: torch.dtype) -> int | None:
    signs = (1,) if name in _COPIES else None if entry.kwargs else _SIGNS.get(name)
    if signs is None or (name not in _COPIES and len(signs) != len(entry.args)):
        return None
    slope = 0
    for sign, x in zip(signs, entry.args, strict=False):
        # A float could round, unless it is made of bare positions.
        if dtype.is_floating_point and not (type(x) is Step and x.is_position):
            return None
        if type(x) is Step:
            if x.slope is None:
                return None
            slope += sign * x.slope
    return slope


def ancestry(last: Step) -> list[Step]:
    """The steps that it needs, and itself, in order."""
    needed, pending = {last}, [last]
    while pending:
        new = set(pending.pop().operands) - needed
        needed |= new
        pending += new
    return sorted(needed, key=lambda step: step.number)


def real_tensors(last: Step) -> list[Tensor]:
    """Those that a replay of the step reads, each once."""
    found: dict[int, Tensor] = {}
    for step in ancestry(last):
        arguments = (step.entry.args, step.entry.kwargs) if step.entry else step.tables
        mapped(arguments, Tensor, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def without_tensors(last: Step) -> tuple[Step, list[Tensor]]:
    """A copy in which Sources stand for the `real_tensors`, and those."""
    tensors = real_tensors(last)
    sources = {id(tensor): Source(place) for place, tensor in enumerate(tensors)}
    copies: dict[Step, Step] = {}

    def copied(arguments: Any) -> Any:
        return mapped(mapped(arguments, Tensor, lambda x: sources[id(x)]), Step, copies.get)

    for step in ancestry(last):
        entry = step.entry and step.entry._replace(
            args=copied(step.entry.args), kwargs=copied(step.entry.kwargs)
        )
        copies[step] = dataclasses.replace(
            step, entry=entry, operands=copied(step.operands), tables=copied(step.tables)
        )
    return copies[last], tensors


def index_on(axis: str, positions: Mapping[str, Any]) -> Any:
    return positions["q"] - positions["kv"] if axis == DISTANCE else positions[axis]


def _all_of(flags: Sequence[Tensor | None]) -> Tensor | None:
    given = [flag for flag in flags if flag is not None]
    return torch.stack(given).all(0) if given else None


class Replay:
    """Runs steps at some positions, which are tensors of rank 0 under `torch.vmap`.

    Reads are clamped, since one out of range is harmless unless the kernel uses its value.
    `sources` are the tensors that the steps' Sources stand for.
    """

    def __init__(
        self, positions: Mapping[str, Tensor], sizes: Mapping[str, int], sources: Sequence[Tensor]
    ) -> None:
        self._positions, self._sizes, self._sources = positions, sizes, sources
        self._known: dict[Step, Replayed] = {}
        self._checks: list[Tensor] = []

    def run(self, last: Step) -> Replayed:
        for step in ancestry(last):
            self._known[step] = self._called(step, step.entry) if step.entry else self._read(step)
        return self._known[last]

    def _with_sources(self, arguments: Any) -> Any:
        return mapped(arguments, Source, lambda source: self._sources[source.place])

    def _read(self, step: Step) -> Replayed:
        indices = [index_on(axis, self._positions) for axis in step.axes]
        if not step.tables:
            return Replayed(indices[0], None)
        tables = self._with_sources(step.tables)
        return Replayed(*(x if x is None else torch.ops.aten.index(x, indices) for x in tables))

    def _called(self, step: Step, entry: Entry) -> Replayed:
        self._checks = []
        arguments = self._with_sources((entry.args, entry.kwargs))
        args, kwargs = mapped(arguments, Step, lambda x: self._known[x].value)
        if entry.name == "getitem":
            value = self._indexed(*args)
        elif entry.name == "select" and not kwargs:
            value = self._indexed(args[0], (*[slice(None)] * (args[1] % args[0].dim()), args[2]))
        elif entry.name == "embedding":
            value = entry.func(self._clamped(args[0], 0, len(args[1])), *args[1:], **kwargs)
        elif entry.name == "data":
            value = args[0].detach()
        elif entry.is_in_place:
            # The target becomes a copy, and one that varies with every position.
            everywhere = torch.stack(list(self._positions.values())).sum() >= 0
            value = args[0].where(everywhere, args[0])
            entry.func(value, *args[1:], **kwargs)
        else:
            value = entry.func(*args, **kwargs)
        if step.item is not None:
            value = tuple(value)[step.item]
        if not entry.has_grad:
            value = mapped(value, Tensor, Tensor.detach)
        return Replayed(value, _all_of([self._soundness(step, entry), *self._checks]))

    def _soundness(self, step: Step, entry: Entry) -> Tensor | None:
        """As in a kernel, `where`, `&` and `|` ignore a side that does not count."""
        flags = [self._known[operand].is_sound for operand in step.operands]
        if all(flag is None for flag in flags):
            return None
        true = torch.ones((), dtype=torch.bool, device=next(iter(self._positions.values())).device)
        found = [self._known[x] if type(x) is Step else Replayed(x, None) for x in entry.args]
        sound = [true if x.is_sound is None else x.is_sound for x in found]
        is_flag = [getattr(x, "dtype", None) is torch.bool and not x.dim() for x, _ in found]
        name = entry.name.rstrip("_").replace("logical_", "bitwise_")
        if name in ("where", "Tensor.where") and len(found) == 3:
            test, first = (0, 1) if name == "where" else (1, 0)
            if is_flag[test]:
                return sound[test] & torch.where(found[test].value, sound[first], sound[2])
        if name in ("bitwise_and", "bitwise_or") and is_flag == [True, True]:
            x, y = (value if name == "bitwise_or" else ~value for value, _ in found)
            return (sound[0] & sound[1]) | (sound[0] & x) | (sound[1] & y)
        return _all_of(flags)

    def _clamped(self, index: Tensor, least: int, size: int) -> Tensor:
        for name, position in self._positions.items():
            most = self._sizes[name]
            if index is position and type(most) is type(size) is int and most <= size:
                return index
        clamped = index.long().clamp(least, size - 1)
        self._checks.append((clamped == index).all())
        return clamped

    def _indexed(self, source: Tensor, index: Any) -> Tensor:
        """`source[index]`. PyTorch would ask for the value of an index of rank 0."""
        items = list(index) if type(index) is tuple else [index]
        tensors = [item for item in items if isinstance(item, Tensor)]
        if any(item.dtype not in INDEX_DTYPES for item in tensors):
            return source[index]
        spare = source.dim() - sum(item is not None and item is not Ellipsis for item in items)
        dim, single, rest = 0, {}, []
        for item in items:
            if isinstance(item, Tensor):
                item = self._clamped(item, -source.shape[dim], source.shape[dim]).to(source.device)
            if isinstance(item, Tensor) and item.dim() == 0:
                single[dim] = item
            else:
                rest.append(item)
            dim += spare if item is Ellipsis else item is not None
        if single:
            source = source.movedim(tuple(single), tuple(range(len(single))))
            source = torch.ops.aten.index(source, list(single.values()))
        return source[tuple(rest)]

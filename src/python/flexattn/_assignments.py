"""Carries over what a mod assigns in the copies of variables and containers that it runs with."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

from flexattn._bytecode import Names, names_in
from flexattn._errors import ExpressionError

_UNSET = object()


class _Use(NamedTuple):
    """One function's way to a variable or container: to the original, or to a copy of it."""

    name: str
    original: Any
    copy: Any
    before: list[Any]
    """The copy's contents when it was made."""
    original_before: list[Any]


def _contents(place: Any) -> list[Any]:
    """`place` is a cell, a list, a dictionary, or the globals and the name of one of them."""
    if isinstance(place, CellType):
        with contextlib.suppress(ValueError):
            return [place.cell_contents]
        return [_UNSET]
    if isinstance(place, tuple):
        return [place[0].get(place[1], _UNSET)]
    return [x for pair in place.items() for x in pair] if isinstance(place, dict) else list(place)


def _fill(place: Any, contents: list[Any]) -> None:
    if isinstance(place, CellType):
        if contents[0] is _UNSET:
            del place.cell_contents
        else:
            place.cell_contents = contents[0]
    elif isinstance(place, tuple):
        if contents[0] is _UNSET:
            del place[0][place[1]]
        else:
            place[0][place[1]] = contents[0]
    else:
        place.clear()
        if isinstance(place, dict):
            place.update(zip(contents[::2], contents[1::2], strict=True))
        else:
            place.extend(contents)


def _has_changed(place: Any, before: list[Any]) -> bool:
    now = _contents(place)
    return len(now) != len(before) or not all(map(operator.is_, now, before))


class Assignments:
    def __init__(self) -> None:
        self._functions: list[tuple[FunctionType, FunctionType]] = []
        self._assigned: set[str] = set()
        self._uses: dict[object, list[_Use]] = {}

    def add_function(self, original: FunctionType, copy: FunctionType, names: Names) -> None:
        """`copy` may be the original."""
        self._functions.append((original, copy))
        self._assigned |= names.assigned

    def add_container(self, name: str, original: Any, copy: Any) -> None:
        self._add(id(original), name, original, copy)

    def _add(self, key: object, name: str, original: Any, copy: Any) -> None:
        use = _Use(name, original, copy, _contents(copy), _contents(original))
        self._uses.setdefault(key, []).append(use)

    def start(self) -> bool:
        """To be called when all copies are made. Says whether `finish` may have anything to do."""
        assigned = self._assigned
        for old, new in self._functions if assigned else ():
            for name in assigned & names_in(old.__code__).used:
                place = old.__globals__, name
                same = new.__globals__ is old.__globals__
                copy = place if same else (new.__globals__, name)
                self._add((id(old.__globals__), name), name, place, copy)
            cells = zip(old.__closure__ or (), new.__closure__ or (), strict=True)
            for name, (cell, new_cell) in zip(old.__code__.co_freevars, cells, strict=True):
                if name in assigned:
                    self._add(id(cell), name, cell, new_cell)
        return bool(self._uses)

    def finish(self, original_of: Callable[[Any], Any]) -> None:
        for uses in self._uses.values():
            for name, original, copy, before, original_before in uses:
                if copy is original:
                    continue
                is_written = _has_changed(copy, before)
                if _has_changed(original, original_before) or (is_written and len(uses) > 1):
                    raise ExpressionError(
                        f"one function of a mod changes {name or 'a container'}, which another "
                        "uses together with arrays: pass it as an argument"
                    )
                if is_written:
                    _fill(original, [original_of(item) for item in _contents(copy)])

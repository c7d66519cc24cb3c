"""Lets a mod's function index the NumPy arrays that it closes over.

`array[traced]` is NumPy's own method, and has no hook. So the function is called as a copy of
itself in which each array that it can reach is a view of a subclass that records the read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from flexattn._arrays import is_torch
from flexattn._expr import TRACING, Captured, Expr, capture, handle_of

# Their functions close over no table of the user's.
_LIBRARIES = ("flexattn", "numpy", "torch", "builtins", "math", "operator")
_PLAIN = frozenset({int, float, bool, str, type(None), type, Expr, Captured, np.ufunc})
# Longer containers hold data, and searching them would make every call slow.
_MAX_ITEMS = 256
_MAX_DEPTH = 32


class _Table(np.ndarray[Any, np.dtype[Any]]):
    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        for item in indices:
            if isinstance(item, Expr | Captured):
                return capture(self)[index]
        return super().__getitem__(index)


class _Attributes:
    """Stands for an object, with other values for some attributes."""

    def __init__(self, original: object, changed: dict[str, object]) -> None:
        vars(self).update(changed, _flexattn_original=original)

    def __getattr__(self, name: str) -> object:
        return getattr(self._flexattn_original, name)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that `code`, or a function defined in it, may look up."""
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return tuple(set(code.co_names).union(*inner))


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


class _Search:
    """Copies what leads to an array, and returns everything else as it is."""

    def __init__(self) -> None:
        self.seen: dict[object, tuple[object, object]] = {}
        self.depth = 0

    def visit(self, value: Any, name: str, attributes: tuple[str, ...]) -> Any:
        kind = type(value)
        if kind in _PLAIN or self.depth == _MAX_DEPTH:
            return value
        # What is looked for in an object depends on the function that uses it.
        key = (
            id(value) if kind is FunctionType or hasattr(kind, "ndim") else (id(value), attributes)
        )
        if key not in self.seen:
            self.seen[key] = value, value  # Ends a cycle.
            self.depth += 1
            self.seen[key] = value, self.replace(value, name, attributes)
            self.depth -= 1
        return self.seen[key][1]

    def replace(self, value: Any, name: str, attributes: tuple[str, ...]) -> Any:
        if isinstance(value, np.ndarray) or is_torch(value):
            table = value.view(_Table) if isinstance(value, np.ndarray) else value
            TRACING.names[id(table)] = name
            return table
        if isinstance(value, FunctionType):
            return value if _is_library(value.__module__) else self.function(value)
        if isinstance(value, functools.partial):
            names = _names_in(value.func.__code__) if hasattr(value.func, "__code__") else ()
            given = [value.func, value.args, value.keywords]
            parts = self.visit(given, name, names)
            return value if parts is given else functools.partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            function = self.visit(value.__func__, name, ())
            owner = self.visit(value.__self__, name, _names_in(function.__code__))
            unchanged = function is value.__func__ and owner is value.__self__
            return value if unchanged else MethodType(function, owner)
        if type(value) in (list, tuple, dict):
            return self.container(value, name, attributes)
        if _is_library(value.__name__ if isinstance(value, ModuleType) else type(value).__module__):
            return value
        if callable(value) and isinstance(call := type(value).__call__, FunctionType):
            if not any(
                hasattr(type(value), key) or key in getattr(value, "__dict__", ())
                for key in attributes
            ):
                bound = MethodType(call, value)
                replaced = self.visit(bound, name, ())
                return value if replaced is bound else replaced
            return value
        return self.instance(value, attributes)

    def container(self, value: Any, name: str, attributes: tuple[str, ...]) -> Any:
        if len(value) > _MAX_ITEMS:
            return value
        if isinstance(value, dict):
            items = {key: self.visit(item, str(key), attributes) for key, item in value.items()}
            return items if any(items[key] is not value[key] for key in value) else value
        copy = [self.visit(item, name, attributes) for item in value]
        changed = any(new is not old for new, old in zip(copy, value, strict=True))
        return type(value)(copy) if changed else value

    def instance(self, value: Any, attributes: tuple[str, ...]) -> Any:
        changed = {}
        for key in attributes:
            # Properties are left alone: evaluating one may do anything.
            if isinstance(getattr(type(value), key, None), property | functools.cached_property):
                continue
            old = getattr(value, key, None)
            if (new := self.visit(old, key, attributes)) is not old:
                changed[key] = new
        return _Attributes(value, changed) if changed else value

    def function(self, old: FunctionType) -> FunctionType:
        code = old.__code__
        names = _names_in(code)
        cells = list(old.__closure__ or ())
        changed = False
        for i, name in enumerate(code.co_freevars):
            try:
                content = cells[i].cell_contents
            except ValueError:  # Not assigned yet.
                continue
            if (new := self.visit(content, name, names)) is not content:
                cells[i], changed = CellType(new), True

        scope = old.__globals__
        used = {name: scope[name] for name in names if name in scope}
        if (new_used := self.container(used, "", names) if used else used) is not used:
            scope, changed = {**scope, **new_used}, True

        defaults, keyword_defaults = old.__defaults__, old.__kwdefaults__
        if defaults:
            parameters = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            given = dict(zip(parameters, defaults, strict=True))
            if (new_given := self.container(given, "", names)) is not given:
                defaults, changed = tuple(new_given.values()), True
        keyword_defaults = self.visit(keyword_defaults, "", names)
        if not changed and keyword_defaults is old.__kwdefaults__:
            return old
        copy = FunctionType(code, scope, old.__name__, defaults, tuple(cells))
        copy.__kwdefaults__ = keyword_defaults
        return copy


def trace(function: Callable[..., object], arguments: tuple[Expr, ...]) -> Any:
    """Calls `function` once, and returns the handle of its result."""
    outermost = TRACING.tables is None
    if outermost:
        TRACING.tables, TRACING.names = {}, {}
    try:
        return handle_of(_Search().visit(function, "", ())(*arguments))
    finally:
        if outermost:
            TRACING.tables = None

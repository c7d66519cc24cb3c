"""Lets a mod's function index the NumPy arrays that it closes over.

`array[traced]` is NumPy's own method, and has no hook. So the function is called as a copy of
itself in which each array that it can reach is a view of a subclass that records the read. Only
what leads to such an array is copied or stood in for, and none of the user's objects is changed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from flexattn import _core
from flexattn._expr import TRACING, Captured, Expr, capture, handle_of
from flexattn._memory import is_torch

_Names: TypeAlias = frozenset[str]

# Their functions and objects hold no table of the user's.
_LIBRARIES = frozenset({"flexattn", "numpy", "torch", "builtins", "math", "operator"})
_PLAIN = frozenset({int, float, bool, str, type(None), type, Expr, Captured, np.ufunc})
# Longer containers hold data, and searching them would make every call slow.
_MAX_ITEMS = 256
_MAX_DEPTH = 32
_NO_NAMES: _Names = frozenset()


class _Table(np.ndarray[Any, np.dtype[Any]]):
    def __getitem__(self, index: Any) -> Any:
        for item in index if isinstance(index, tuple) else (index,):
            if isinstance(item, (Expr, Captured)):
                return capture(self)[index]
        return super().__getitem__(index)


class _StandIn:
    """Acts as an object, but for the attributes that lead to arrays. The object's methods and
    properties get the stand-in as `self`."""

    def __init__(self, original: object, data: dict[str, Any], code: dict[str, Any]) -> None:
        object.__setattr__(self, "parts", (original, data, code))

    def __getattribute__(self, name: str) -> Any:
        original, data, code = object.__getattribute__(self, "parts")
        if name in data:
            return data[name]
        if name in code:
            return code[name].__get__(self)
        return getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        original, data, _ = object.__getattribute__(self, "parts")
        setattr(original, name, value)
        data.pop(name, None)

    def __call__(self, *args: object, **options: object) -> object:
        return self.__call__(*args, **options)  # Through __getattribute__.


def _forward(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args: function(object.__getattribute__(self, "parts")[0], *args)


for _function in (operator.getitem, operator.contains, operator.eq, len, iter, bool, hash, repr):
    setattr(_StandIn, f"__{_function.__name__}__", _forward(_function))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    """The globals and attributes that `code`, or a function defined in it, may look up."""
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


class _Search:
    """`visit` returns what to use in place of a value: usually the value itself.

    `name` is what to call the value if it is an array, and `used` the attributes that the code
    which holds it may look up.
    """

    def __init__(self) -> None:
        self.seen: dict[object, tuple[object, object]] = {}
        self.depth = 0

    def visit(self, value: Any, name: str, used: _Names) -> Any:
        kind = type(value)
        if kind in _PLAIN or self.depth == _MAX_DEPTH:
            return value
        key = id(value) if kind is FunctionType or kind is np.ndarray else (id(value), used)
        if key not in self.seen:
            self.seen[key] = value, value  # Ends a cycle.
            self.depth += 1
            self.seen[key] = value, self.replace(value, name, used)
            self.depth -= 1
        return self.seen[key][1]

    def replace(self, value: Any, name: str, used: _Names) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return value if _is_library(value.__module__) else self.function(value)
        if kind is np.ndarray or kind is np.memmap:
            table = value.view(_Table)
            TRACING.names[id(table)] = name
            return table
        if kind is ModuleType:
            return value if _is_library(value.__name__) else self.instance(value, used)
        if kind is list or kind is tuple or kind is dict:
            return self.container(value, name, used)
        if kind is functools.partial:
            return self.partial(value)
        if kind is MethodType:
            method = value.__name__
            owner = self.visit(value.__self__, name, frozenset({method}))
            return value if owner is value.__self__ else getattr(owner, method)
        if is_torch(value):
            TRACING.names[id(value)] = name
            return value
        return value if _is_library(kind.__module__) else self.instance(value, used)

    def container(self, value: Any, name: str, used: _Names) -> Any:
        if len(value) > _MAX_ITEMS:
            return value
        if isinstance(value, dict):
            items = {
                key: self.visit(item, key if isinstance(key, str) else name, used)
                for key, item in value.items()
            }
            return value if all(map(operator.is_, items.values(), value.values())) else items
        copy = [self.visit(item, name, used) for item in value]
        return value if all(map(operator.is_, copy, value)) else type(value)(copy)

    def partial(self, value: functools.partial[Any]) -> Any:
        used = _names_in(value.func.__code__) if isinstance(value.func, FunctionType) else _NO_NAMES
        given = [value.func, value.args, value.keywords]
        parts = self.container(given, "", used)
        return value if parts is given else functools.partial(parts[0], *parts[1], **parts[2])

    def instance(self, value: Any, used: _Names) -> Any:
        """It runs none of the object's code, which may do anything."""
        members: dict[str, Any] = {}
        waiting = [*used, "__call__"]
        while waiting:
            key = waiting.pop()
            if key not in members:
                members[key] = member = _member_of(value, key)
                function = member.fget if isinstance(member, property) else member
                if isinstance(function, FunctionType) and not _is_library(function.__module__):
                    waiting += _names_in(function.__code__)

        used = frozenset(members)
        state = getattr(value, "__dict__", {})
        data, code, changed = {}, {}, False
        for key, member in members.items():
            if key not in state and isinstance(member, FunctionType):
                code[key] = self.visit(member, key, used)
                changed |= code[key] is not member
            elif key not in state and isinstance(member, property):
                code[key] = property(self.visit(member.fget, key, used))
                changed |= code[key].fget is not member.fget
            elif (new := self.visit(member, key, used)) is not member:
                data[key], changed = new, True
        return _StandIn(value, data, code) if changed else value

    def function(self, old: FunctionType) -> FunctionType:
        code = old.__code__
        used = _names_in(code)
        cells = list(old.__closure__ or ())
        changed = False
        own_cells = []
        for i, name in enumerate(code.co_freevars):
            try:
                content = cells[i].cell_contents
            except ValueError:  # Not assigned yet.
                continue
            if content is old:
                cells[i] = CellType()
                own_cells.append(cells[i])
            elif (new := self.visit(content, name, used)) is not content:
                cells[i], changed = CellType(new), True

        scope = old.__globals__
        new_globals = {
            name: new
            for name in used
            if (content := scope.get(name)) is not None
            and (new := self.visit(content, name, used)) is not content
        }

        defaults = old.__defaults__
        if defaults:
            parameters = reversed(code.co_varnames[: code.co_argcount])
            given = dict(zip(parameters, reversed(defaults), strict=False))
            if (new := self.container(given, "", used)) is not given:
                defaults, changed = tuple(reversed(new.values())), True
        keyword_defaults = self.visit(old.__kwdefaults__, "", used)
        if not changed and not new_globals and keyword_defaults is old.__kwdefaults__:
            return old

        calls_itself = old.__name__ in used and scope.get(old.__name__) is old
        if new_globals or calls_itself:
            scope = scope | new_globals
        copy = FunctionType(code, scope, old.__name__, defaults, tuple(cells))
        copy.__kwdefaults__ = keyword_defaults
        if calls_itself:
            scope[old.__name__] = copy
        for cell in own_cells:
            cell.cell_contents = copy
        return copy


def _member_of(value: Any, name: str) -> Any:
    """The attribute as it is stored: a method is a function, and a property is not evaluated."""
    state = getattr(value, "__dict__", {})
    if name in state:
        return state[name]
    for base in type(value).__mro__:
        if (member := vars(base).get(name)) is not None:
            # A slot, or a named tuple's field.
            is_field = type(member).__name__ in ("member_descriptor", "_tuplegetter")
            return getattr(value, name, None) if is_field else member
    return None


def trace(function: Callable[..., object], arguments: tuple[Expr, ...]) -> _core.Expr:
    """Calls `function` once, and returns its result."""
    outermost = TRACING.tables is None
    if outermost:
        TRACING.tables, TRACING.names = {}, {}
    try:
        return handle_of(_Search().visit(function, "", _NO_NAMES)(*arguments))
    finally:
        if outermost:
            TRACING.tables = None

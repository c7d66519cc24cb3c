"""Lets a mod's function index the NumPy arrays that it closes over.

`array[traced]` is NumPy's own method, and has no hook. So the function is called as a copy of
itself in which each array that it can reach has a stand-in that records the read. Only what leads
to such an array is copied or stood in for, and the user's objects change only as the function
changes them.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from flexattn import _hooks
from flexattn._arrays import Tensor
from flexattn._assignments import Assignments
from flexattn._bytecode import Names, names_in
from flexattn._expr import TRACING, Captured, Expr, capture
from flexattn._live import Live, plain
from flexattn._memory import is_torch

_Names: TypeAlias = frozenset[str]

# Their functions and objects hold no table of the user's.
_LIBRARIES = frozenset({"flexattn", "numpy", "torch", "builtins", "math", "operator"})
# An object of the standard library may hold one, but its functions do not.
_LIBRARY_CODE = _LIBRARIES | sys.stdlib_module_names
_PLAIN = frozenset({int, float, bool, str, type(None), Expr, Captured, Live, np.ufunc})
# Longer containers hold data, and searching them at each call would make it slow.
_MAX_ITEMS = 256
_MAX_DEPTH = 32
_NO_NAMES: _Names = frozenset()
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__")
# With these, code can reach attributes that it does not name.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "__getattr__"})
_CACHED_FUNCTION = type(functools.cache(len))


class _Table(np.ndarray[Any, np.dtype[Any]]):
    """An array whose values are needed only now."""

    def __getitem__(self, index: Any) -> Any:
        for item in index if isinstance(index, tuple) else (index,):
            if isinstance(item, (Expr, Captured)):
                return capture(self)[index]
        return super().__getitem__(index)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, args, options)
        return result.view(_Table) if type(result) is np.ndarray else result


def _parts(stand_in: _StandIn) -> Any:
    return object.__getattribute__(stand_in, "parts")


class _StandIn:
    """Acts as an object, but for the attributes that lead to arrays. The object's methods and
    properties get the stand-in as `self`."""

    def __init__(
        self, original: object, data: dict[str, Any], code: dict[str, Any], search: Search
    ) -> None:
        object.__setattr__(self, "parts", (original, data, code, search.originals))

    def __getattribute__(self, name: str) -> Any:
        original, data, code, _ = _parts(self)
        if name in data:
            return data[name]
        if name in code:
            return code[name].__get__(self)
        return vars(original) | data if name == "__dict__" else getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        original, data, _, originals = _parts(self)
        setattr(original, name, _original_of(originals, value))
        data.pop(name, None)
        if isinstance(value, Live | _Table | _StandIn) and not isinstance(
            getattr(type(original), name, None), property
        ):
            data[name] = value

    def __delattr__(self, name: str) -> None:
        delattr(_parts(self)[0], name)
        _parts(self)[1].pop(name, None)


def _forward(name: str, function: Callable[..., object]) -> Callable[..., object]:
    def method(self: _StandIn, *args: object, **options: object) -> object:
        original, _, code, _ = _parts(self)
        if name in code:
            return code[name](self, *args, **options)
        return function(original, *args, **options)

    return method


for _name, _function in {
    **{f.__name__: f for f in (operator.getitem, operator.setitem, operator.contains, operator.eq)},
    **{f.__name__: f for f in (len, iter, bool, hash, repr)},
    "call": lambda original, *args, **options: original(*args, **options),
    "instancecheck": lambda original, value: isinstance(value, original),
}.items():
    setattr(_StandIn, f"__{_name}__", _forward(f"__{_name}__", _function))


def _original_of(originals: dict[int, object], value: Any) -> Any:
    """What the user's own objects get when a mod assigns `value` to them."""
    if id(value) in originals:
        return originals[id(value)]
    if isinstance(value, Live):
        value = plain(value)
        return value.copy() if isinstance(value, np.ndarray) else value
    return value.view(np.ndarray) if isinstance(value, _Table) else value


def _is_library(module: object, known: frozenset[str] = _LIBRARY_CODE) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in known


class Search:
    """`visit` returns what to use in place of a value: usually the value itself.

    `name` is what to call the value if it is an array, and `used` the attributes that the code
    which holds it may look up.
    """

    def __init__(self) -> None:
        self.seen: dict[object, tuple[object, object]] = {}
        self.originals: dict[int, object] = {}
        self.depth = 0
        self.assignments = Assignments()

    def call(self, function: Callable[..., object], arguments: tuple[Expr, ...]) -> object:
        function = self.visit(function, "", _NO_NAMES)
        if not self.assignments.start():
            return function(*arguments)
        result = function(*arguments)
        self.assignments.finish(functools.partial(_original_of, self.originals))
        return result

    def visit(self, value: Any, name: str, used: _Names) -> Any:
        kind = type(value)
        if kind in _PLAIN or self.depth == _MAX_DEPTH:
            return value
        if kind is not FunctionType and kind is not np.ndarray and is_torch(value):
            TRACING.names[id(value)] = name
            return value
        key = id(value) if kind is FunctionType or kind is np.ndarray else (id(value), used)
        if key not in self.seen:
            self.seen[key] = value, value  # Ends a cycle.
            self.depth += 1
            new = self.replace(value, name, used)
            self.seen[key], self.originals[id(new)] = (value, new), value
            self.depth -= 1
        return self.seen[key][1]

    def replace(self, value: Any, name: str, used: _Names) -> Any:
        kind, following = type(value), TRACING.following
        if kind is FunctionType and not _is_library(value.__module__):
            return self.function(value)
        if following is not None and following.is_score and _hooks.is_autograd_function(value):
            apply = _hooks.checked_apply(getattr(value, "__self__", value))
            return _StandIn(value, {"apply": apply}, {}, self) if isinstance(value, type) else apply
        if kind is FunctionType or kind is BuiltinFunctionType:
            return _hooks.replacement(value, value.__module__, value.__name__)
        if kind is np.ndarray or kind is np.memmap or kind is _Table:
            if following is not None and following.follows(name):
                return following.stand_in(value, name)
            table = value.view(_Table)
            TRACING.names[id(table)] = name
            return table
        if kind is ModuleType:
            if not _is_library(value.__name__):
                return self.instance(value, used)
            functions = _hooks.replacements(value, used)
            return _StandIn(value, functions, {}, self) if functions else value
        if kind is list or kind is tuple or kind is dict:
            return self.container(value, name, used)
        if kind is functools.partial:
            return self.partial(value)
        if kind is MethodType:
            method = value.__name__
            owner = self.visit(value.__self__, name, frozenset({method}))
            return value if owner is value.__self__ else getattr(owner, method)
        if following is not None and (new := self.hiding_place(value, name, used)) is not value:
            return new
        if isinstance(value, type) or _is_library(kind.__module__, _LIBRARIES):
            return value
        return self.instance(value, used)

    def hiding_place(self, value: Any, name: str, used: _Names) -> Any:
        """Rarer ways to an array, which matter where one that is missed would be frozen."""
        kind = type(value)
        if kind is staticmethod:
            function = self.visit(value.__func__, name, used)
            return value if function is value.__func__ else function
        if isinstance(value, np.ndarray) and TRACING.following.follows(name):
            return TRACING.following.stand_in(value, name)
        if kind is Tensor and "numpy" in used:
            methods = {"numpy": lambda: self.visit(value.numpy(), name, used)}
            return _StandIn(value, methods, {}, self)
        if kind is _CACHED_FUNCTION:
            return lambda *args, **options: self.visit(value(*args, **options), name, used)
        if isinstance(value, dict | list | deque) or (
            isinstance(value, tuple) and hasattr(kind, "_make")
        ):
            return self.container(value, name, used)
        if isinstance(value, type) and name != "__class__" and not _is_library(value.__module__):
            members = {key: _stored(value.__mro__, key) for key in used}
            data = {
                key: new
                for key, member in members.items()
                if not isinstance(member, FunctionType | type)
                and (new := self.visit(member, key, used)) is not member
            }
            return _StandIn(value, data, {}, self) if data else value
        return value

    def container(self, value: Any, name: str, used: _Names, is_the_users: bool = True) -> Any:
        is_mapping = isinstance(value, dict)
        old = value.values() if is_mapping else value
        if len(value) > _MAX_ITEMS and (
            TRACING.following is None or _PLAIN.issuperset(map(type, old))
        ):
            return value
        names = value if is_mapping else getattr(value, "_fields", [name] * len(value))
        items = [
            self.visit(item, key if isinstance(key, str) else name, used)
            for key, item in zip(names, old, strict=True)
        ]
        if all(map(operator.is_, items, old)):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(items)
        new = copy.copy(value)
        for key, item in zip(value if is_mapping else range(len(items)), items, strict=True):
            new[key] = item
        if is_the_users:
            self.assignments.add_container(name, value, new)
        return new

    def partial(self, value: functools.partial[Any]) -> Any:
        is_function = isinstance(value.func, FunctionType)
        used = names_in(value.func.__code__).used if is_function else _NO_NAMES
        given = (value.func, value.args, value.keywords)
        parts = self.container(given, "", used)
        return value if parts is given else functools.partial(parts[0], *parts[1], **parts[2])

    def instance(self, value: Any, used: _Names) -> Any:
        """It runs none of the object's code, which may do anything."""
        state = getattr(value, "__dict__", {})
        members: dict[str, Any] = {}
        waiting = [*used, *_SPECIAL_METHODS]
        while waiting:
            key = waiting.pop()
            if key not in members:
                members[key] = member = _member_of(value, key)
                function = member.fget if isinstance(member, property) else member
                if isinstance(function, FunctionType) and not _is_library(function.__module__):
                    waiting += names_in(function.__code__).used
                if key in _REFLECTION:
                    waiting += [name for name, x in state.items() if type(x) is np.ndarray]

        used = frozenset(members)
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
        return _StandIn(value, data, code, self) if changed else value

    def globals_for(self, function: FunctionType, names: Names) -> dict[str, Any]:
        """The globals and builtins that a function needs others in place of."""
        scope, (used, _, uncalled) = function.__globals__, names
        if not used:
            return {}
        replaced = {
            name: new
            for name in used
            if (content := scope.get(name)) is not None
            and (new := self.visit(content, name, used)) is not content
        }
        hooks = _hooks.TYPE_TESTS
        if TRACING.following is not None:
            hooks = hooks | _hooks.CONVERSIONS
        for name in hooks.keys() & used:
            # As a type, `float` must stay what it is.
            is_type = name in uncalled and name in ("bool", "float", "int")
            if name not in scope and not is_type:
                replaced[name] = hooks[name]
        return replaced

    def function(self, old: FunctionType) -> FunctionType:
        code = old.__code__
        names = names_in(code)
        used = names.used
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

        scope, new_globals = old.__globals__, self.globals_for(old, names)
        defaults = old.__defaults__
        if defaults:
            parameters = reversed(code.co_varnames[: code.co_argcount])
            given = dict(zip(parameters, reversed(defaults), strict=False))
            if (new := self.container(given, "", used, False)) is not given:
                defaults, changed = tuple(reversed(new.values())), True
        keyword_defaults = old.__kwdefaults__ and self.visit(old.__kwdefaults__, "", used)
        if not changed and not new_globals and keyword_defaults is old.__kwdefaults__:
            self.assignments.add_function(old, old, names)
            return old

        calls_itself = old.__name__ in used and scope.get(old.__name__) is old
        if new_globals or calls_itself:
            scope = scope | new_globals
        twin = FunctionType(code, scope, old.__name__, defaults, tuple(cells))
        twin.__kwdefaults__, twin.__dict__ = keyword_defaults, old.__dict__
        if calls_itself:
            scope[old.__name__] = twin
        for cell in own_cells:
            cell.cell_contents = twin
        self.assignments.add_function(old, twin, names)
        return twin


def _stored(classes: tuple[type, ...], name: str) -> Any:
    for base in classes:
        if (member := vars(base).get(name)) is not None:
            return member
    return None


def _member_of(value: Any, name: str) -> Any:
    """The attribute as it is stored: a method is a function, and a property is not evaluated."""
    state = getattr(value, "__dict__", {})
    if name in state:
        return state[name]
    member = _stored(type(value).__mro__, name)
    # A slot, or a named tuple's field.
    if type(member).__name__ in ("member_descriptor", "_tuplegetter"):
        return getattr(value, name, None)
    # A torch.nn.Module keeps its parts in a dictionary.
    return state.get("_modules", {}).get(name) if member is None else member

"""Recognises mods whose trace follows from a short description, so that they need not run again.

Such a mod reaches only numbers, tensors, plain containers and functions like itself, directly or
through the attributes and properties of objects, or by calling an object. It calls only operations
that are known to be pure, and computes nothing from real tensors alone. Any doubt means no.

This reads a function's code, once. The extension's Describer follows it to its values in each call.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import math
from collections.abc import Callable, Collection
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flexattn import _core

from ._dtypes import KINDS, PLAIN_TENSORS
from ._modules import runs_only_forward
from ._registry import ELEMENTWISE, STRUCTURAL
from ._values import Traced

# What is described as a whole, and not by the attributes that are read.
_WHOLE = (int, bool, float, str, type(None), tuple, list, dict, *PLAIN_TENSORS)
_TORCH_VALUES = (torch.dtype, torch.device, torch.Size)
_PLAIN_LOOKUPS = tuple(kind.__getattribute__ for kind in (object, tuple, SimpleNamespace))
_TUPLE_FIELD = type(vars(collections.namedtuple("Row", "field"))["field"])
_PLAIN_DESCRIPTORS = (FunctionType, staticmethod, MemberDescriptorType, _TUPLE_FIELD)
_VARIABLE_OPCODES = frozenset((*dis.haslocal, *dis.hasfree))
_MODULES = (torch, math, torch.nn.functional)
_ARITHMETIC = (abs, bool, divmod, float, int, max, min, sum)
_BUILTINS = (*_ARITHMETIC, all, any, enumerate, len, range, tuple, zip)
_LAYOUT = frozenset(("shape", "dtype", "device", "ndim", "dim", "size", "numel"))
# A getter arrives as __get__, and the code's attributes have been checked by their names.
_HARMLESS = _LAYOUT | {"__get__", "__len__", "is_floating_point"}
# The special members that no mod's use of an object reaches, but for calling it.
_INERT = frozenset(
    f"__{name}__"
    for name in (
        *("annotations", "call", "constants", "dict", "doc", "firstlineno", "init", "module"),
        *("setstate", "slots", "static_attributes", "weakref"),
    )
)


@functools.cache
def _pure_names() -> frozenset[str]:
    dtypes = (str(dtype).removeprefix("torch.") for dtype in KINDS)
    numbers = (name for name in dir(math) if not name.startswith("_"))
    others = ("nn", "functional", "get", "items", "keys", "values")
    return _LAYOUT.union(ELEMENTWISE, STRUCTURAL, dtypes, numbers, others)


class _Uses:
    """What code does with a value from outside: `x.a.b` is a path through `attributes`."""

    __slots__ = ("attributes", "bare", "pure")

    def __init__(self) -> None:
        self.attributes: dict[str, _Uses] = {}
        self.bare = False  # Whether it is used other than by reading an attribute.
        self.pure = True  # Whether all the attributes below have pure names.


# By a global's name, or a cell's number, or None for a method's `self`.
_Roots = dict[str | int | None, _Uses]
_NUMBERS = itertools.count()


def _scan(code: CodeType, outer: dict[str, int | None], roots: _Roots) -> bool:
    """Notes the uses of globals and of the `outer` variables. False if the code may be impure."""
    path: list[_Uses] = []
    for step in dis.get_instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if path and is_attribute and not step.is_jump_target:
            for uses in path:
                uses.pure &= step.argval in _pure_names()
            path.append(path[-1].attributes.setdefault(step.argval, _Uses()))
            continue
        if path:
            path[-1].bare, path = True, []
        if step.opname == "LOAD_GLOBAL":
            path = [roots.setdefault(step.argval, _Uses())]
        elif step.opcode in dis.hasname:
            if not is_attribute or step.argval not in _pure_names():
                return False  # Also an import, or an assignment that outlasts the call.
        elif step.opcode in _VARIABLE_OPCODES and step.opname not in ("LOAD_CLOSURE", "MAKE_CELL"):
            # Since Python 3.13, one instruction may name two variables.
            for name in step.argval if type(step.argval) is tuple else (step.argval,):
                if path:
                    path[-1].bare, path = True, []
                if name in outer:
                    if "STORE" in step.opname or "DELETE" in step.opname:
                        return False
                    path = [roots.setdefault(outer[name], _Uses())]
    return all(
        _scan(inner, {name: outer[name] for name in inner.co_freevars if name in outer}, roots)
        for inner in code.co_consts
        if isinstance(inner, CodeType)
    )


def _as_tuples(uses: dict[Any, _Uses]) -> tuple[Any, ...]:
    return tuple((key, (_as_tuples(x.attributes), x.bare, x.pure)) for key, x in uses.items())


def _read_code(code: CodeType, is_method: bool) -> tuple[int, tuple[Any, ...]] | None:
    """A number for the code, and its roots. None if it may be impure."""
    outer: dict[str, int | None] = {name: cell for cell, name in enumerate(code.co_freevars)}
    if is_method and code.co_argcount:
        outer[code.co_varnames[0]] = None
    roots: _Roots = {}
    pure = (code.co_argcount or not is_method) and _scan(code, outer, roots)
    return (next(_NUMBERS), _as_tuples(roots)) if pure else None


def _method_of_call(value: Any) -> MethodType | None:
    """What runs when an object is called, if that is a function of its class."""
    name = "__call__"
    if type(value).__call__ is torch.nn.Module.__call__:
        if not runs_only_forward(value):
            return None
        name = "forward"
    member = next((vars(base)[name] for base in type(value).__mro__ if name in vars(base)), None)
    return MethodType(member, value) if type(member) is FunctionType else None


def _method_of_any_use(value: Any) -> MethodType | None:
    """The same, if pure code can do nothing with the object but call it."""
    if (method := _method_of_call(value)) is None:
        return None
    bases = (base for base in type(value).__mro__ if base not in (object, torch.nn.Module))
    own: list[Any] = list(map(vars, bases))
    if any(name[:2] == "__" and name not in _INERT for members in own for name in members):
        return None
    own.append(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        own += value._parameters, value._buffers, value._modules
    return method if all(map(_pure_names().isdisjoint, own)) else None


class _Rules(NamedTuple):
    """What the Describer goes by. `constants` are described by their identity."""

    pure_names: frozenset[str]
    constants: Collection[object]
    scan: Callable[..., Any] = _read_code
    method_of_call: Callable[..., Any] = _method_of_any_use
    module_getattr: object = torch.nn.Module.__getattr__
    modules: Collection[object] = _MODULES
    whole_types: Collection[type] = (*_WHOLE, *_TORCH_VALUES)
    plain_lookups: Collection[object] = _PLAIN_LOOKUPS
    plain_descriptors: Collection[type] = _PLAIN_DESCRIPTORS


@functools.cache
def describer() -> _core.Describer:
    constants: list[object] = [*_MODULES, *_BUILTINS]
    for name, value in (*vars(torch).items(), *vars(math).items()):
        if type(value) is torch.dtype or (
            type(value) is BuiltinFunctionType and name in _pure_names()
        ):
            constants.append(value)
    return _core.Describer(_Rules(_pure_names(), constants))


def describe(mod: Any) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """All that the mod can reach but its tensors' values, and those tensors. None unless that is a
    whole description of what it does."""
    found = describer().describe(mod if type(mod) is FunctionType else _method_of_call(mod) or mod)
    if found is None or any(tensor.is_nested for tensor in found[1]):
        return None
    return (found[0], *((t.shape, t.dtype, t.device) for t in found[1])), found[1]


class Watcher(TorchFunctionMode):
    """Notes whether anything is computed from real tensors alone, whose values may change.

    It lies below the mode that takes the operations on traced values.
    """

    computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        earlier, self.computed = self.computed, True
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Traced) or func.__name__ in _HARMLESS:
            self.computed = earlier
        return result

"""Reads from the source of a module's `forward` how it uses its linear layers."""

from __future__ import annotations

import ast
import collections
import copy
import functools
import inspect
import linecache
import textwrap
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

# The method that a rewritten forward calls in place of its layers and their activation.
FUSED_METHOD = "_flexattn_activated"

_METADATA = frozenset(("dtype", "device", "shape", "size", "ndim", "dim"))
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)
_MOST_STATEMENTS = 4  # Of one fusion: two layers, the activation and the product.


@functools.lru_cache(maxsize=256)
def _definition(function: Any) -> ast.FunctionDef | None:
    """The syntax tree of a method, with the line numbers of its file. Nobody may change it."""
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, TypeError, SyntaxError):
        return None
    node = ast.increment_lineno(tree, first - 1).body[0]
    return node if isinstance(node, ast.FunctionDef) else None


def _attribute_of_self(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
        return node.attr
    return None


def _call_of(node: ast.AST) -> tuple[str | None, Any]:
    """The name and the argument of `self.name(argument)`. For anything else, None twice."""
    if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
        name = _attribute_of_self(node.func)
        if name is not None and not isinstance(node.args[0], ast.Starred):
            return name, node.args[0]
    return None, None


def _names(nodes: Sequence[ast.AST], context: type) -> list[str]:
    every = (inner for node in nodes for inner in ast.walk(node))
    return [x.id for x in every if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


@functools.lru_cache(maxsize=256)
def weights_read(kind: Any) -> frozenset[str]:
    """The children whose `weight` the forward, or a method that it names, computes with."""
    found, methods = set(), ["forward"]
    for method in methods:
        function = inspect.getattr_static(kind, method, None)
        definition = _definition(function) if isinstance(function, FunctionType) else None
        harmless: list[ast.AST] = []
        for node in ast.walk(definition) if definition else ():
            if (name := _attribute_of_self(node)) and name not in methods:
                methods.append(name)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "isinstance":
                harmless += node.args
            elif isinstance(node, ast.Attribute) and node.attr in _METADATA:
                harmless.append(node.value)
            elif isinstance(node, ast.Attribute) and node.attr == "weight" and node not in harmless:
                found.add(_attribute_of_self(node.value))
    return frozenset(filter(None, found))


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for inner in ast.walk(node):
        for field in ("body", "orelse"):
            if isinstance(block := getattr(inner, field, None), list):
                yield block


@functools.lru_cache(maxsize=256)
def siblings(kind: Any) -> list[list[str]]:
    """Groups of children that the forward always calls together, on one variable.

    It is a guess at what will save work: no result may depend on its being right.
    """
    definition = _definition(kind.forward)
    groups: dict[tuple[int, str, int], list[str]] = {}
    for block in _blocks(definition) if definition else ():
        assignments = collections.Counter[str]()
        for statement in block:
            nodes = list(ast.walk(statement))
            is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return)
            if is_simple and not any(isinstance(node, _CONDITIONAL) for node in nodes):
                for name, argument in map(_call_of, nodes):
                    if name is not None and isinstance(argument, ast.Name):
                        key = id(block), argument.id, assignments[argument.id]
                        groups.setdefault(key, []).append(name)
            assignments.update(_names([statement], ast.Store))
    return [list(dict.fromkeys(names)) for names in groups.values()]


class Fusion(NamedTuple):
    """`activation(layers[0](x))`, times `layers[1](x)` if there is one. These name children, and
    `forward` is the module's own with a call of FUSED_METHOD in their place."""

    layers: tuple[str, ...]
    activation: str
    forward: FunctionType


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self.values = values
        self.taken: set[str] = set()
        self.repeats = False

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.repeats |= node.id in self.taken
        if node.id not in self.values:
            return node
        self.taken.add(node.id)
        return self.values.pop(node.id)


def _as_one(statements: Sequence[Any], later: Sequence[ast.stmt]) -> Any:
    """A copy of the last statement with the others' values in place of their variables, or None
    unless each of those is used once, and not `later`."""
    substitution = _Substitution({})
    for statement in copy.deepcopy(statements):
        targets = getattr(statement, "targets", [])
        name = getattr(targets[0], "id", None) if len(targets) == 1 else None
        if (name is None and type(statement) is not ast.Return) or statement.value is None:
            return None
        statement.value = substitution.visit(statement.value)
        if name in substitution.values or substitution.repeats:
            return None
        substitution.values[cast(str, name)] = statement.value
        substitution.taken.discard(cast(str, name))
    is_needed = not substitution.taken.isdisjoint(_names(later, ast.Load))
    return None if is_needed or len(substitution.values) > 1 else statement


def _match(node: Any, layers: Collection[str], activations: Collection[str]) -> Any:
    """The layers, the activation and the input, if the node is a fusion's expression."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for gate, other in ((node.left, node.right), (node.right, node.left)):
            found: Any = _match(gate, layers, activations)
            name, x = _call_of(other)
            if found and name in layers and name not in found[0] and len(found[0]) == 1:
                is_shared = isinstance(x, ast.Name) and x.id == getattr(found[2], "id", None)
                return ((found[0][0], name), found[1], x) if is_shared else None
        return None
    activation, inner = _call_of(node)
    layer, x = _call_of(inner)
    return ((layer,), activation, x) if activation in activations and layer in layers else None


def _fuse(statement: Any, layers: Collection[str], activations: Collection[str]) -> Any:
    """Rewrites a fusion that is the statement's value, or within calls of other children there."""
    outer: Any = None
    node = statement.value
    while node is not None and not (found := _match(node, layers, activations)):
        outer, node = node, _call_of(node)[1]
    if node is None:
        return None
    method = ast.Attribute(ast.Name("self", ast.Load()), FUSED_METHOD, ast.Load())
    call = ast.copy_location(ast.Call(method, [found[2]], []), node)
    if outer is None:
        statement.value = call
    else:
        outer.args[0] = call
    return found[:2]


def _codes(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes(inner)


def _has_its_source(function: FunctionType) -> bool:
    """A file may have been edited since it was imported."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        return code in _codes(compile(source, code.co_filename, "exec", dont_inherit=True))
    except SyntaxError:
        return False


def _compiled(definition: ast.FunctionDef, body: list[ast.stmt], old: FunctionType) -> FunctionType:
    new = copy.copy(definition)
    new.body = body
    tree = ast.fix_missing_locations(ast.Module([new], []))
    codes = _codes(compile(tree, old.__code__.co_filename, "exec", dont_inherit=True))
    code = next(code for code in codes if code.co_name == definition.name)
    return FunctionType(code, old.__globals__, old.__name__, old.__defaults__)


@functools.lru_cache(maxsize=256)
def fusion_of(forward: Any, layers: frozenset[str], activations: frozenset[str]) -> Fusion | None:
    """The first fusion in a plain forward of one input, given the names of suitable children."""
    if type(forward) is not FunctionType or hasattr(forward, "__wrapped__") or forward.__closure__:
        return None
    code, definition = forward.__code__, _definition(forward)
    if definition is None or (code.co_argcount, code.co_kwonlyargcount) != (2, 0):
        return None
    # These see variables without naming them, or have names that depend on the class.
    if any(name in ("locals", "vars", "eval") or "__" in name for name in code.co_names):
        return None
    if code.co_cellvars or "self" in _names(definition.body, ast.Store):
        return None
    body = definition.body
    for begin in range(len(body)):
        for end in range(min(begin + _MOST_STATEMENTS, len(body)), begin, -1):
            statement = _as_one(body[begin:end], body[end:])
            if statement is not None and (found := _fuse(statement, layers, activations)):
                if not _has_its_source(forward):
                    return None
                fused = _compiled(definition, [*body[:begin], statement, *body[end:]], forward)
                return Fusion(found[0], found[1], fused)
    return None

"""A mask's text as a graph, whose exact parts PyTorch can evaluate on tensors of positions."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._dtypes import BOOLEAN, FLOAT, INTEGER, KINDS
from ._program import POSITIONS, Program, table_name

# The library's types, in the order of promotion.
_DTYPES = (torch.bool, torch.int64, torch.float32, torch.float64)
_CASTS = dict(zip(("bool", "int", "float", "double"), _DTYPES, strict=True))
_COMPARISONS = {"Lt": torch.lt, "LtE": torch.le, "Eq": torch.eq, "NotEq": torch.ne}
_MIRRORED = {"Gt": "Lt", "GtE": "LtE"}
_SHIFTS = {"LShift": "Mult", "RShift": "FloorDiv"}
# By the names of Python's syntax tree: the operations that give the same bits here as in a kernel.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **_COMPARISONS,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mult": torch.mul,
    "USub": torch.neg,
    "abs": torch.abs,
    "min": torch.minimum,
    "max": torch.maximum,
    "BitAnd": torch.bitwise_and,
    "BitOr": torch.bitwise_or,
    "BitXor": torch.bitwise_xor,
    "Invert": torch.bitwise_not,
    "FloorDiv": torch.floor_divide,
    "Mod": torch.remainder,
}
# Graphs are walked by recursion.
_MAX_DEPTH = 100


@dataclasses.dataclass(eq=False)
class Node:
    """`value` is a number, a table's index, or for `position // n` the divisor.

    The node is the same for all values of a position that have one quotient by its `grains` entry,
    which is 0 if it does not depend on that position. It is `exact` if it can be evaluated.
    """

    op: str
    args: tuple[Node, ...]
    dtype: torch.dtype
    value: Any = None
    grains: Mapping[str, int] = dataclasses.field(default_factory=dict)
    exact: bool = True
    reads: bool = False
    depth: int = 0
    source: Any = None  # The syntax that gives it, once the mask's lines have run.

    def grain(self, position: str) -> int:
        return self.grains.get(position, 0)

    def terms(self, op: str) -> list[Node]:
        """The booleans that `op`, "BitAnd" or "BitOr", joins into this one."""
        found, pending = {}, [self]
        while pending:
            node = pending.pop()
            if node not in found:
                found[node] = node.op != op
                pending += () if found[node] else reversed(node.args)
        return [node for node, is_term in found.items() if is_term]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else _DTYPES[KINDS[dtype]]


def _common(nodes: Sequence[Node]) -> torch.dtype:
    return max((node.dtype for node in nodes), key=_DTYPES.index, default=torch.bool)


def _number(value: Any) -> Node:
    dtype = _DTYPES[(bool, int, float).index(type(value))]
    return Node("number", (), dtype, value, exact=dtype is not torch.int64 or abs(value) < 2**63)


def _combined(op: str, args: Sequence[Node], dtype: torch.dtype, exact: bool) -> Node:
    return Node(
        op,
        tuple(args),
        dtype,
        grains={name: math.gcd(*(arg.grain(name) for arg in args)) for name in POSITIONS},
        exact=exact and all(arg.exact for arg in args),
        reads=any(arg.reads for arg in args),
        depth=1 + max((arg.depth for arg in args), default=0),
    )


def _operation(op: str, args: list[Node]) -> Node:
    if op in _MIRRORED:
        op, args = _MIRRORED[op], args[::-1]
    last, dtype = args[-1], _common(args[1:] if op == "where" else args)
    count = last.value if last.op == "number" and last.dtype is torch.int64 else -1
    if op == "USub" and last.op == "number":
        return _number(-last.value)
    if op in _SHIFTS and 0 <= count < 63:
        return _operation(_SHIFTS[op], [args[0], _number(1 << count)])
    if op in _CASTS:
        return _combined("cast", args, _CASTS[op], op != "int" or KINDS[dtype] != FLOAT)
    if KINDS[dtype] == BOOLEAN:
        op = {"Mult": "BitAnd", "min": "BitAnd", "max": "BitOr"}.get(op, op)
    if op in ("FloorDiv", "Mod"):
        node = _combined(op, args, dtype, KINDS[dtype] == INTEGER and count > 0)
        if op == "FloorDiv" and node.exact and args[0].op == "position":
            node.op, node.value, node.args = "position", args[0].value * count, ()
            node.grains = dict.fromkeys(args[0].grains, node.value)
            node.exact = node.value < 2**62
        return node
    if op in _COMPARISONS:
        return _combined(op, args, torch.bool, True)
    if op in _FUNCTIONS or op == "where":
        return _combined(op, args, dtype, True)
    return _combined(op, args, torch.float64, False)  # Nothing depends on its type.


class _Reader:
    def __init__(self, tables: Sequence[tuple[torch.dtype, int | None]]) -> None:
        self._names = {name: Node("position", (), torch.int64, 1, {name: 1}) for name in POSITIONS}
        self._names |= {"inf": _number(math.inf), "nan": _number(math.nan)}
        for index, (dtype, number) in enumerate(tables):
            table = Node("read", (), _widened(dtype), index)
            self._names[table_name(index)] = table if number is None else _number(number)

    def read(self, source: ast.expr) -> Node:
        node = self._node_of(source)
        node.source = node.source or source
        return node

    def _node_of(self, source: ast.expr) -> Node:
        match source:
            case ast.Constant(value):
                return _number(value)
            case ast.Name(name):
                return self._names[name]
            case ast.NamedExpr(ast.Name(name), value):
                self._names[name] = self.read(value)
                return self._names[name]
            case ast.Subscript(ast.Tuple(lines)):
                return [self.read(line) for line in lines][-1]
            case ast.Subscript(ast.Name(name), index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                table = self._names[name]
                node = _combined("read", [self.read(i) for i in indices], table.dtype, True)
                node.value, node.reads = table.value, True
                return node
            case ast.UnaryOp(op, x):
                return _operation(type(op).__name__, [self.read(x)])
            case ast.BinOp(x, op, y) | ast.Compare(x, [op], [y]):
                return _operation(type(op).__name__, [self.read(x), self.read(y)])
            case ast.Call(ast.Name(name), args):
                return _operation(name, [self.read(arg) for arg in args])
        raise LookupError(source)


@functools.lru_cache(maxsize=64)
def _parsed(text: str, tables: tuple[tuple[torch.dtype, int | None], ...]) -> Node | None:
    try:
        root = _Reader(tables).read(ast.parse(text, mode="eval").body)
    except (LookupError, SyntaxError):
        return None
    return root if root.depth <= _MAX_DEPTH else None


def graph_of(mask: Program) -> Node | None:
    """The mask's result, or None if its text is not as the tracer writes it, or is very deep.

    An integer table of rank 0, as which a symbolic size comes, counts as the number that it holds.
    """
    tables = tuple(
        (t.dtype, t.item() if t.dim() == 0 and KINDS[t.dtype] == INTEGER else None)
        for t in mask.tables
    )
    return _parsed(mask.text, tables)


def conjunction_text(mask: Program, terms: Sequence[Node]) -> str:
    """The text of a mask that joins some nodes of `graph_of(mask)`."""
    joined = "&".join(f"({ast.unparse(term.source)})" for term in terms)
    return joined and f"({mask.text},{joined})[-1]"


class Values:
    """The values of exact nodes at some positions, whose tensors broadcast together."""

    def __init__(self, tables: Sequence[Tensor], positions: Mapping[str, Tensor]) -> None:
        self._tables = tables
        self._positions = positions
        self._known: dict[Node, Tensor] = {}

    def of(self, node: Node, dtype: torch.dtype | None = None) -> Tensor:
        """Raises IndexError for a read out of range."""
        if node.op == "number":
            return torch.tensor(node.value, dtype=dtype or node.dtype)
        if node not in self._known:
            self._known[node] = self._computed(node).to(node.dtype)
        return self._known[node].to(dtype or node.dtype)

    def _computed(self, node: Node) -> Tensor:
        op, args = node.op, node.args
        if op == "position":
            return self._positions[next(iter(node.grains))] // node.value
        if op == "read":
            return _read(self._tables[node.value], [self.of(arg) for arg in args])
        if op == "cast":
            return self.of(args[0], node.dtype)
        if op == "where":
            return torch.where(self.of(args[0]), *(self.of(arg, node.dtype) for arg in args[1:]))
        dtype = _common(args)
        return _FUNCTIONS[op](*(self.of(arg, dtype) for arg in args))


def _read(table: Tensor, indices: list[Tensor]) -> Tensor:
    """Where the last index counts up along the last dimension alone, whole rows are copied."""
    if len(indices) > 1 and all(i.shape[-1:] in ((), (1,)) for i in indices[:-1]):
        last = indices[-1]
        count = last.numel()
        if 1 < count <= table.shape[-1] and torch.equal(last, torch.arange(count).view(1, 1, -1)):
            rows = tuple(i.view(i.shape[:-1] or (1, 1)) for i in indices[:-1])
            return table[..., :count][rows]
    return table[tuple(indices)]

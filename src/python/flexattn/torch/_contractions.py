"""Sums of products: `matmul`, `linear`, `einsum` and their like.

Only the elements that the mod goes on to use are computed. Each is one `dot` if it is made of two
rows of real tensors, and is otherwise unrolled.
"""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Hashable, Sequence
from typing import Any

from ._dtypes import promote_types
from ._indexing import getitem, lifted, tensor_of
from ._primitives import store
from ._program import TraceError
from ._reductions import total
from ._registry import structural
from ._values import Array, Scalar, remembered

Labels = Sequence[Hashable]


def _sizes_of(name: str, operands: Sequence[Any], subscripts: Sequence[Labels]) -> dict[Any, int]:
    sizes: dict[Any, int] = {}
    for operand, labels in zip(operands, subscripts, strict=True):
        fits = len(labels) == operand.ndim
        for label, size in zip(labels, operand.shape, strict=False):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            fits &= size in (1, sizes[label])
        if not fits:
            raise TraceError(f"'{name}' cannot multiply {' and '.join(map(repr, operands))}")
    return sizes


def _contracted(name: str, given: Sequence[Any], subscripts: Sequence[Labels], out: Labels) -> Any:
    """The product of the operands, summed over the labels that `out` lacks."""
    operands = [operand.copy() for operand in lifted(*given)]
    sizes = _sizes_of(name, operands, subscripts)
    summed = [label for label in sizes if label not in out]
    shape = [sizes[label] for label in summed]
    trace = operands[0].trace
    dtype = functools.reduce(promote_types, (operand.dtype for operand in operands))

    def factor(operand: Any, labels: Labels, fixed: dict[Any, Any]) -> Any:
        dims = list(zip(labels, operand.shape, strict=True))

        def index_of(place: dict[Any, Any]) -> list[Any]:
            return [place[label] if size == sizes[label] else 0 for label, size in dims]

        if [dim for dim in dims if dim[0] in summed] == list(zip(summed, shape, strict=True)):
            return getitem(operand, tuple(index_of(fixed | dict.fromkeys(summed, slice(None)))))

        def at(inner: Sequence[Any]) -> Scalar:
            return operand.at(index_of(fixed | dict(zip(summed, inner, strict=True))))

        return Array(trace, shape, operand.dtype, at)

    def at(index: Sequence[Any]) -> Scalar:
        fixed = dict(zip(out, index, strict=True))
        factors = map(factor, operands, subscripts, [fixed] * len(operands))
        return store(total(functools.reduce(operator.mul, factors)), dtype)

    return tensor_of(trace, [sizes[label] for label in out], dtype, remembered(at))


def _batch(rank: int) -> list[Hashable]:
    """Labels for leading dimensions, which broadcast from the last."""
    return [*range(-rank, 0)]


def _check_inner(name: str, x: Any, y: Any, dim: int) -> None:
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[dim]:
        raise TraceError(f"'{name}' cannot multiply shapes {list(x.shape)} and {list(y.shape)}")


@structural("matmul", "mm", "mv", "bmm", "dot", "vdot")
def matmul(input: Any, other: Any) -> Any:
    _check_inner("matmul", input, other, -min(other.ndim, 2))
    rows, columns = "i"[: input.ndim - 1], "j"[: other.ndim - 1]
    subscripts = [*_batch(input.ndim - 2), *rows, "k"], [*_batch(other.ndim - 2), "k", *columns]
    out = [*_batch(max(input.ndim, other.ndim) - 2), *rows, *columns]
    return _contracted("matmul", (input, other), subscripts, out)


@structural("inner")
def inner(input: Any, other: Any) -> Any:
    _check_inner("inner", input, other, -1)
    rows, columns = _batch(input.ndim - 1), range(other.ndim - 1)
    return _contracted("inner", (input, other), ([*rows, "k"], [*columns, "k"]), [*rows, *columns])


@structural("linear")
def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    _check_inner("linear", input, weight, -1)
    input, weight, bias = lifted(input, weight, bias)
    return inner(input, weight) if bias is None else inner(input, weight) + bias


@structural("outer")
def outer(input: Any, vec2: Any) -> Any:
    return _contracted("outer", (input, vec2), ("i", "j"), "ij")


@structural("linalg_vecdot")
def vecdot(x: Any, y: Any, *, dim: int = -1) -> Any:
    out = _batch(max(x.ndim, y.ndim, 1))
    del out[dim]
    return _contracted("vecdot", (x, y), (_batch(x.ndim), _batch(y.ndim)), out)


def einsum_parts(equation: str, given: Sequence[Any]) -> tuple[list[Any], list[str], str]:
    """The operands, their subscripts and the output's, with letters in place of an ellipsis."""
    operands = list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(operands):
        raise TraceError(f"the equation {equation!r} of 'einsum' has {len(operands)} operands")
    if not arrow:
        out = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    pairs = list(zip(operands, subscripts, strict=True))
    ranks = [max(x.ndim - len(own) + 3, 0) if "..." in own else 0 for x, own in pairs]
    subscripts = [
        own.replace("...", spare[:n][::-1]) for own, n in zip(subscripts, ranks, strict=True)
    ]
    out = out.replace("...", spare[: max(ranks)][::-1])
    if len(set(out)) < len(out) or not set(out) <= set("".join(subscripts)):
        raise TraceError(f"the equation {equation!r} of 'einsum' has no such output")
    return operands, subscripts, out


@structural("einsum")
def einsum(equation: str, *operands: Any) -> Any:
    return _contracted("einsum", *einsum_parts(equation, operands))


CONTRACTIONS = frozenset(
    ("matmul", "mm", "mv", "bmm", "dot", "vdot", "inner", "linear", "linalg_vecdot", "einsum")
)

"""Operations that move a traced array's elements about."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ._dtypes import promote_types
from ._indexing import getitem, lifted, position_in, squeeze, tensor_of
from ._primitives import store, where
from ._program import TraceError
from ._registry import STRUCTURAL, structural
from ._values import Array, Scalar, common_shape, element


def _sizes(given: Sequence[Any]) -> list[int]:
    sizes = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    return [*map(operator.index, sizes)]


def _from_start(index: Any, size: int) -> Any:
    return range(size)[index] if type(index) is int else position_in(range(size), index)


@structural("view", "reshape")
def reshape(input: Any, *given: Any, shape: Any = None) -> Any:
    sizes, count = _sizes(given if shape is None else shape), input.numel()
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
        sizes[sizes.index(-1)] = count // known
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise TraceError(f"'view' or 'reshape' cannot give {input!r} the shape {sizes}")
    if [n for n in sizes if n != 1] == [n for n in input.shape if n != 1]:
        return getitem(squeeze(input), tuple(None if n == 1 else slice(None) for n in sizes))
    source = input.copy()

    def at(index: Sequence[Any]) -> Scalar:
        flat: Any = 0
        for i, size in zip(index, sizes, strict=True):
            flat = flat * size + _from_start(i, size)
        inner = []
        for size in reversed(source.shape):
            inner.append(flat % size)
            flat = flat // size
        return source.at(inner[::-1])

    return Array(source.trace, sizes, source.dtype, at)


@structural("flatten")
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = list(input.shape) or [1]
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    return reshape(input, [*shape[:start], math.prod(shape[start:end]), *shape[end:]])


@structural("expand", "broadcast_to")
def expand(input: Any, *given: Any) -> Any:
    sizes = _sizes(given)
    own = [*[1] * (len(sizes) - input.ndim), *input.shape]
    sizes = [old if size == -1 else size for size, old in zip(sizes, own, strict=False)]
    if common_shape([input.shape, sizes]) != sizes:
        raise TraceError(f"'expand' cannot give {input!r} the shape {sizes}")
    source = input.copy()
    if sizes == list(source.shape):
        return source

    def at(index: Sequence[Any]) -> Scalar:
        return element(source, index).copy()

    return Array(source.trace, sizes, source.dtype, at)


structural("view_as", "reshape_as")(lambda input, other: reshape(input, other.shape))
structural("expand_as")(lambda input, other: expand(input, other.shape))


@structural("permute")
def permute(input: Any, *given: Any) -> Any:
    source, order = input.copy(), [dim % input.ndim for dim in _sizes(given)]
    if sorted(order) != list(range(source.ndim)):
        raise TraceError(f"'permute' cannot put the dimensions of {input!r} in the order {order}")
    if order == sorted(order):
        return source

    def at(index: Sequence[Any]) -> Scalar:
        return source.at([index[order.index(dim)] for dim in range(len(order))])

    return tensor_of(source.trace, [source.shape[dim] for dim in order], source.dtype, at)


@structural("transpose", "swapaxes", "swapdims")
def transpose(input: Any, dim0: int, dim1: int) -> Any:
    order = list(range(input.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(input, order)


STRUCTURAL["T"] = STRUCTURAL["t"] = lambda input: permute(input, range(input.ndim)[::-1])
STRUCTURAL["mT"] = lambda input: transpose(input, -2, -1)


@structural("narrow")
def narrow(input: Any, dim: int, start: int, length: int) -> Any:
    start = operator.index(start) + (input.shape[dim] if start < 0 else 0)
    return getitem(input, (*[slice(None)] * (dim % input.ndim), slice(start, start + length)))


@structural("split")
def split(tensor: Any, sizes: Any, dim: int = 0) -> tuple[Any, ...]:
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * -(-tensor.shape[dim] // sizes)
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(narrow(tensor, dim, start, n) for start, n in zip(starts, sizes, strict=False))


@structural("chunk")
def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    return split(input, -(-input.shape[dim] // chunks), dim)


@structural("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> Array:
    parts = [part.copy() for part in lifted(*tensors)]
    dim %= max(parts[0].ndim, 1)
    around = {(part.shape[:dim], part.shape[dim + 1 :]) for part in parts}
    if len(around) > 1 or min(part.ndim for part in parts) <= dim:
        raise TraceError(f"'cat' cannot join {parts} along dimension {dim}")
    dtype = functools.reduce(promote_types, (part.dtype for part in parts))
    *starts, count = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    pieces = [(start, part) for start, part in zip(starts, parts, strict=True) if part.shape[dim]]

    def at(index: Sequence[Any]) -> Scalar:
        which = _from_start(index[dim], count)

        def of(start: int, part: Array) -> Scalar:
            return store(part.at([*index[:dim], which - start, *index[dim + 1 :]]), dtype)

        if type(which) is int:
            return of(*[piece for piece in pieces if piece[0] <= which][-1])
        result = of(*pieces[0])
        for start, part in pieces[1:]:
            result = where(which >= start, of(start, part), result)
        return result

    ((before, after),) = around
    return Array(parts[0].trace, [*before, count, *after], dtype, at)

"""Reductions, and the searches that are made of them.

A kernel computes one number for each query and key, so a reduction is unrolled, unless it is the
`dot` of two rows of real tensors.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._conversions import to
from ._derivatives import shared_evenly, tracked
from ._dtypes import FLOAT, KINDS
from ._indexing import lifted, tensor_of
from ._primitives import constant, maximum, minimum, store, where
from ._program import unsupported
from ._registry import Function, structural
from ._values import Array, Scalar, Traced, broadcast, remembered

MAX_UNROLLED = 1024


def _fold(name: str, combine: Function, empty: Any, x: Any, dim: Any, keepdim: bool) -> Any:
    x = x.copy()
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(d % x.ndim for d in given) if x.ndim else []
    ranges = [range(x.shape[d]) for d in dims]
    count = math.prod(map(len, ranges))
    if count > MAX_UNROLLED or (count == 0 and empty is None):
        raise unsupported(f"'{name}' over {count} elements (the limit is {MAX_UNROLLED})")
    kept = [d for d in range(x.ndim) if keepdim or d not in dims]

    @remembered
    def at(index: Sequence[Any]) -> Scalar:
        values = []
        for inner in itertools.product(*ranges):
            place = dict(zip(kept, index, strict=True)) | dict(zip(dims, inner, strict=True))
            values.append(x.at([place[d] for d in range(x.ndim)]))
        operands = values
        # Pairs keep the chain of operations short.
        while len(values) > 1:
            odd = values[-1:] if len(values) % 2 else []
            values = [*map(combine, values[0::2], values[1::2]), *odd]
        if not values:
            return constant(x.trace, empty, x.dtype)
        result = values[0].copy()
        return shared_evenly(result, operands) if combine in (minimum, maximum) else result

    return tensor_of(x.trace, [1 if d in dims else x.shape[d] for d in kept], x.dtype, at)


def _stored(x: Any, dtype: torch.dtype) -> Any:
    return broadcast(store, (x, dtype), {})


def _reduction(name: str, combine: Function, empty: Any, boolean: bool = False) -> Function:
    def function(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if boolean:
            input = _stored(input, torch.bool)
        elif dtype is not None:
            input = to(input, dtype)
        elif empty is not None and KINDS[input.dtype] != FLOAT:
            input = _stored(input, torch.int64)
        if name == "sum" and not keepdim and (product := _dot_of_rows(input)) is not None:
            return product
        return _fold(name, combine, empty, input, dim, keepdim)

    return structural(name)(function)


total = _reduction("sum", operator.add, 0)
_reduction("prod", operator.mul, 1)
any_of = _reduction("any", operator.or_, False, boolean=True)
_reduction("all", operator.and_, True, boolean=True)
_reduction("amin", minimum, None)
_reduction("amax", maximum, None)


def _dot_of_rows(product: Any) -> Scalar | None:
    rows = product.factors if type(product) is Array and product.ndim == 1 else ()
    if not rows or not all(
        type(r) is Array and r.origin and r.shape == product.shape for r in rows
    ):
        return None
    trace, texts, names = product.trace, [], []
    for row in rows:
        tensor, indices = row.origin
        open_dim = next(dim for dim, index in enumerate(indices) if index is None)
        names.append(trace.capture(tensor if indices[-1] is None else tensor.movedim(open_dim, -1)))
        fixed = [index for index in indices if index is not None]
        texts.append(f"{{}}[{','.join(fixed)}]" if fixed else "{}")
    return Scalar(trace, trace.emit(f"dot({texts[0]},{texts[1]})", *names), product.dtype)


@structural("mean")
def mean(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    summed = total(input, dim, keepdim)
    return summed / (input.numel() // summed.numel())


@structural("norm", "linalg_vector_norm")
def norm(input: Any, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    order = options.pop("ord", p)
    order = 2 if order in (None, "fro") else order
    if isinstance(order, str) or order <= 0 or any(options.values()):
        raise unsupported(f"a 'norm' of order {order!r} or with a dtype")
    if order == math.inf:
        return abs(input).amax(dim, keepdim)
    if order == 1:
        return total(abs(input), dim, keepdim)
    powers = input**2 if order == 2 else broadcast(_power, (abs(input), order), {})
    return broadcast(_power, (total(powers, dim, keepdim), 1 / order), {})


def _power(x: Scalar, exponent: float) -> Scalar:
    """Unlike a root, a norm has the derivative 0 at 0."""
    result = x.sqrt() if exponent == 0.5 else x**exponent
    return where(x == 0, 0.0, result) if tracked(x) else result


@structural("linalg_norm")
def linalg_norm(input: Any, ord: Any = None, dim: Any = None, *args: Any, **options: Any) -> Any:
    rank = input.ndim if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if rank > 1 and ord not in (None, "fro"):
        raise unsupported(f"a matrix 'norm' of order {ord!r}")
    return norm(input, ord, dim, *args, **options)


def _extremum(name: str, choose: Function) -> None:
    @structural(name)
    def function(input: Any, other: Any = None) -> Any:
        if other is None:
            return _fold(name, choose, None, input, None, False)
        if not isinstance(other, (Traced, Tensor)):
            raise unsupported(f"'{name}' along a dimension (use 'a{name}')")
        return broadcast(choose, (input, other), {})


_extremum("min", minimum)
_extremum("max", maximum)


def _against_each(compare: Function, values: Any, candidates: Any) -> Any:
    """Compares each value with each candidate, along a new last dimension."""
    values, candidates = lifted(values, candidates)
    if isinstance(candidates, Traced) and candidates.ndim > 1:
        raise unsupported(f"a search in a tensor of rank {candidates.ndim}")
    return compare(values[..., None] if isinstance(values, Traced) else values, candidates)


@structural("isin")
def isin(elements: Any, test_elements: Any, *, invert: bool = False, **_: Any) -> Any:
    found = any_of(_against_each(operator.eq, elements, test_elements), -1)
    return ~found if invert else found


@structural("bucketize")
def bucketize(input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False) -> Any:
    count = total(_against_each(operator.ge if right else operator.gt, input, boundaries), -1)
    return _stored(count, torch.int32) if out_int32 else count


@structural("searchsorted")
def searchsorted(
    sorted_sequence: Any,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Any:
    return bucketize(values, sorted_sequence, out_int32=out_int32, right=right or side == "right")

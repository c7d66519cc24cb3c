"""Indexing, and the operations that come down to it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._derivatives import detach
from ._dtypes import promote_types
from ._primitives import store, where
from ._program import Trace, TraceError, unsupported
from ._registry import STRUCTURAL, Function, structural
from ._values import Array, Scalar, Traced, broadcast, index_text, lift, trace_of, view


def lifted(*values: Any) -> list[Any]:
    trace = trace_of(values)
    return [lift(trace, value) for value in values]


def tensor_of(trace: Trace, shape: Sequence[int], dtype: torch.dtype, at: Function) -> Any:
    return Array(trace, shape, dtype, at) if shape else at(())


def _expand_index(items: list[Any], rank: int) -> list[Any]:
    """One item for each dimension, and the Nones."""
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > rank:
        raise TraceError(f"{used} indices are too many for a tensor of rank {rank}")
    place = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:place], *[slice(None)] * (rank - used), *items[place + 1 :]]


@structural("getitem")
def getitem(source: Any, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    trace = trace_of((source, *items))
    if isinstance(index, list):
        raise unsupported("a list as an index")
    source = lift(trace, source)
    items = [lift(trace, item) for item in _expand_index(items, source.ndim)]
    items = [item.copy() if isinstance(item, Traced) else item for item in items]
    for item in items:
        if type(item) not in (int, slice, Scalar, Array, type(None)):
            raise unsupported(f"an index of type {type(item).__name__}")
        if type(item) is slice and any(
            isinstance(bound, Traced) for bound in (item.start, item.stop, item.step)
        ):
            raise unsupported("a slice whose bounds are traced")
    if Array in map(type, items):
        if any(item is None or type(item) is slice for item in items):
            raise unsupported("a slice beside an index tensor of rank 1 or more")
        return _index_by_arrays(source.copy(), items)
    if type(source) is Array and source.origin and all(item is not None for item in items):
        return _index_view(trace, *source.origin, items)
    return _index_lazily(source.copy(), items)


STRUCTURAL["index"] = lambda source, indices: getitem(
    source, tuple(slice(None) if index is None else index for index in indices)
)


def _index_by_arrays(source: Any, items: list[Any]) -> Array:
    def read(*elements: Scalar) -> Scalar:
        given = iter(elements)
        return source.at([next(given) if type(item) is Array else item for item in items])

    return broadcast(read, [item for item in items if type(item) is Array], {})


def _index_view(trace: Trace, tensor: Tensor, fixed: Sequence[str | None], items: list[Any]) -> Any:
    given = (item if type(item) is slice else index_text(trace, item) for item in items)
    indices = [next(given) if index is None else index for index in fixed]
    slices = [index if isinstance(index, slice) else slice(None) for index in indices]
    if any(part != slice(None) for part in slices):
        tensor = tensor[tuple(slices)]
    return view(trace, tensor, tuple(None if isinstance(i, slice) else i for i in indices))


def _index_lazily(source: Any, items: list[Any]) -> Any:
    sizes = iter(source.shape)
    steps: list[Any] = []
    for item in items:
        size = 1 if item is None else next(sizes)
        if type(item) is int and not -size <= item < size:
            raise TraceError(f"the index {item} is out of range for a dimension of size {size}")
        if type(item) is Scalar:
            index_text(source.trace, item)
        steps.append(range(size)[item] if type(item) is slice else item)
    shape = [1 if s is None else len(s) for s in steps if s is None or type(s) is range]

    def at(index: Sequence[Any]) -> Scalar:
        given = iter(index)
        inner = []
        for step in steps:
            if step is None:
                next(given)
            elif type(step) is not range:
                inner.append(step)
            elif type(i := next(given)) is int:
                inner.append(step[i])
            else:
                inner.append(position_in(step, i))
        return source.at(inner)

    return tensor_of(source.trace, shape, source.dtype, at)


def position_in(steps: range, index: Scalar) -> Any:
    """`steps[index]`. Reading a table counts from the end and checks the range, as it should."""
    return torch.arange(steps.start, steps.stop, steps.step, device=index.device)[index]


@structural("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Array:
    parts = [part.copy() for part in lifted(*tensors)]
    shape = list(parts[0].shape)
    if any(list(part.shape) != shape for part in parts):
        raise TraceError(f"'stack' takes tensors of one shape, not {parts}")
    dim %= len(shape) + 1
    trace, dtype = parts[0].trace, functools.reduce(promote_types, (p.dtype for p in parts))

    def at(index: Sequence[Any]) -> Scalar:
        which, rest = index[dim], [*index[:dim], *index[dim + 1 :]]
        if type(which) is int:
            return store(parts[which].at(rest), dtype)
        which = position_in(range(len(parts)), which)
        result = store(parts[0].at(rest), dtype)
        for i, part in enumerate(parts[1:], 1):
            result = where(which == i, part.at(rest), result)
        return store(result, dtype)

    return Array(trace, [*shape[:dim], len(parts), *shape[dim:]], dtype, at)


@structural("unbind")
def unbind(input: Any, dim: int = 0) -> tuple[Any, ...]:
    return tuple(select(input, dim, i) for i in range(input.shape[dim]))


@structural("select")
def select(input: Any, dim: int, index: Any) -> Any:
    return getitem(input, (*[slice(None)] * (dim % input.ndim), index))


@structural("embedding")
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: Any = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or input.ndim != 0:
        raise unsupported("an 'embedding' with max_norm, scale_grad_by_freq or several indices")
    row = getitem(weight, input)
    if padding_idx is None or not row.trace.differentiable:
        return row
    return broadcast(where, (input == padding_idx % len(weight), detach(row), row), {})


@structural("take")
def take(input: Any, index: Any) -> Any:
    return getitem(input if input.ndim == 1 else input.flatten(), index)


@structural("index_select")
def index_select(input: Any, dim: int, index: Any) -> Any:
    if index.numel() != 1:
        raise unsupported(f"'index_select' with {index.numel()} indices")
    return unsqueeze(select(input, dim, index.reshape(())), dim % input.ndim)


@structural("gather")
def gather(input: Any, dim: int, index: Any) -> Any:
    if input.ndim != 1 or dim not in (0, -1):
        raise unsupported(f"'gather' along dimension {dim} of a tensor of rank {input.ndim}")
    return getitem(input, index)


@structural("unsqueeze")
def unsqueeze(input: Any, dim: int) -> Any:
    return getitem(input, (*[slice(None)] * (dim % (input.ndim + 1)), None))


@structural("squeeze")
def squeeze(input: Any, dim: int | None = None) -> Any:
    dims = range(input.ndim) if dim is None else [dim % max(input.ndim, 1)]
    index = (0 if d in dims and size == 1 else slice(None) for d, size in enumerate(input.shape))
    return getitem(input, tuple(index))


@structural("Tensor.where")
def method_where(input: Any, condition: Any, other: Any) -> Any:
    """Tensor.where, whose operands come in another order than torch.where's."""
    return broadcast(where, (condition, input, other), {})

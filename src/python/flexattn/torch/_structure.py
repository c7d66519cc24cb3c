"""Operations that are not elementwise: indexing, reductions, conversions and new tensors.

A kernel computes one number for each query and key, so a reduction is unrolled, unless it is the
`dot` of two rows of real tensors.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._derivatives import detach, shared_evenly, tracked
from ._dtypes import FLOAT, KINDS, promote_types
from ._primitives import cast, constant, maximum, minimum, store, where
from ._program import Trace, TraceError, unsupported
from ._registry import STRUCTURAL, Function, structural
from ._values import Array, Scalar, Traced, broadcast, index_text, lift, remembered, trace_of, view

MAX_UNROLLED = 1024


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


@structural("to", "type", "type_as", "_to_copy", "convert_element_type")
def to(input: Any, *args: Any, **kwargs: Any) -> Any:
    """A mod runs where the attention does, so a device changes nothing."""
    dtype = input.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Traced, Tensor)):
            dtype = value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, type) or (isinstance(value, str) and "Tensor" in value):
            raise unsupported(f"a conversion to {value!r}")
    if isinstance(input, Tensor):
        return input.to(dtype)
    if dtype is input.dtype:
        return input.copy() if kwargs.get("copy") else input
    return broadcast(cast, (input, dtype), {})


for _name, _dtype in {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}.items():
    STRUCTURAL[_name] = functools.partial(to, dtype=_dtype)

structural("cpu", "cuda", "contiguous", "alias")(lambda input, *_, **__: input)
structural("clone")(lambda input, **_: input.copy())


@structural("new_full")
def new_full(like: Any, size: Sequence[int], fill_value: Any, dtype: Any = None, **_: Any) -> Any:
    trace = trace_of((like, fill_value))
    dtype = dtype or like.dtype
    value = lift(trace, fill_value)
    if type(value) is Scalar:
        value = cast(detach(value), dtype)
    elif dtype in (torch.bool, torch.float64):
        value = constant(trace, value, dtype)
    else:
        value = cast(constant(trace, value), dtype)
    return tensor_of(trace, size, dtype, lambda _: value.copy())


def _filled(name: str, number: int) -> None:
    @structural(f"new_{name}")
    def new(like: Any, *sizes: Any, size: Any = None, **options: Any) -> Any:
        if size is None:
            size = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
        return new_full(like, size, number, **options)

    structural(f"{name}_like")(lambda input, **options: full_like(input, number, **options))


@structural("full_like")
def full_like(input: Any, fill_value: Any, **options: Any) -> Any:
    return new_full(input, input.shape, fill_value, **options)


_filled("zeros", 0)
_filled("ones", 1)


@structural("new_tensor")
def new_tensor(like: Any, data: Any, dtype: Any = None, **_: Any) -> Any:
    if isinstance(data, Sequence):
        return stack([new_tensor(like, item, dtype) for item in data])
    return new_full(like, (), data, dtype)


@structural("Tensor.where")
def method_where(input: Any, condition: Any, other: Any) -> Any:
    """Tensor.where, whose operands come in another order than torch.where's."""
    return broadcast(where, (condition, input, other), {})

"""New tensors: those like a traced value, and those of data with traced values in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._conversions import to
from ._derivatives import detach
from ._indexing import stack, tensor_of
from ._primitives import cast, constant
from ._registry import Function, structural
from ._values import Scalar, Traced, lift, trace_of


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


def _holds_traced(data: Any) -> bool:
    return isinstance(data, Traced) or (
        isinstance(data, list | tuple) and any(map(_holds_traced, data))
    )


def _tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Any:
    if not isinstance(data, Traced):
        makers = (_tensor if _holds_traced(item) else torch.as_tensor for item in data)
        data = stack([make(item, dtype=dtype) for make, item in zip(makers, data, strict=True)])
    return detach(to(data, dtype))


def _as_tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **options: Any) -> Any:
    if isinstance(data, Traced):
        return to(data, dtype, copy=options.get("copy"))
    return _tensor(data, dtype)


def _full(size: Sequence[int], fill_value: Any, **options: Any) -> Any:
    # PyTorch takes the value as a Python number.
    dtype = torch.get_default_dtype() if fill_value.is_floating_point() else torch.int64
    if options.get("dtype") is None and fill_value.dtype is not torch.bool:
        options["dtype"] = dtype
    return new_full(fill_value, size, fill_value, **options)


CONSTRUCTORS: dict[Any, Function] = {
    torch.tensor: _tensor,
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    torch.full: _full,
}

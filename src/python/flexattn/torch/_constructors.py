"""PyTorch's functions that make a tensor from data, for data with traced values in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._derivatives import detach
from ._registry import Function
from ._structure import new_full, stack, to
from ._values import Traced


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

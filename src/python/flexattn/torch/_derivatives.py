"""Gives a value in a score mod the derivative that PyTorch gives it.

The library differentiates a mod's text. Where that would differ from PyTorch's rule for an
operation, the text is changed so that the derivative is PyTorch's and the value stays the same.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ._registry import structural
from ._values import Array, Scalar


def tracked(*values: Any) -> bool:
    """Whether a gradient may flow through any of the values."""
    return any(type(x) is Scalar and x.carries_gradient() for x in values)


@structural("detach", "data")
def detach(input: Any) -> Any:
    if type(input) is Scalar:
        return Scalar(input.trace, input.trace.without_gradient(input.text), input.dtype)
    source = input.copy()
    if not input.trace.differentiable:
        return source
    result = Array(input.trace, input.shape, input.dtype, lambda index: detach(source.at(index)))
    result.detached = True
    if source.origin is not None:
        result.origin = (source.origin[0].detach(), source.origin[1])
    return result


def with_gradient_of(value: Scalar, source: Scalar) -> Scalar:
    """`value`, with the derivative of `source` wherever that is finite."""
    if not tracked(source):
        return value
    fixed = detach(value)
    # Subtracting the zero keeps the sign of a zero value.
    return (fixed - (detach(source) - source)).where(source.isfinite(), fixed)


def shared_evenly(extremum: Scalar, values: Sequence[Scalar]) -> Scalar:
    """The least or largest of `values`, whose gradient all that equal it share."""
    if len(values) < 3 or not tracked(extremum):
        return extremum
    hits = [value == extremum for value in values]
    parts = [value.where(hit, 0.0) for value, hit in zip(values, hits, strict=True)]
    return with_gradient_of(extremum, torch.stack(parts).sum() / torch.stack(hits).sum())


def _ask_for_shares(shares: dict[tuple[str, bool], float]) -> None:
    x = torch.zeros((), device="cpu", requires_grad=True)
    for name in ("clamp", "clamp_min", "clamp_max", "fmin", "fmax"):
        for is_tensor in (True,) if name.startswith("f") else (True, False):
            result = getattr(torch, name)(x, x.detach() if is_tensor else 0.0)
            found = result.grad_fn(torch.ones_like(result))
            shares[name, is_tensor] = (found[0] if isinstance(found, tuple) else found).item()


# By an operation's name and whether its second operand is a tensor: the part of the gradient that
# its first operand gets at a tie. This differs between PyTorch's releases, so PyTorch is asked, on
# a thread that no mode or hook of the importer's reaches.
SHARES: dict[tuple[str, bool], float] = {}
_asking = threading.Thread(target=_ask_for_shares, args=(SHARES,))
_asking.start()
_asking.join()

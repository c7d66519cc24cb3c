"""Turns a mod written for PyTorch into a Program.

A mod runs on every call. Nothing is cached, so whatever it reads, wherever from, is current.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import _composites as _composites  # Importing these registers their operations.
from . import _structure as _structure
from ._primitives import constant
from ._program import NO_PROGRAM, Program, Trace, TraceError
from ._values import NUMBER_DTYPES, Array, Scalar, lift

Mod = Callable[..., Any]


def arguments(device: torch.device, with_score: bool) -> tuple[Scalar, ...]:
    """What a mod is called with, on a new trace."""
    trace = Trace(device)
    positions = (
        Scalar(trace, "b", torch.int64),
        Scalar(trace, "h", torch.int64),
        Scalar(trace, "q", torch.int64),
        Scalar(trace, "kv", torch.int64),
    )
    return (Scalar(trace, "score", torch.float32), *positions) if with_score else positions


def finish(trace: Trace, result: Any, with_score: bool) -> Program:
    """The program of a mod that returned `result`."""
    value = lift(trace, result)
    if type(value) in NUMBER_DTYPES:
        value = constant(trace, value)
    elif type(value) is Array and value.numel() == 1:
        value = value.at([0] * value.ndim)
    if type(value) is not Scalar:
        raise TraceError(f"a mod must return one value, not {value!r}")
    if not with_score and value.dtype is not torch.bool:
        raise TraceError(f"a mask mod must return a boolean, not {value.dtype}")
    return NO_PROGRAM if value.text == "score" else trace.program(value.text)


def trace_mod(mod: Mod | None, device: torch.device, with_score: bool) -> Program:
    if mod is None:
        return NO_PROGRAM
    values = arguments(device, with_score)
    return finish(values[0].trace, mod(*values), with_score)

"""Turns a mod written for PyTorch into a Program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _composites as _composites  # Importing these registers their operations.
from . import _structure as _structure
from ._dtypes import NUMBER_DTYPES
from ._primitives import constant
from ._program import NO_PROGRAM, Program, Trace, TraceError
from ._purity import Watcher, describe
from ._rescue import Constructors, with_traced_builtins
from ._values import Array, Scalar, add_methods, lift

Mod = Callable[..., Any]

add_methods()


def arguments(device: torch.device, with_score: bool) -> tuple[Scalar, ...]:
    """What a mod is called with, on a new trace."""
    trace = Trace(device, with_score and torch.is_grad_enabled())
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
    program = trace.program(value.text)
    return NO_PROGRAM if value.text == "score" else program


def _run_once(mod: Mod, device: torch.device, with_score: bool) -> Program:
    values = arguments(device, with_score)
    return finish(values[0].trace, mod(*values), with_score)


def _run(mod: Mod, device: torch.device, with_score: bool) -> Program:
    try:
        return _run_once(mod, device, with_score)
    except (TypeError, ValueError, RuntimeError):
        pass  # A real fault comes again below.
    with Constructors():
        return _run_once(with_traced_builtins(mod, {}), device, with_score)


# By a mod's description: its text and which inputs its tables are, or None if it must run again.
_KNOWN: dict[tuple[Any, ...], tuple[str, list[int]] | None] = {}
_CAPACITY = 1024


def trace_mod(mod: Mod | None, device: torch.device, with_score: bool) -> Program:
    """Runs the mod, unless it is sure to record what it did before."""
    if mod is None:
        return NO_PROGRAM
    description: list[Any] = [device, with_score, torch.is_grad_enabled()]
    inputs: list[Tensor] = []
    if not describe(mod, description, inputs):
        return _run(mod, device, with_score)
    key = tuple(description)
    known = _KNOWN.get(key, ())
    if known is None:
        return _run(mod, device, with_score)
    if known:
        return Program(known[0], [inputs[slot] for slot in known[1]])

    with Watcher() as watcher:
        program = _run(mod, device, with_score)
    slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}
    used = [slots.get(id(table), -1) for table in program.tables]
    if len(_KNOWN) >= _CAPACITY:
        _KNOWN.clear()
    _KNOWN[key] = None if watcher.computed or -1 in used else (program.text, used)
    return program

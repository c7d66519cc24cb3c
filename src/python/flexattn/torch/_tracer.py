"""Turns a mod written for PyTorch into a Program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _composites as _composites  # Importing these registers their operations.
from . import _structure as _structure
from ._builtins import with_traced_builtins
from ._dtypes import NUMBER_TYPES
from ._primitives import constant, position
from ._program import NO_PROGRAM, POSITIONS, Program, Trace, TraceError
from ._purity import Watcher, describe
from ._stand_ins import StandIns
from ._values import Array, Scalar, add_methods, lift

Mod = Callable[..., Any]

add_methods()


def arguments(
    mode: StandIns,
    device: torch.device,
    with_score: bool,
    learns: bool,
    names: tuple[str, ...] = POSITIONS,
) -> Any:
    """What a mod is called with, on a new trace."""
    trace = Trace(device, with_score, learns)
    values = tuple(position(trace, name) for name in names)
    return mode.wrap((Scalar(trace, "score", torch.float32), *values) if with_score else values)


def finish(mode: StandIns, argument: Tensor, result: Any, with_score: bool) -> Program:
    """The program of a mod that was given `argument`, and returned `result`."""
    trace, result = mode.result_of(result, argument)
    value = lift(trace, result)
    if type(value) in NUMBER_TYPES:
        value = constant(trace, value)
    elif type(value) is Array and value.numel() == 1:
        value = value.at([0] * value.ndim)
    if type(value) is not Scalar:
        raise TraceError(f"a mod must return one value, not {value!r}")
    if not with_score and value.dtype is not torch.bool:
        raise TraceError(f"a mask mod must return a boolean, not {value.dtype}")
    return trace.program(value.text)


def _run_once(
    mod: Mod, device: torch.device, with_score: bool, learns: bool, names: tuple[str, ...]
) -> Program:
    with StandIns() as mode:
        values = arguments(mode, device, with_score, learns, names)
        result = mod(*values)
    return finish(mode, values[0], result, with_score)


def _run(
    mod: Mod, device: torch.device, with_score: bool, learns: bool, names: tuple[str, ...]
) -> Program:
    try:
        return _run_once(mod, device, with_score, learns, names)
    except TraceError:
        pass  # A real fault comes again below.
    return _run_once(with_traced_builtins(mod, {}), device, with_score, learns, names)


# By a mod's description: its text and which inputs its tables are, or None if it must run again.
_KNOWN: dict[tuple[Any, ...], tuple[str, list[int]] | None] = {}
_CAPACITY = 1024


def trace_mod(
    mod: Mod | None,
    device: torch.device,
    with_score: bool,
    learns: bool = False,
    names: tuple[str, ...] = POSITIONS,
) -> Program:
    """Runs the mod, unless it is sure to record what it did before. The text calls the mod's
    positions by `names`."""
    if mod is None:
        return NO_PROGRAM
    description: list[Any] = [
        device,
        with_score,
        names,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
    ]
    inputs: list[Tensor] = []
    if not describe(mod, description, inputs):
        return _run(mod, device, with_score, learns, names)
    key = tuple(description)
    known = _KNOWN.get(key, ())
    if known is None:
        return _run(mod, device, with_score, learns, names)
    if known:
        return Program(known[0], [inputs[slot] for slot in known[1]])

    with Watcher() as watcher:
        program = _run(mod, device, with_score, learns, names)
    slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}
    used = [slots.get(id(table), -1) for table in program.tables]
    if len(_KNOWN) >= _CAPACITY:
        _KNOWN.clear()
    _KNOWN[key] = None if watcher.computed or -1 in used else (program.text, used)
    return program

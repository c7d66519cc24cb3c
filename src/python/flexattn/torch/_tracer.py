"""Turns a mod written for PyTorch into a Program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _activations as _activations  # Importing these registers their operations.
from . import _shapes as _shapes
from ._builtins import with_traced_builtins
from ._dtypes import NUMBER_TYPES
from ._primitives import constant, position
from ._program import NO_PROGRAM, POSITIONS, Program, Trace, TraceError
from ._purity import Watcher, describe
from ._stand_ins import StandIns
from ._values import Array, Scalar, add_methods, lift

Mod = Callable[..., Any]

add_methods()


def arguments(mode: StandIns, trace: Trace, names: tuple[str, ...] = POSITIONS) -> Any:
    """What a mod is called with, on a new trace."""
    values = tuple(position(trace, name) for name in names)
    if not trace.is_mask:
        values = (Scalar(trace, "score", torch.float32), *values)
    mode.tables.add_leaves(values)
    return mode.wrap(values)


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


def _run_once(mod: Mod, trace: Trace, names: tuple[str, ...]) -> Program:
    with StandIns() as mode:
        values = arguments(mode, trace, names)
        result = mod(*values)
    return finish(mode, values[0], result, not trace.is_mask)


def _run(mod: Mod, names: tuple[str, ...], *setting: Any) -> Program:
    """`setting` is what a Trace takes."""
    try:
        return _run_once(mod, Trace(*setting), names)
    except TraceError:
        pass  # A real fault comes again below.
    except TypeError as error:
        if "divmod()" not in str(error):
            raise
    return _run_once(with_traced_builtins(mod, {}), Trace(*setting), names)


# By a mod's description: its text and which inputs its tables are, or None if it must run again.
_KNOWN: dict[tuple[Any, ...], tuple[str, list[int]] | None] = {}
_CAPACITY = 1024


class KnownProgram(Program):
    """That of a mod which was recognised, and not run."""


def trace_mod(
    mod: Mod | None,
    device: torch.device,
    with_score: bool,
    learns: bool = False,
    names: tuple[str, ...] = POSITIONS,
    sizes: Sequence[int] | None = None,
) -> Program:
    """Runs the mod, unless it is sure to record what it did before. The text calls the mod's
    positions by `names`. With their `sizes`, parts of the mod can become tables."""
    if mod is None:
        return NO_PROGRAM
    if (described := describe(mod)) is None:
        return _run(mod, names, device, with_score, learns, sizes)
    description, inputs = described
    modes = torch.is_grad_enabled(), torch.get_default_dtype()
    key = (device, with_score, names, *modes, *description)
    known = _KNOWN.get(key, ())
    if known is None:
        return _run(mod, names, device, with_score, learns, sizes)
    if known:
        return KnownProgram(known[0], [inputs[slot] for slot in known[1]])

    with Watcher() as watcher:
        program = _run(mod, names, device, with_score, learns, sizes)
    slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}
    used = [slots.get(id(table), -1) for table in program.tables]
    if len(_KNOWN) >= _CAPACITY:
        _KNOWN.clear()
    after = describe(mod)  # The mod may have written to a list.
    is_pure = not watcher.computed and after is not None and after[0] == description
    _KNOWN[key] = None if not is_pure or -1 in used else (program.text, used)
    return program

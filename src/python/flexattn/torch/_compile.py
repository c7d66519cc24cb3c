"""Calls under torch.compile. Importing this loads Dynamo, so it waits until Dynamo is running.

Dynamo sees a mod run on tensors of rank 0, in a subgraph. It thus guards on whatever the mod
reads, and lifts its tensors and symbolic sizes into inputs. When the subgraph is later run, by the
compiler or eagerly, the mod's arguments are traced values instead: the same nodes then record a
Program, and all that reaches the compiled code is one operator.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.overrides import TorchFunctionMode

from . import _ops, _pairs, _tracer
from ._native import Problem
from ._program import NO_PROGRAM, Program, Trace
from ._stand_ins import StandIns
from ._tracer import Mod

# The mode of the subgraph that is running, or None while Dynamo records it.
_RUNNING = contextvars.ContextVar[StandIns | None]("flexattn_running_subgraph", default=None)


def _divmod(x: Any, y: Any, /) -> Any:
    """Python's, but tensors have one too. Dynamo offers no way to say so for a mod alone."""
    if isinstance(x, Tensor | int | float) and isinstance(y, Tensor | int | float):
        return x // y, x % y
    result = x.__divmod__(y) if hasattr(x, "__divmod__") else NotImplemented
    if result is NotImplemented and hasattr(y, "__rdivmod__"):
        result = y.__rdivmod__(x)
    if result is NotImplemented:
        raise TypeError("unsupported operand types for divmod()")
    return result


with contextlib.suppress(ValueError):  # Somebody else has.
    torch.compiler.substitute_in_graph(divmod, can_constant_fold_through=True)(_divmod)


def _replace_data_reads(subgraph: Any) -> None:
    """Dynamo records `x.data` as a function that takes no traced value, unlike `x.detach()`."""
    if not isinstance(subgraph, torch.fx.GraphModule):
        return
    reads = [n for n in subgraph.graph.nodes if n.target is torch._C._autograd._get_data_attr]
    for node in reads:
        node.op, node.target = "call_method", "detach"
    if reads:
        subgraph.recompile()


def _running(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    _replace_data_reads(subgraph)

    def run(*args: Any) -> Any:
        mode = StandIns()
        token = _RUNNING.set(mode)
        try:
            with mode:
                return subgraph(*args)
        finally:
            _RUNNING.reset(token)

    return run


@torch.compiler.allow_in_graph
def _arguments(device: torch.device, with_score: bool, learns: bool, sizes: Any) -> tuple[Any, ...]:
    if mode := _RUNNING.get():
        return _tracer.arguments(mode, Trace(device, with_score, learns, sizes))
    positions = tuple(torch.zeros((), dtype=torch.int64, device=device) for _ in range(4))
    if not with_score:
        return positions
    # Dynamo would drop the backward of an autograd.Function whose input needs no gradient.
    score = torch.zeros((), dtype=torch.float32, device=device, requires_grad=learns)
    return score.clone(), *positions


@torch.compiler.allow_in_graph
def _index(source: Any, index: Any) -> Any:
    if _RUNNING.get():
        return source[index]
    # PyTorch would ask for the value of an index of rank 0. For the result's shape, any will do.
    items = index if isinstance(index, tuple) else (index,)
    return source[tuple(0 if _is_position(item) else item for item in items)]


def _is_position(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype is not torch.bool


class _IndexByTensors(TorchFunctionMode):
    runs_a_mod = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:
            return _index(*args)
        return func(*args, **(kwargs or {}))


def _call_mod(mod: Mod, arguments: Sequence[Any]) -> Any:
    with _IndexByTensors():
        return mod(*arguments)


def _apply(
    mod: Mod | None, device: torch.device, sizes: Any, with_score: bool, learns: bool = False
) -> Any:
    """One of the mod's arguments, which knows the trace, and its result."""
    if mod is None:
        return None, None
    arguments = _arguments(device, with_score, learns, sizes)
    # Dynamo counts entering a mode as a side effect, which a subgraph may not otherwise have.
    result = _disable_side_effect_safety_checks_for_current_subtracer(_call_mod, mod, arguments)
    return arguments[-1], result


def _program(argument: Any, result: Any, with_score: bool) -> Program:
    mode = _RUNNING.get()
    if mode is None or argument is None:
        return NO_PROGRAM
    return _tracer.finish(mode, argument, result, with_score)


@torch.compiler.allow_in_graph
def _attend(
    query: Tensor, key: Tensor, value: Tensor, score: Any, mask: Any, rest: Any, wanted: Any
) -> tuple[Tensor, ...]:
    if not _RUNNING.get():
        # Autograd has to see which results need gradients.
        tables = [score[1]] if isinstance(score[1], Tensor) else []
        programs = Program("", tables), NO_PROGRAM
    else:
        programs = _program(score[0], score[1], True), _program(mask[0], mask[1], False)
    problem = Problem(query, key, value, *programs, *rest)
    return tuple(_pairs.in_parts(lambda part: _ops.through_operator(part, *wanted), problem))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    rest: tuple[Any, ...],
    wanted: tuple[bool, bool],
) -> tuple[Tensor, ...]:
    """`rest` is the fields of a Problem that follow its programs. `wanted` says whether the
    largest scores are, and the lse."""

    # An exported program may be given inputs that require gradients, whatever its examples were.
    learns = query.requires_grad or key.requires_grad or torch.compiler.is_exporting()

    def subgraph(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        sizes = (*query.shape[:3], key.shape[2])
        score = _apply(score_mod, query.device, sizes, True, learns)
        mask = _apply(mask_mod, query.device, sizes, False)
        return _attend(query, key, value, score, mask, rest, wanted)

    return dynamo_bypassing_wrapper(_running, subgraph, query, key, value)


@torch.compiler.allow_in_graph
def _new_handle(mask: Any, sizes: Any, block_size: Any) -> tuple[Tensor]:
    return (_ops.new_handle(_program(mask[0], mask[1], False), sizes, block_size),)


def new_handle(
    mask_mod: Mod, sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Tensor:
    def subgraph() -> tuple[Tensor]:
        return _new_handle(_apply(mask_mod, device, sizes, False), sizes, block_size)

    return dynamo_bypassing_wrapper(_running, subgraph)[0]

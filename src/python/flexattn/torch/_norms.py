"""Runs a frozen model's RMS norms in one pass, if they are written as transformers' Llama has them.

Nothing of them is frozen: each call reads the module's weight and epsilon.
"""

from __future__ import annotations

import dis
import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from flexattn import _core

from ._frozen import Swapped


def _formula(self: Any, x: Tensor) -> Any:
    """What the extension computes. A `forward` is recognized by having these very instructions."""
    given = x.dtype
    x = x.to(torch.float32)
    mean_square = x.pow(2).mean(-1, keepdim=True)
    x = x * torch.rsqrt(mean_square + self.variance_epsilon)
    return self.weight * x.to(given)


def _instructions(function: FunctionType) -> list[tuple[str, Any]]:
    """Local variables go by their numbers, so their names do not count."""
    found = dis.get_instructions(function)
    return [(i.opname, i.arg if i.opcode in dis.haslocal else repr(i.argval)) for i in found]


@functools.cache
def _is_the_formula(forward: Any) -> bool:
    return (
        type(forward) is FunctionType
        and forward.__code__.co_argcount == _formula.__code__.co_argcount
        and forward.__globals__.get("torch") is torch
        and _instructions(forward) == _instructions(_formula)  # type: ignore[arg-type]
    )


@functools.cache
def _quick_class(kind: type[nn.Module], recognized: Any) -> type:
    """It keeps the name, by which transformers and others find modules."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        if is_usual and kind.forward is recognized and type(self.variance_epsilon) is float:
            weight = self._parameters.get("weight")
            if (out := _core.rms_norm_if_plain(args[0], weight, self.variance_epsilon)) is not None:
                return out
        return kind.forward(self, *args, **kwargs)

    members = {"forward": forward, "__module__": kind.__module__}
    return type(kind.__name__, (Swapped, kind), members)


def quicken_norms(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        if _is_the_formula(kind.forward) and "weight" in module._parameters:
            module.__class__ = _quick_class(kind, kind.forward)

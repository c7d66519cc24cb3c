"""Refuses the arguments of an attention call that flexattn would otherwise have to ignore."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from flexattn._errors import UnsupportedError

# Selections of blocks of an unstated size, scaled heads, sinks for each token, and caches that
# attention is expected to update itself.
_UNSUPPORTED = ("block_indices", "head_mask", "sinks", "block_table", "cache")


@functools.cache
def _named_by_eager(kind: type) -> tuple[str, ...]:
    names: list[str] = []
    for base in kind.__mro__:
        eager = getattr(sys.modules.get(base.__module__), "eager_attention_forward", None)
        if eager is not None:
            names += inspect.signature(eager).parameters
    return tuple(names)


@torch.compiler.assume_constant_result
def _meaningful(kind: type) -> tuple[str, ...]:
    """Models pass on every keyword of their `forward`, so an unknown one is not wrong as such.
    It changes the result if the model's own eager attention takes it."""
    return _UNSUPPORTED + _named_by_eager(kind)


def check(module: torch.nn.Module, dropout: float | None, rest: dict[str, Any]) -> None:
    """`rest` has the keywords that `attention_forward` does not name."""
    if dropout:
        raise UnsupportedError(
            f"flexattn has no attention dropout, but it is {dropout}: call model.eval(), or set "
            "the attention dropout in the model's config to 0"
        )
    if rest.get("output_attentions"):
        raise UnsupportedError(
            "flexattn never forms the attention weights: for output_attentions=True, use "
            "attn_implementation='eager'"
        )
    for name in _meaningful(type(module)):
        if name in rest and rest[name] is not None and rest[name] is not False:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}` to attention, which flexattn does not "
                "implement: use attn_implementation='eager'"
            )

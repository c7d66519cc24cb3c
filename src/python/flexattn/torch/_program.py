"""What tracing a mod produces: text in the library's expression syntax, and the tensors it reads.

Text and tensors are all that a PyTorch operator can take, so the same form serves eager calls and
compiled graphs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from flexattn._errors import ExpressionError


class TraceError(ExpressionError, RuntimeError):
    """A mod does something that cannot become part of a kernel."""


def unsupported(what: str) -> TraceError:
    return TraceError(f"{what} is not supported in a mod")


class Program(NamedTuple):
    """A mod. The text calls `tables[i]` by `table_name(i)`. Empty text means no mod."""

    text: str
    tables: list[Tensor]


NO_PROGRAM = Program("", [])


def table_name(index: int) -> str:
    return f"t{index}"


class Trace:
    """The record of one run of a mod."""

    __slots__ = ("device", "large", "lines", "rebound", "tables")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[str] = []
        self.tables: list[Tensor] = []
        # The int32 values that may lie anywhere in their range: see `_primitives.fit`.
        self.large: set[str] = set()
        # The results of in-place operations on real tensors, which stay as they were.
        self.rebound: list[str] = []

    def emit(self, expression: str) -> str:
        """Records one operation, and returns the name of its result."""
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name}:={expression}")
        return name

    def capture(self, tensor: Tensor) -> str:
        for index, table in enumerate(self.tables):
            if table is tensor:
                return table_name(index)
        self.tables.append(tensor)
        return table_name(len(self.tables) - 1)

    def program(self, result: str) -> Program:
        text = f"({','.join(self.lines)},{result})[-1]" if self.lines else result
        for name in self.rebound:
            self._check_used(name, text)
        return Program(text, self.tables)

    @staticmethod
    def _check_used(name: str, text: str) -> None:
        # `total += q` rebinds the variable, whereas the effect of `total.add_(q)` would be lost.
        uses = text.split(name)[1:]
        if sum(not rest[:1].isdigit() for rest in uses) < 2:
            raise unsupported("changing a real tensor in place by a traced value")

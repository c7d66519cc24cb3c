"""What tracing a mod produces: text in the library's expression syntax, and the tensors it reads.

Text and tensors are all that a PyTorch operator can take, so the same form serves eager calls and
compiled graphs.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn._errors import ExpressionError, UnsupportedError


class TraceError(ExpressionError, RuntimeError):
    """A mod does something that cannot become part of a kernel."""


class TooLong(Exception):
    """A trace has reached its `limit`."""


def unsupported(what: str) -> TraceError:
    return TraceError(f"{what} is not supported in a mod")


class Program(NamedTuple):
    """A mod. The text calls `tables[i]` by `table_name(i)`. Empty text means no mod."""

    text: str
    tables: list[Tensor]


NO_PROGRAM = Program("", [])
POSITIONS = ("b", "h", "q", "kv")


def table_name(index: int) -> str:
    return f"t{index}"


class PairTable(NamedTuple):
    """`tables[slot]` is to hold a `_steps.Step` of both `q` and `kv`. Computing one element of that
    takes `width` elements at a time."""

    slot: int
    step: Any
    width: int


class PairProgram(Program):
    """Its text indexes the `pairs` by `pair_query` and PAIR_KEY, which `_pairs` fills in."""

    pairs: Sequence[PairTable]


PAIR_KEY = "<column>"


def pair_query(slot: int) -> str:
    return f"<row {slot}>"


_VALUE_NAME = re.compile(r"\bv\d+\b")

# Names that a program's text binds if its derivative is not the mod's, and why.
_NO_DERIVATIVE = {
    "own_backward": "it uses an autograd.Function or a custom operator whose backward cannot be "
    "traced. Write it with PyTorch's operations, and detach() for what is to have no gradient",
    "traced_without_grad": "its graph was recorded with gradients disabled",
}


def traced_without_grad(program: Program) -> Program:
    text = program.text and f"(traced_without_grad:=0,{program.text})[-1]"
    return Program(text, program.tables)


def check_derivative(program: Program) -> None:
    for name, reason in _NO_DERIVATIVE.items():
        if name in program.text:
            raise UnsupportedError(f"the score mod has no gradient: {reason}")


class Trace:
    """The record of one run of a mod. It is `differentiable` if a backward pass may follow.

    The score `learns` if it requires a gradient. A value is known by its text, a name or a literal.
    `sizes` are the bounds of the four positions, if those are known.
    """

    def __init__(
        self, device: torch.device, with_score: bool, learns: bool, sizes: Sequence[int] | None
    ) -> None:
        self.device = device
        self.sizes = sizes
        self.is_mask = not with_score
        self.differentiable = with_score and torch.is_grad_enabled()
        self.lines: list[str] = []
        self.tables: list[Tensor] = []
        # The values through which a gradient may flow, and whether one is wanted in this call.
        self.carriers: dict[str, bool] = {"score": learns} if self.differentiable else {}
        # The most that an integer's magnitude can be, where that is known: see `_primitives.fit`.
        self.magnitudes: dict[str, int] = {}
        # The symbolic sizes and floats, which promote as Python's numbers, and their exact values.
        self.numbers: dict[str, str] = {}
        self.pairs: list[PairTable] = []
        self.limit = -1  # Of the lines, or none.
        self.has_own_backward = False
        self._had_forward_derivatives = torch._C._is_fwd_grad_enabled()

    def emit(self, pattern: str, *operands: str) -> str:
        """Records one operation, and returns the name of its result."""
        if len(self.lines) == self.limit:
            raise TooLong
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name}:={pattern.format(*operands)}")
        carriers = self.carriers
        if carriers and not carriers.keys().isdisjoint(operands):
            carriers[name] = any(map(carriers.get, operands))
        return name

    def capture(self, tensor: Tensor) -> str:
        for index, table in enumerate(self.tables):
            if table is tensor:
                return table_name(index)
        name = table_name(len(self.tables))
        self.tables.append(tensor)
        if self.differentiable and tensor.is_floating_point():
            self.carriers[name] = tensor.requires_grad
        return name

    def without_gradient(self, text: str) -> str:
        """The same float, with a derivative of zero."""
        if text not in self.carriers:
            return text
        name = self.emit("stop_gradient({})", text)
        del self.carriers[name]
        return name

    def is_paused(self) -> bool:
        """Whether the mod has disabled gradients."""
        return self.differentiable and not torch.is_grad_enabled()

    def in_function(self) -> bool:
        """Whether the mod is in the `forward` of an autograd.Function. Only that, and inference
        mode, disable forward-mode derivatives."""
        return (
            self.differentiable
            and not torch._C._is_fwd_grad_enabled()
            and not torch.is_inference_mode_enabled()
            and (self._had_forward_derivatives or self.is_paused())
        )

    def note_own_backward(self) -> None:
        """The mod has run code with a backward of its own, which the text does not follow."""
        if not self.has_own_backward:
            self.has_own_backward = True
            self.lines.append("own_backward:=0")

    def program(self, result: str) -> Program:
        if result == "score" and not self.has_own_backward:
            return NO_PROGRAM
        lines = self._lines_for(result) if self.pairs else self.lines
        text = f"({','.join(lines)},{result})[-1]" if lines else result
        if not self.pairs:
            return Program(text, self.tables)
        slots = {table.slot for table in self.pairs}
        tables = [x.detach() if slot in slots else x for slot, x in enumerate(self.tables)]
        program = PairProgram(text, tables)
        program.pairs = [table for table in self.pairs if pair_query(table.slot) in text]
        return program

    def _lines_for(self, result: str) -> list[str]:
        needed, lines = {result, "own_backward"}, []
        for line in reversed(self.lines):
            if line.partition(":=")[0] in needed:
                needed.update(_VALUE_NAME.findall(line))
                lines.append(line)
        return lines[::-1]

"""What tracing a mod produces: text in the library's expression syntax, and the tensors it reads.

Text and tensors are all that a PyTorch operator can take, so the same form serves eager calls and
compiled graphs.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import torch
from torch import Tensor

from flexattn._errors import ExpressionError, UnsupportedError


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


# Names that a program's text binds if its derivative is not the mod's, and why.
_NO_DERIVATIVE = {
    "own_backward": "it uses an autograd.Function or a custom operator whose backward cannot be "
    "traced. Write it with PyTorch's operations, and detach() for what is to have no gradient",
    "traced_without_grad": "its graph was recorded with gradients disabled",
}
_NAME = re.compile(r"\b(?:score|[tv]\d+)\b")


def traced_without_grad(program: Program) -> Program:
    text = program.text and f"(traced_without_grad:=0,{program.text})[-1]"
    return Program(text, program.tables)


def check_derivative(program: Program) -> None:
    for name, reason in _NO_DERIVATIVE.items():
        if name in program.text:
            raise UnsupportedError(f"the score mod has no gradient: {reason}")


class Trace:
    """The record of one run of a mod. It is `differentiable` if a backward pass may follow."""

    __slots__ = ("_carriers", "device", "differentiable", "large", "lines", "rebound", "tables")

    def __init__(self, device: torch.device, differentiable: bool) -> None:
        self.device = device
        self.differentiable = differentiable
        # For each of the first lines, whether a gradient may flow through it.
        self._carriers: list[bool] = []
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

    def carries_gradient(self, text: str) -> bool:
        """False if the value is sure to depend on neither the score nor a float table."""
        if not self.differentiable:
            return False
        for line in self.lines[len(self._carriers) :]:
            self._carriers.append(self._names_carrier(line.partition(":=")[2]))
        return self._names_carrier(text)

    def _names_carrier(self, expression: str) -> bool:
        return any(
            name == "score"
            or (name[0] == "t" and self.tables[int(name[1:])].is_floating_point())
            or (name[0] == "v" and self._carriers[int(name[1:])])
            for name in _NAME.findall(expression)
        )

    def without_gradient(self, text: str) -> str:
        """The same float, with a derivative of zero."""
        if not self.carries_gradient(text):
            return text
        # `floor` has that derivative, and keeps a number that has been scaled to a whole one.
        root = self.emit(f"where(abs({text})<{2.0**-30},{2.0**75},{2.0**30})")
        scaled = f"floor({text}*{root}*{root})/{root}/{root}"
        name = self.emit(f"where(abs({text})<{2.0**24},{scaled},floor({text}))")
        self._carriers += (False, False)
        return name

    def made_without_grad(self, text: str) -> str:
        """What stands for a float that the mod made while gradients were disabled."""
        if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            return self.without_gradient(text)
        # Only the `forward` of an autograd.Function disables both kinds.
        self.note_own_backward(text)
        return text

    def note_own_backward(self, text: str) -> None:
        """The value comes from code with a backward of its own, which the text does not follow."""
        line = "own_backward:=0"
        if self.carries_gradient(text) and line not in self.lines:
            self.lines.append(line)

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

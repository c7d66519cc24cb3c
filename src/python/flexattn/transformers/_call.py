"""One layer's arguments, and the two ways to run them: by a plan, or by PyTorch's operator."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flexattn._attention import Plan
from flexattn._errors import InvalidArgumentError
from flexattn._options import KeyValues
from flexattn.torch import _ops
from flexattn.torch._dtypes import PLAIN_TENSORS
from flexattn.torch._native import Problem
from flexattn.torch._program import NO_PROGRAM, Program, table_name
from flexattn.torch._recording import is_recorded


class Call(NamedTuple):
    """`query`, `key` and `value` are `[batch, heads, length, dim]`. Each bias is added to the
    scores, after the soft cap."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    biases: tuple[Tensor, ...]

    def is_plain(self) -> bool:
        """Whether a plan can run it, unseen by PyTorch."""
        if torch.compiler.is_compiling() or self.biases or not self.query.is_cpu:
            return False
        gradients = torch.is_grad_enabled()
        for tensor in (self.query, self.key, self.value, self.sinks):
            if tensor is not None and (
                type(tensor) not in PLAIN_TENSORS or (gradients and tensor.requires_grad)
            ):
                return False
        return forward_ad._current_level < 0 and not is_recorded()


def fit(table: Tensor, call: Call) -> Tensor:
    """A mask or bias as a tensor of rank 4 that broadcasts to the scores. It may have more keys."""
    scores = [*call.query.shape[:3], call.key.shape[2]]
    sizes = [1] * (4 - table.dim()) + list(table.shape)
    if (
        len(sizes) > 4
        or any(sizes[dim] != 1 and sizes[dim] != scores[dim] for dim in range(3))
        or (sizes[3] != 1 and sizes[3] < scores[3])
    ):
        raise InvalidArgumentError(
            f"a mask or bias of shape {list(table.shape)} does not broadcast to the scores, "
            f"which are {scores}"
        )
    return table[(None,) * (4 - table.dim())] if table.dim() < 4 else table


def read(table: Tensor, number: int) -> str:
    """The text that reads a table from `fit`, which is its program's table `number`."""
    names = ("b", "h", "q", "kv")
    index = ["0" if table.shape[dim] == 1 else names[dim] for dim in range(4)]
    return f"{table_name(number)}[{','.join(index)}]"


def both(first: Program, text: str, tables: list[Tensor]) -> Program:
    """What `first` and `text` both show. `text` numbers its tables from `len(first.tables)`."""
    return Program(f"({first.text})&({text})" if first.text else text, [*first.tables, *tables])


def band(q: str, causal: bool, window: int | None) -> str:
    """The mask of a call that was given none, where `q` is a query's position among the keys."""
    terms = [f"({q}>=kv)"] if causal else []
    if window is not None:
        terms.append(f"({q}-kv<{window})" if causal else f"(abs({q}-kv)<{window})")
    return "&".join(terms)


def score_program(call: Call) -> Program:
    if call.softcap is None and not call.biases:
        return NO_PROGRAM
    text = "score" if call.softcap is None else f"{call.softcap}*tanh(score/{call.softcap})"
    for number, bias in enumerate(call.biases):
        text += "+" + read(bias, number)
    return Program(text, list(call.biases))


def run_operator(call: Call, mask: Program) -> Tensor:
    """Serves any call: with gradients, under torch.compile, or on a GPU."""
    tensors = (call.query, call.key, call.value)
    problem = Problem(*tensors, score_program(call), mask, [], (1, 1), call.scale, call.sinks)
    if torch.compiler.is_compiling():
        out = _ops.through_operator(problem, False)[0]
    else:
        out = _ops.run(problem, False, False)[0]
    return out.transpose(1, 2).contiguous()


class Plans:
    """The plans of one step's mask or batch: one for all the layers that are alike.

    `batch` is a RaggedBatch or None, and `options` are a Plan's keywords.
    """

    def __init__(self, batch: Any = None, **options: Any) -> None:
        self._batch = batch
        self._options = options
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def _plan(self, call: Call, query: Tensor, key: Any, value: Any) -> Plan:
        threads = torch.get_num_threads()
        kind = (query.shape, call.key.shape, call.value.shape, query.dtype, call.softcap, threads)
        plan = self._plans.get(kind)
        if plan is None:
            score_mod = score_program(call).text or None
            plan = Plan(query, key, value, score_mod=score_mod, threads=threads, **self._options)
            self._plans[kind] = plan
        return plan

    def run(self, call: Call, keys: KeyValues | None = None) -> Tensor:
        """The output of a plain call, `[batch, length, heads, dim]`. A ragged one reads `keys`."""
        query = call.query
        batch, heads, length, _ = query.shape
        out = query.new_empty((batch, length, heads, call.value.shape[3]))
        if keys is None:
            plan = self._plan(call, query, call.key, call.value)
            view = out.transpose(1, 2)
            plan.run(query, call.key, call.value, out=view, scale=call.scale, sinks=call.sinks)
        else:
            query = query[0].transpose(0, 1)
            plan = self._plan(call, query, keys, self._batch)
            plan.run(query, keys, out=out[0], scale=call.scale, sinks=call.sinks)
        return out

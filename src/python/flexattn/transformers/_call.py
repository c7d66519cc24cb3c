"""One layer's arguments, and the two ways to run them: by a plan, or by PyTorch's operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flexattn import _core, masks
from flexattn._attention import Plan
from flexattn._errors import InvalidArgumentError
from flexattn._options import KeyValues, RaggedBatch, fields_of
from flexattn.torch import _ops
from flexattn.torch._attend import dropout_of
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
    dropout: float | None

    def is_plain(self) -> bool:
        """Whether a plan can run it, unseen by PyTorch."""
        if torch.compiler.is_compiling() or self.biases or self.dropout or not self.query.is_cpu:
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
    rest: Any = (call.scale, call.sinks, *dropout_of(call.dropout, call.query))
    problem = Problem(*tensors, score_program(call), mask, [], (1, 1), *rest)
    if torch.compiler.is_compiling():
        out = _ops.through_operator(problem, False)[0]
    else:
        out = _ops.run(problem, False, False)[0]
    return out.transpose(1, 2).contiguous()


class Step:
    """Runs the plain calls of the layers that share a mask, on one plan for those that are alike.

    `sizes` are the batch and the two lengths of that mask, or None if it fits any.
    """

    def __init__(self, sizes: Sequence[int] | None, **options: Any) -> None:
        self._sizes, self._options = sizes, options
        self._by_softcap: dict[float | None, _core.StepAttention] = {}

    def run(self, call: Call) -> Any:
        """The output, `[batch, length, heads, dim]`, or None if the call is not plain after all."""
        query, key, value, scale, softcap, sinks, _, _ = call
        native = self._by_softcap.get(softcap)
        if native is None:
            options = {"score_mod": score_program(call).text or None, **self._options}
            native = _core.StepAttention(fields_of(options, None), self._sizes)
            self._by_softcap[softcap] = native
        return native.run(query, key, value, scale, sinks)


class RaggedStep:
    """The same for a step of continuous batching, which is causal."""

    def __init__(self, batch: RaggedBatch) -> None:
        self._batch = batch
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def run(self, call: Call, keys: KeyValues) -> Tensor:
        query, threads = call.query[0].transpose(0, 1), torch.get_num_threads()
        kind = (query.shape, call.key.shape, call.value.shape, query.dtype, call.softcap, threads)
        plan = self._plans.get(kind)
        if plan is None:
            mods: Any = {"score_mod": score_program(call).text or None, "mask_mod": masks.causal()}
            plan = self._plans[kind] = Plan(query, keys, self._batch, threads=threads, **mods)
        out = query.new_empty((1, *query.shape[:2], call.value.shape[3]))
        plan.run(query, keys, out=out[0], scale=call.scale, sinks=call.sinks)
        return out

"""What torch.vmap and FlopCounterMode make of the operators."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree, flop_counter

from flexattn._errors import InvalidArgumentError, UnsupportedError

from ._handles import Owner, make_handle
from ._ops import LIBRARY, PROBLEM_OPERANDS, problem_of
from ._tabulate import where_used

_OPERATORS = torch.ops.flexattn
_READS_THE_BATCH = re.compile(r"\bb\b")


def _one_by_one(operator: Any, count: int, dims: Sequence[Any], operands: Sequence[Any]) -> Any:
    def of(operand: Any, dim: Any, index: int) -> Any:
        if isinstance(operand, list | tuple) and dim is not None:
            return [of(*pair, index) for pair in zip(operand, dim, strict=True)]
        return operand if dim is None else operand.select(dim, index)

    if count == 0:
        raise InvalidArgumentError("torch.vmap of this attention call needs at least one entry")
    results = [operator(*of(operands, dims, index)) for index in range(count)]
    return _pytree.tree_map(lambda *parts: torch.stack(parts), *results)


def _as_one_batch(operator: Any, count: int, dims: Sequence[Any], operands: Sequence[Any]) -> Any:
    moved = [
        operand.movedim(dim, 0) if type(dim) is int else operand
        for operand, dim in zip(operands, dims, strict=True)
    ]
    batch = moved[0].shape[1]
    flat = [x.flatten(0, 1) if type(dim) is int else x for x, dim in zip(moved, dims, strict=True)]
    # The largest scores are an empty vector unless they were asked for.
    return _pytree.tree_map(
        lambda x: x.unflatten(0, (count, batch)) if x.dim() > 1 else x.expand(count, 0),
        operator(*flat),
    )


def _fits_one_batch(dims: Sequence[Any], operands: Sequence[Any], own: int) -> bool:
    """Whether the call cannot tell the mapped entries from those of its batch. `own` operands
    follow the problem's."""
    end = PROBLEM_OPERANDS + own
    problem, rest = problem_of(operands, own), range(PROBLEM_OPERANDS, end)
    batched = [place for place in (0, 1, 2, *rest) if isinstance(operands[place], Tensor)]
    others = [dim for place, dim in enumerate(dims) if place not in batched]
    wanted = [operands[place] for place in rest if isinstance(operands[place], list)]
    return (
        all(dims[place] is not None for place in batched)
        and len({operands[i].movedim(dims[i], 0).shape[1] for i in batched}) == 1
        and all(dim is None for dim in _pytree.tree_leaves(others))
        and all(index < 3 for indices in wanted for index in indices)
        and not (problem.dropout or problem.blocks)
        and not _READS_THE_BATCH.search(f"{problem.score.text} {problem.mask.text}")
    )


def _register_vmap(operator: Any, own: int) -> None:
    def rule(info: Any, dims: Sequence[Any], *operands: Any) -> tuple[Any, Any]:
        run = _as_one_batch if _fits_one_batch(dims, operands, own) else _one_by_one
        results = run(operator, info.batch_size, dims, operands)
        return results, _pytree.tree_map(lambda _: 0, results)

    torch.library.register_vmap(operator, rule, lib=LIBRARY)


_register_vmap(_OPERATORS.attention.default, 1)
_register_vmap(_OPERATORS.attention_output.default, 0)
_register_vmap(_OPERATORS.attention_backward.default, 5)
# A mask follows its mod, so each entry's call finds its own blocks.
torch.library.register_vmap(
    _OPERATORS.new_handle.default, lambda *_: (make_handle(Owner(None)), None), lib=LIBRARY
)


def _map_where_used(info: Any, dims: Sequence[Any], *operands: Any) -> tuple[Any, Any]:
    """An exported graph has the levels of a table's own vmap as constants. One that is mapped again
    takes the entries for positions, and its table for the same in each."""
    if all(dim is None for dim in dims[0]):
        raise UnsupportedError(
            "torch.vmap cannot map the tensors of a table in an exported score mod: call "
            "run_decompositions() on the program first"
        )
    return _one_by_one(where_used, info.batch_size, dims, operands), [0] * len(operands[0])


torch.library.register_vmap(where_used, _map_where_used, lib=LIBRARY)


def _flops(query: Sequence[int], value: Sequence[int], with_keys: int, with_values: int) -> int:
    """Of so many products over each head size. As in PyTorch, hidden pairs count too."""
    pairs = query[0] * query[1] * query[2] * value[2]
    return 2 * pairs * (with_keys * query[3] + with_values * value[3])


flop_counter.register_flop_formula([_OPERATORS.attention, _OPERATORS.attention_output])(
    lambda query, key, value, *_, **__: _flops(query, value, 1, 1)
)
flop_counter.register_flop_formula(_OPERATORS.attention_backward)(
    lambda query, key, value, *_, **__: _flops(query, value, 3, 2)
)

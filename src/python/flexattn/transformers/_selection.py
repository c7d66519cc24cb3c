"""Sparse attention, for models whose indexer passes each query's keys as `indices`."""

from __future__ import annotations

import torch
from torch import Tensor

from flexattn import _core
from flexattn._attention import attention
from flexattn._errors import InvalidArgumentError
from flexattn._mods import ScoreMod
from flexattn.torch._program import table_name

from ._call import Call, score_program


def fit(indices: Tensor, call: Call) -> Tensor:
    """As `[batch, heads, q_len, n]`, whose heads are the queries', the keys' or one."""
    batch, heads, q_len, _ = call.query.shape
    selected = indices.unsqueeze(1) if indices.dim() == 3 else indices
    if (
        selected.dim() != 4
        or selected.is_floating_point()
        or selected.dtype is torch.bool
        or (selected.shape[0], selected.shape[2]) != (batch, q_len)
        or selected.shape[1] not in (1, call.key.shape[1], heads)
    ):
        raise InvalidArgumentError(
            f"`indices` must be integers of shape [{batch}, {q_len}, n], with or without heads "
            f"after the batch, but is {indices.dtype} of shape {list(indices.shape)}"
        )
    # In transformers' own masks, any index that names no key is none.
    return selected.long().where((selected >= 0) & (selected < call.key.shape[2]), -1)


def can_attend(call: Call) -> bool:
    """Whether only the selected keys need be read, as no gradient or graph is wanted."""
    return all(
        call._replace(sinks=tensor, biases=()).is_plain() for tensor in (call.sinks, *call.biases)
    )


def attend(call: Call, selected: Tensor) -> Tensor:
    """The output, `[batch, length, heads, dim]`."""
    program = score_program(call)
    tables = [_core.Captured(table, table_name(i)) for i, table in enumerate(program.tables)]
    batch, heads, length, _ = call.query.shape
    out = call.query.new_empty((batch, length, heads, call.value.shape[3]))
    attention(
        call.query,
        call.key,
        call.value,
        out=out.transpose(1, 2),
        score_mod=ScoreMod(_core.ScoreMod.parse_pytorch(program.text, tables))
        if program.text
        else None,
        scale=call.scale,
        sinks=call.sinks,
        selected=selected,
    )
    return out


def as_bias(call: Call, selected: Tensor) -> Call:
    """The call with a bias that hides the other keys, which PyTorch's operator can run."""
    kv_len = call.key.shape[2]
    bias = call.query.new_full((*selected.shape[:3], kv_len + 1), -torch.inf)
    bias = bias.scatter(3, selected.where(selected != -1, kv_len), 0)[..., :kv_len]
    if selected.shape[1] > 1:
        bias = bias.repeat_interleave(call.query.shape[1] // selected.shape[1], dim=1)
    return call._replace(biases=(*call.biases, bias))

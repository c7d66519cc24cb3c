"""Turns programs into the library's mods, and remembers the recent ones.

A mod holds its text and views of its tables' memory, and no value. It can therefore serve again
whenever the text is the same and the tables describe the same memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import _core
from flexattn._errors import ModFaultError
from flexattn._memory import check_memory

from ._program import Program, table_name

_CAPACITY = 256
# By kind, text and the tables' identities: their layouts, the mod, and what ends the entry.
_RECENT: dict[tuple[Any, ...], tuple[list[Any], Any, list[Any]]] = {}


def parse(kind: Any, text: str, tables: Sequence[Tensor], device: torch.device) -> Any:
    """A `_core.MaskMod` or `_core.ScoreMod` for use on `device`."""
    key = (kind, text, device, *map(id, tables))
    readable = [t.resolve_neg() for t in tables]
    for table in readable:
        check_memory(table)
    layouts = [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in readable]
    entry = _RECENT.get(key)
    if entry is not None and entry[0] == layouts:
        return entry[1]

    # A GPU reads tables on the host too, but the host needs copies of those on a GPU.
    placed = [t.cpu() for t in readable] if device.type == "cpu" else readable
    # A detached view leaves the table free to die, which ends the entry and frees its memory.
    captures = [_core.Captured(t.detach(), table_name(i)) for i, t in enumerate(placed)]
    mod = kind.parse_pytorch(text, captures)
    if all(copy is table for copy, table in zip(placed, tables, strict=True)):
        if len(_RECENT) >= _CAPACITY:
            _RECENT.clear()
        forget = _RECENT.pop
        _RECENT[key] = layouts, mod, [weakref.ref(t, lambda _: forget(key, None)) for t in tables]
    return mod


def explain(error: ModFaultError, **programs: Program) -> ModFaultError:
    """Says which tensors the generated names in a fault's message stand for."""
    notes = [
        f"{table_name(index)} of the {role} mod is a {table.dtype} of shape {list(table.shape)}"
        for role, program in programs.items()
        for index, table in enumerate(program.tables)
    ]
    return ModFaultError(f"{error} ({'; '.join(notes)})" if notes else str(error))

"""Turns programs into the library's mods, and remembers the recent ones.

A mod has its text, and borrows its tables' memory. It can therefore serve again whenever the text
is the same and the tables describe the same memory. Only storages are remembered, and weakly, since
torch.utils.swap_tensors refuses a tensor that has a weak reference.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import _core
from flexattn._errors import ModFaultError
from flexattn._memory import check_memory

from ._program import Program, table_name

_CAPACITY = 256
# By kind, text, device and the tables' places: the mod, and what ends the entry with a storage.
_RECENT: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def _places(tables: Sequence[Tensor], held: list[Any]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        held.append(storage := table.untyped_storage())
        yield id(storage), table.data_ptr(), table.shape, table.stride(), table.dtype


def parse(
    kind: Any, text: str, tables: Sequence[Tensor], device: torch.device, held: list[Any]
) -> Any:
    """A `_core.MaskMod` or `_core.ScoreMod` for use on `device`. It is valid for as long as the
    storages are that this adds to `held`, even if another thread gives a table other memory."""
    tables = [table.resolve_neg() for table in tables]
    for table in tables:
        check_memory(table)
    if (entry := _RECENT.get((kind, text, device, *_places(tables, held)))) is not None:
        return entry[0]
    # A GPU reads tables on the host too, but the host needs copies of those on a GPU.
    aliases = [(t.cpu() if device.type == "cpu" else t).detach() for t in tables]
    key, names = (kind, text, device, *_places(aliases, held)), map(table_name, range(len(tables)))
    captures = [
        _core.Captured(_core.Tensor(alias, name).borrowed(), name)
        for alias, name in zip(aliases, names, strict=True)
    ]
    mod = kind.parse_pytorch(text, captures)
    if len(_RECENT) >= _CAPACITY:
        _RECENT.clear()
    forget = _RECENT.pop
    ends = [weakref.ref(alias.untyped_storage(), lambda _: forget(key, None)) for alias in aliases]
    _RECENT[key] = mod, ends
    return mod


def explain(error: ModFaultError, **programs: Program) -> ModFaultError:
    """Says which tensors the generated names in a fault's message stand for."""
    notes = [
        f"{table_name(index)} of the {role} mod is a {table.dtype} of shape {list(table.shape)}"
        for role, program in programs.items()
        for index, table in enumerate(program.tables)
    ]
    return ModFaultError(f"{error} ({'; '.join(notes)})" if notes else str(error))

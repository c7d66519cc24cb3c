"""Which names a function's code uses, and how."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")


class Names(NamedTuple):
    """Each includes those of the functions that are defined in the code."""

    used: frozenset[str]
    """The globals and attributes that it may look up."""
    assigned: frozenset[str]
    """The globals and the variables of enclosing functions that it may assign."""
    uncalled: frozenset[str]
    """The globals of which it may do more than call them. Python 3.10 does not tell."""


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    assigned, uncalled = set(), set()
    for step in dis.get_instructions(code):
        if step.opname in _STORES:
            assigned.add(step.argval)
        elif step.opname == "LOAD_GLOBAL" and "NULL" not in step.argrepr:
            uncalled.add(step.argval)
    inner = [names_in(const) for const in code.co_consts if isinstance(const, CodeType)]
    return Names(
        frozenset(code.co_names).union(*(names.used for names in inner)),
        frozenset(assigned.union(*(names.assigned for names in inner))) - set(code.co_cellvars),
        frozenset(uncalled).union(*(names.uncalled for names in inner)),
    )

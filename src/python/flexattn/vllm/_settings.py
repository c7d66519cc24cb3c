"""What the user sets in the environment."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import TypeVar

from flexattn import _core
from flexattn._errors import Error, InvalidArgumentError, UnsupportedError
from flexattn._mods import MaskMod, ScoreMod, leaves

_Mod = TypeVar("_Mod", MaskMod, ScoreMod)
_SCORE, _MASK = "FLEXATTN_SCORE_MOD", "FLEXATTN_MASK_MOD"


def _reads(mod: _Mod, leaf: str) -> bool:
    first = 0 if isinstance(mod, ScoreMod) else 1
    plain, fixed = leaves()[first:], leaves()._replace(**{leaf: 0})[first:]  # type: ignore[arg-type]
    return str(type(mod)(mod(*plain))) != str(type(mod)(mod(*fixed)))


def _parse(kind: type[_Mod], variable: str) -> _Mod | None:
    text = os.environ.get(variable)
    try:
        return kind(text) if text else None
    except Error as error:
        error.args = (f"{variable}: {error}",)
        raise


@dataclass(frozen=True)
class Settings:
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    products: str

    def refuse_reading(self, names: tuple[str, ...], reason: str) -> None:
        for variable, mod in ((_SCORE, self.score_mod), (_MASK, self.mask_mod)):
            for name in names:
                if mod is not None and _reads(mod, name):  # type: ignore[type-var]
                    raise UnsupportedError(f"{variable} reads {name}, but {reason}")


@functools.cache
def settings() -> Settings:
    _core.system_info()  # It checks the library's own variables.
    products = os.environ.get("FLEXATTN_PRODUCTS") or "exact"
    if products not in ("exact", "bf16", "int8"):
        raise InvalidArgumentError(
            f"FLEXATTN_PRODUCTS is {products!r}, but must be exact, bf16 or int8"
        )
    found = Settings(_parse(ScoreMod, _SCORE), _parse(MaskMod, _MASK), products)
    found.refuse_reading(("b",), "a request's place in vLLM's batch changes from step to step")
    return found

"""Safetensors files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

from flexattn import _core
from flexattn._arrays import ArrayLike, Tensor
from flexattn._errors import InvalidArgumentError

Path: TypeAlias = str | bytes | os.PathLike[str]


class SafetensorsFile(Mapping[str, Tensor]):
    """An open file. Only its header is in memory: each lookup reads a tensor into new memory."""

    def __init__(self, path: Path) -> None:
        self._handle = _core.SafetensorsFile.open(os.fsencode(path))
        self._names = dict.fromkeys(self._handle.names())

    @property
    def metadata(self) -> dict[str, str]:
        return self._handle.metadata()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return Tensor(self._handle.read(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def load_safetensors(path: Path, framework: Literal["numpy", "torch"] = "numpy") -> dict[str, Any]:
    """All of a file's tensors, as arrays of `framework`."""
    if framework not in ("numpy", "torch"):
        raise InvalidArgumentError(f"framework is {framework!r}, which is not 'numpy' or 'torch'")
    return {name: getattr(tensor, framework)() for name, tensor in SafetensorsFile(path).items()}


def save_safetensors(
    path: Path, arrays: Mapping[str, ArrayLike], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes host arrays of any strides. A failure leaves `path` as it was."""
    tensors = {name: _core.Tensor(array) for name, array in arrays.items()}
    _core.save_safetensors(os.fsencode(path), tensors, dict(metadata or {}))

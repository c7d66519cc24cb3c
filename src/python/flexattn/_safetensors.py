"""Safetensors files."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from flexattn import _core
from flexattn._arrays import ArrayLike, Tensor
from flexattn._errors import InvalidArgumentError

Path: TypeAlias = str | bytes | os.PathLike[str]

# What NumPy, ml_dtypes and PyTorch call the format's dtypes that the library lacks.
_FOREIGN_DTYPES = {
    "U64": "uint64",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


@dataclass(frozen=True, eq=False)
class RawTensor:
    """A file's tensor as it is stored."""

    dtype: str
    """As the file spells it, such as "F4"."""
    shape: tuple[int, ...]
    """As the file's header has it."""
    data: Tensor
    """Its bytes, as u8."""


class SafetensorsFile(Mapping[str, Tensor]):
    """An open file, or all the shards of a checkpoint's index or folder. Only the headers are in
    memory: each lookup reads a tensor into new memory."""

    def __init__(self, path: Path) -> None:
        self._handle = _core.SafetensorsFile.open(os.fsencode(path))
        self._names = dict.fromkeys(self._handle.names())

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that the header holds beside the tensors."""
        return self._handle.metadata()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return Tensor(self._handle.read(name))

    def raw(self, name: str) -> RawTensor:
        """Reads a tensor of any dtype and rank."""
        if name not in self._names:
            raise KeyError(name)
        dtype, shape, _ = self._handle.describe(name)
        return RawTensor(dtype, tuple(shape), Tensor(self._handle.read_bytes(name)))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _viewed_by(framework: str, raw: RawTensor) -> Any:
    """`raw` as an array, or as it is if the framework has no such dtype."""
    name = _FOREIGN_DTYPES.get(raw.dtype)
    if name is None:
        return raw
    package = "ml_dtypes" if framework == "numpy" and name.startswith("float8") else framework
    try:
        dtype = getattr(importlib.import_module(package), name)
        return getattr(raw.data, framework)().view(dtype).reshape(raw.shape)
    except (ImportError, AttributeError, ValueError, RuntimeError):
        return raw


def load_safetensors(path: Path, framework: Literal["numpy", "torch"] = "numpy") -> dict[str, Any]:
    """All the tensors of a file, or of a checkpoint's index or folder, as arrays of `framework`.
    One that can be no such array is a RawTensor."""
    if framework not in ("numpy", "torch"):
        raise InvalidArgumentError(f"framework is {framework!r}, which is not 'numpy' or 'torch'")
    file = SafetensorsFile(path)

    def load(name: str) -> Any:
        _, _, readable = file._handle.describe(name)
        if readable:
            return getattr(file[name], framework)()
        return _viewed_by(framework, file.raw(name))

    return {name: load(name) for name in file}


def save_safetensors(
    path: Path, arrays: Mapping[str, ArrayLike], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes host arrays of any strides. A failure or a signal leaves `path` as it was."""
    tensors = {name: _core.Tensor(array) for name, array in arrays.items()}
    _core.save_safetensors(os.fsencode(path), tensors, dict(metadata or {}))

"""The exceptions that stand for the library's error codes."""

from __future__ import annotations

import enum
from typing import ClassVar


class ErrorCode(enum.IntEnum):
    """The kind of a failure. The numbers are those of the C and C++ interfaces.

    Each has an exception of the like name: `INVALID_ARGUMENT`, `MOD_FAULT`, `OUT_OF_MEMORY`,
    `UNSUPPORTED` and `CACHE_FULL`. `BAD_EXPRESSION` is an ExpressionError, `LIMIT_EXCEEDED` a
    LimitError, `BAD_FILE` a FileError, and `DEVICE_FAILURE` a DeviceError.
    """

    INVALID_ARGUMENT = 1
    BAD_EXPRESSION = 2
    MOD_FAULT = 3
    LIMIT_EXCEEDED = 4
    OUT_OF_MEMORY = 5
    UNSUPPORTED = 6
    BAD_FILE = 7
    CACHE_FULL = 8
    DEVICE_FAILURE = 9


class Error(Exception):
    """The base of the library's exceptions. The library stays usable after any of them."""

    code: ClassVar[ErrorCode]
    """The kind of failure."""


class InvalidArgumentError(Error, ValueError):
    """A shape, dtype, length, index or option is wrong."""

    code = ErrorCode.INVALID_ARGUMENT


class ExpressionError(Error):
    """A mod does not parse or cannot be traced, or its types do not fit."""

    code = ErrorCode.BAD_EXPRESSION


class ModFaultError(Error):
    """A mod used an out-of-range table read or a zero integer divisor."""

    code = ErrorCode.MOD_FAULT


class LimitError(Error, ValueError):
    """The input is past a documented limit."""

    code = ErrorCode.LIMIT_EXCEEDED


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""

    code = ErrorCode.OUT_OF_MEMORY


class UnsupportedError(Error, NotImplementedError):
    """No backend, or not the requested one, can do this."""

    code = ErrorCode.UNSUPPORTED


class FileError(Error, OSError):
    """A file cannot be read or written, or its content is inconsistent."""

    code = ErrorCode.BAD_FILE


class CacheFullError(Error):
    """A KvCache has too few free pages."""

    code = ErrorCode.CACHE_FULL


class DeviceError(Error):
    """The GPU's driver or compiler reported an error."""

    code = ErrorCode.DEVICE_FAILURE


# The extension looks its exceptions up here.
BY_CODE = {int(kind.code): kind for kind in Error.__subclasses__()}

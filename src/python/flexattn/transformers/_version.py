"""Refuses, when it is imported, a version of transformers whose interfaces are built otherwise."""

import transformers

# pyproject.toml states the same range.
_OLDEST, _NEWEST = (5, 24), (5, 27)

if not _OLDEST <= tuple(map(int, transformers.__version__.split(".")[:2])) <= _NEWEST:
    raise ImportError(
        "flexattn.transformers works with transformers {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
        + f", but {transformers.__version__} is installed"
    )

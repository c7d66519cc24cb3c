"""Tells when PyTorch records operators in place of running them, and steps out of that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes


def is_recorded() -> bool:
    """Whether something watches PyTorch's operators, and would miss a direct call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For making tensors that outlast a call: they are real and ordinary, whatever mode is on."""
    with (
        _disable_current_modes() if is_recorded() else contextlib.nullcontext(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        yield

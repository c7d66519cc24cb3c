"""Tells when PyTorch records operators in place of running them, and steps out of that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes


def is_recorded() -> bool:
    """Whether something watches PyTorch's operators, and would miss a direct call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def records_only_operators() -> bool:
    """Whether a graph is being made that would lose the backward of an autograd.Function, as those
    of torch.export and make_fx do. The compiler traces that too."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_func_grad() -> bool:
    """Whether torch.func's grad or vjp is running, which an operator's autograd cannot serve."""
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Grad for level in levels)


def legacy_vmap_level() -> int:
    """That of the older vmap which is running, as under `is_grads_batched`."""
    level: int = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    return level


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

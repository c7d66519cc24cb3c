"""What a call of a torch.nn.Module runs besides the forward of its class."""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as every_module


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def runs_only_forward(module: nn.Module) -> bool:
    return not (
        has_hooks(module)
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )

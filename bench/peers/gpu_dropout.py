"""The weights that dropout keeps, by the hash of src/plan/dropout.h, for checking results."""

from typing import Any

import torch

SEED = 1
WORD = 2**32 - 1


def _signed(constant: int) -> int:
    return constant - 2**64 if constant >= 2**63 else constant


def _shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    """As an unsigned integer is shifted."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _mix(state: torch.Tensor, count: Any) -> torch.Tensor:
    state = state + (torch.as_tensor(count, device=state.device) + 1) * _signed(0x9E3779B97F4A7C15)
    state = (state ^ _shifted(state, 30)) * _signed(0xBF58476D1CE4E5B9)
    state = (state ^ _shifted(state, 27)) * _signed(0x94D049BB133111EB)
    return state ^ _shifted(state, 31)


def factors(chance: float, b: Any, h: Any, q: Any, kv: torch.Tensor) -> torch.Tensor:
    """What each weight is multiplied by. The positions broadcast."""
    salt = seed = torch.tensor(SEED, device=kv.device)
    for count in (0, b, h, q):
        salt = _mix(salt, count)
    state = _mix(seed, 1)
    x = (state + kv * 0x9E3779B9) & WORD
    x = (x ^ x >> 16) * 0x7FEB352D & WORD
    x = (x ^ x >> 15 ^ _shifted(state, 32)) * 0x846CA68B & WORD
    numbers = ((salt | 1) * (x ^ x >> 16) + _shifted(salt, 32)) & WORD
    return (numbers >= int(chance * 2**32)).double() / (1 - chance)

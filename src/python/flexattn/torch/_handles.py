"""Handles: small tensors that stand for the blocks of a mask, so that a graph can take those.

A handle holds a random number, which names its Owner in this process, and a digest of the index
tensors that were made from those blocks.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn import _core

from ._selection import Blocks

HOST = torch.device("cpu")
NO_DIGEST = (0, 0)
HANDLE_SIZE = 1 + len(NO_DIGEST)


class Fit(NamedTuple):
    """The blocks of one mod, for calls of one size, while its tables hold `values`."""

    key: tuple[Any, ...]
    values: list[Tensor]
    blocks: Blocks


class Owner:
    """`made` is what the mask was made with. If it is `pinned`, calls use it whatever the mod says.
    Until someone asks for it, there may only be the function `make`.
    `fits` serve the other calls, the newest first."""

    def __init__(self, made: Any, pinned: bool = False) -> None:
        self.made = made
        self.make: Callable[[], _core.BlockMask] | None = None
        self.pinned = pinned
        self.fits: Sequence[Fit] = ()
        self.number = secrets.randbits(63)


_OWNERS: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def _keep(handle: Tensor, owner: Owner) -> None:
    # Unlike a tensor's attributes, those of its storage are shared by views, and never pickled.
    handle.untyped_storage().flexattn_owner = _OWNERS[owner.number] = owner


def make_handle(owner: Owner, digest: Sequence[int] = NO_DIGEST) -> Tensor:
    """A tensor that stands for `owner` and keeps it alive."""
    with torch.inference_mode(False):  # A backward pass may have to save it.
        handle = torch.tensor([owner.number, *digest], device=HOST)
    _keep(handle, owner)
    return handle


def read_handle(handle: Tensor) -> tuple[Owner, tuple[int, ...]]:
    """Its owner, which is a new one if the handle has been saved and loaded, and its digest."""
    number, *digest = handle.tolist()
    owner = _OWNERS.get(number)
    if owner is None:
        owner = Owner(None)
        owner.number = number
        _keep(handle, owner)
    return owner, tuple(digest)

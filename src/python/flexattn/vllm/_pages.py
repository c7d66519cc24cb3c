"""A layer's part of vLLM's cache, as flexattn's pages."""

from __future__ import annotations

from typing import Any

import torch

from flexattn import _core
from flexattn._errors import UnsupportedError

_PLAIN, _FP8 = ("auto", "bfloat16", "float16"), ("fp8", "fp8_e4m3")


def check_cache_dtype(name: str) -> None:
    if name not in _PLAIN + _FP8:
        raise UnsupportedError(
            f"flexattn has no KV cache of type {name}: use one of {', '.join(_PLAIN + _FP8)}"
        )


class Pages:
    """Keeps the views, since making them costs as much as a short request's attention."""

    def __init__(self, qk_dim: int) -> None:
        self._qk_dim = qk_dim
        self._made_for: tuple[object, ...] = ()
        self._views: dict[str, Any] = {}

    def of(self, cache: torch.Tensor, k_scale: float, v_scale: float) -> dict[str, Any]:
        """The fields of KeyValues for `[blocks, kv_heads, block_size, qk_dim + v_dim]`. A head's
        block holds its keys and then its values."""
        # The views keep the memory, so no other cache can come to have its address.
        wanted = cache.data_ptr(), cache.shape, k_scale, v_scale
        if wanted != self._made_for:
            rows = cache.shape[:3]
            fields = {}
            if cache.element_size() == 1:
                cache = cache.view(torch.float8_e4m3fn)
                for name, scale in (("k_scales", k_scale), ("v_scales", v_scale)):
                    fields[name] = torch.tensor(scale, dtype=torch.float32).expand(rows)
            blocks, key_elements = cache.view(*rows[:2], -1), rows[2] * self._qk_dim
            fields["k"] = blocks[..., :key_elements].view(*rows, -1)
            fields["v"] = blocks[..., key_elements:].view(*rows, -1)
            self._views = {name: _core.Tensor(view) for name, view in fields.items()}
            self._made_for = wanted
        return self._views

    def of_latent(self, cache: torch.Tensor, v_dim: int) -> dict[str, Any]:
        """The same for `[blocks, block_size, qk_dim]`, whose rows start with the values."""
        wanted = cache.data_ptr(), cache.shape
        if wanted != self._made_for:
            keys = cache.unsqueeze(1)
            self._views = {"k": _core.Tensor(keys), "v": _core.Tensor(keys[..., :v_dim])}
            self._made_for = wanted
        return self._views

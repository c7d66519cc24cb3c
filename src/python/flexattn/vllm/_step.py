"""One step of the server as a ragged batch, planned once for all layers that are alike.

Layers call the extension directly: vLLM runs without autograd, and a decode step is short enough
for the public wrappers to show.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flexattn import _core, scores
from flexattn._expr import Captured, Expr
from flexattn._mods import MaskMod, ScoreMod, leaves
from flexattn.vllm._settings import settings

_, _B, _H, _Q, _KV = leaves()


@dataclass(frozen=True)
class Variant:
    """All that layers must have in common to share a plan."""

    heads: int
    window: int | None = None
    soft_cap: float | None = None
    slopes: tuple[float, ...] | None = None
    first_head: int = 0
    """The model's number for this process's first head, which a user's mod sees."""


def _mask_mod(variant: Variant, visible: Expr | None) -> _core.MaskMod | None:
    if (own := settings().mask_mod) is not None:
        allowed = own(_B, _H + variant.first_head, _Q, _KV)
        visible = allowed if visible is None else visible & allowed
    return None if visible is None else MaskMod(visible)._handle


@functools.cache
def _options(variant: Variant, causal: bool) -> dict[str, Any]:
    plain = score = leaves().score
    if variant.soft_cap:
        score = scores.softcap(variant.soft_cap)(score, _B, _H, _Q, _KV)
    if variant.slopes is not None:
        slopes = Captured(torch.tensor(variant.slopes, dtype=torch.float32), "slopes")
        score = score + slopes[_H] * (_KV - _Q if causal else -abs(_KV - _Q))
    if (own := settings().score_mod) is not None:
        score = own(score, _B, _H + variant.first_head, _Q, _KV)

    # The batch's window hides earlier keys only.
    ahead = 1 if causal else variant.window
    return {
        "score_mod": None if score is plain else ScoreMod(score)._handle,
        "mask_mod": _mask_mod(variant, None if ahead is None else ahead > _KV - _Q),
        "products": settings().products,
    }


Plans = dict[Variant, tuple[_core.Plan, object]]
"""Each plan with the step that it is for. They outlive steps, so that their memory is reused."""


@dataclass(eq=False)
class Step:
    """Without a page table, the keys are the step's own tokens."""

    plans: Plans
    q_starts: torch.Tensor
    kv_lens: torch.Tensor | None = None
    page_table: torch.Tensor | None = None
    causal: bool | torch.Tensor = True
    """For all requests, or for each."""
    spans: Mapping[int, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """By request: the first and last positions of tokens that all see each other, as an image's."""
    _identity: object = field(default_factory=object)

    def attend(
        self,
        variant: Variant,
        q: torch.Tensor,
        kv: dict[str, Any],
        out: torch.Tensor,
        options: dict[str, Any],
    ) -> None:
        plan, planned_for = self.plans.get(variant) or (_core.Plan(), None)
        if planned_for is not self._identity:
            self.plans.pop(variant, None)
            batch = {
                "q_starts": self.q_starts,
                "kv_lens": self.kv_lens,
                "page_table": self.page_table,
                "window": variant.window,
            }
            plan.replan_ragged(q, kv, batch, self._options(variant))
            self.plans[variant] = plan, self._identity
        plan.run_ragged(q, kv, out, options)

    def _options(self, variant: Variant) -> dict[str, Any]:
        if isinstance(self.causal, bool) and not (self.causal and self.spans):
            return _options(variant, self.causal)

        # Each query has its own last visible key.
        counts = self.q_starts.diff().long()
        lengths = counts if self.kv_lens is None else self.kv_lens.long()
        shifts = self.q_starts[1:] - lengths  # From a position to its token of the step.
        positions = torch.arange(int(self.q_starts[-1])) - shifts.repeat_interleave(counts)
        causal = torch.as_tensor(self.causal).bool().expand(len(counts)).repeat_interleave(counts)
        ahead = (variant.window or int(lengths.max())) - 1
        last = torch.where(causal, positions, positions + ahead)
        for request, spans in self.spans.items():
            own = slice(*self.q_starts[request : request + 2].tolist())
            for first, end in spans:
                inside = (positions[own] >= first) & (positions[own] <= end)
                last[own][inside] = last[own][inside].clamp(min=end)
        visible = Captured(last, "last")[Captured(shifts, "shifts")[_B] + _Q] >= _KV
        return _options(variant, False) | {"mask_mod": _mask_mod(variant, visible)}

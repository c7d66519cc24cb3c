"""Has PyTorch compute a step of a mod on a grid of positions, and its gradient where it was used.

The grid has positions that the kernel never reads, such as `q - kv < 0` under a causal mask. Their
gradient is zero, but PyTorch would multiply that by a derivative that may be infinite or NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _pytree

from ._program import POSITIONS, TraceError
from ._recording import is_recorded
from ._steps import Replay, Replayed, Step, real_tensors

DISTANCE = "q - kv"


def _on_grid(
    step: Step,
    sizes: Mapping[str, int],
    grid: Mapping[str, Tensor],
    swapped: Mapping[int, Tensor],
) -> Any:
    """The step's results, and its soundness if it has one. An axis of the grid is a vector, or has
    one for each point of the axes before it."""

    def one(*indices: Tensor) -> tuple[Any, ...]:
        positions = dict(zip(grid, indices, strict=True))
        if (distance := positions.pop(DISTANCE, None)) is not None:
            positions |= {"q": distance.clamp(min=0), "kv": (-distance).clamp(min=0)}
        value, is_sound = Replay(positions, sizes, swapped).run(step)
        return (value,) if is_sound is None else (value, is_sound)

    function, axes = one, list(enumerate(grid.values()))
    for level in reversed(range(len(axes))):
        dims = (0 if place - axis.dim() < level <= place else None for place, axis in axes)
        function = torch.vmap(function, tuple(dims))
    return function(*grid.values())


def _within(grid: Mapping[str, Tensor], used: Tensor) -> dict[str, Tensor]:
    """The grid with a point that is `used` in place of each that is not."""
    found = {}
    for level, (name, axis) in enumerate(grid.items()):
        has_any = used.reshape(*used.shape[: level + 1], -1).any(-1)
        places = torch.arange(len(axis), device=used.device)
        places = places.where(has_any, has_any.byte().argmax(-1, keepdim=True))
        found[name] = axis[places]
        if level + 1 < len(grid):
            spread = places.view(*places.shape, *[1] * (len(grid) - level - 1))
            used = used.gather(level, spread.expand(used.shape))
    return found


def _pulled_back(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], given: Sequence[Tensor]
) -> Sequence[Tensor]:
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(function, *inputs)[1](list(given))  # type: ignore[no-any-return]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():  # type: ignore[no-untyped-call]
        return torch.autograd.grad(function(*leaves), leaves, given, materialize_grads=True)


class _Table:
    """How a table was made, from which the backward pass makes it again. `learning` are the
    places of the results that have gradients."""

    def __init__(
        self, step: Step, sizes: Mapping[str, int], axes: Sequence[str], learning: Sequence[int]
    ) -> None:
        self._step, self._sizes, self._axes, self.learning = step, sizes, axes, learning
        self.sources = real_tensors(step)
        kind = "cuda" if any(tensor.is_cuda for tensor in self.sources) else "cpu"
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def gradients(
        self, saved: Sequence[Tensor], needed: Sequence[bool], given: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """`saved` are the sources, and then the axes of the grid."""
        count = len(self.sources)
        grid = dict(zip(self._axes, saved[count:], strict=True))
        used = None
        if not any(map(_functorch.is_legacy_batchedtensor, given)):
            flags = ((x != 0).reshape(*x.shape[: len(grid)], -1).any(-1) for x in given)
            used = functools.reduce(torch.logical_or, flags)
            grid = _within(grid, used)
        wanted = [place for place in range(count) if needed[place]]

        def table(*learned: Tensor) -> list[Tensor]:
            values = dict(enumerate(saved[:count])) | dict(zip(wanted, learned, strict=True))
            swapped = {id(self.sources[place]): value for place, value in values.items()}
            with torch.autocast(*self._autocast):
                results = _pytree.tree_leaves(_on_grid(self._step, self._sizes, grid, swapped)[0])
            return [results[place] for place in self.learning]

        found = dict(
            zip(wanted, _pulled_back(table, [saved[i] for i in wanted], given), strict=True)
        )
        if used is not None:
            found = {place: gradient.where(used.any(), 0) for place, gradient in found.items()}
        return [found.get(place) for place in range(len(needed))]


class _WhereUsed(torch.autograd.Function):
    """Its inputs are a _Table, what `_Table.gradients` takes as saved, and the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: _Table, *tensors: Tensor) -> Any:
        return tuple(result.clone() for result in tensors[-len(table.learning) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.table = inputs[0]
        # A tensor made under inference_mode has no version counter.
        ctx.save_for_backward(
            *(t.clone() if t.is_inference() else t for t in inputs[1 : -len(output)])
        )

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Any, ...]:
        return None, *ctx.table.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], given)


def tabulate(step: Step, sizes: Sequence[int], grid: Mapping[str, Tensor]) -> Replayed:
    """The step's results and soundness, each with the axes of `grid` before its own dimensions.
    `sizes` are the bounds of the four positions."""
    bounds = {name: torch.sym_max(size, 1) for name, size in zip(POSITIONS, sizes, strict=True)}
    try:
        value, *flags = _on_grid(step, bounds, grid, {})
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise TraceError(f"PyTorch cannot compute it for all positions: {error}") from error

    results, nesting = _pytree.tree_flatten(value)
    learning = [place for place, x in enumerate(results) if x.requires_grad and x.numel()]
    if learning and not torch.compiler.is_exporting():
        table = _Table(step, bounds, list(grid), learning)
        detached = [results[place].detach() for place in learning]
        guarded = _WhereUsed.apply(table, *table.sources, *grid.values(), *detached)  # type: ignore[no-untyped-call]
        for place, result in zip(learning, guarded, strict=True):
            results[place] = result
        value = _pytree.tree_unflatten(results, nesting)
    if not flags or (flags[0].is_cpu and not is_recorded() and flags[0].all()):
        return Replayed(value, None)
    return Replayed(value, flags[0])

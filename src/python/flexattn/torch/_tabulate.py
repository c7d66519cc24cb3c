"""Has PyTorch compute a step of a mod on a grid of positions, and its gradient where it was used.

The grid has positions that the kernel never reads, such as `q - kv < 0` under a causal mask. Their
gradient is zero, but PyTorch would multiply that by a derivative that may be infinite or NaN.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _pytree

from flexattn._errors import UnsupportedError

from . import _saved_steps
from ._ops import LIBRARY, define, save_for_backward
from ._program import POSITIONS, TraceError
from ._recording import in_func_grad, is_recorded, legacy_vmap_level, records_only_operators
from ._steps import DISTANCE, Replay, Replayed, Step, real_tensors, without_tensors


def _on_grid(
    step: Step, sizes: Sequence[int], grid: Mapping[str, Tensor], sources: Sequence[Tensor] = ()
) -> Any:
    """The step's results, and its soundness if it has one. An axis of the grid is a vector, or has
    one for each point of the axes before it."""
    bounds = {name: torch.sym_max(size, 1) for name, size in zip(POSITIONS, sizes, strict=True)}

    def one(*indices: Tensor) -> tuple[Any, ...]:
        positions = dict(zip(grid, indices, strict=True))
        if (distance := positions.pop(DISTANCE, None)) is not None:
            positions |= {"q": distance.clamp(min=0), "kv": (-distance).clamp(min=0)}
        value, is_sound = Replay(positions, bounds, sources).run(step)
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
        results = function(*leaves)
    pairs = [pair for pair in zip(results, given, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, given = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def _used_points(gradient: Tensor, axes: int) -> Tensor:
    is_used = gradient != 0
    if _functorch.is_legacy_batchedtensor(is_used):
        is_used = torch._remove_batch_dim(is_used, legacy_vmap_level(), 1, 0).any(0)
    return is_used.reshape(*is_used.shape[:axes], -1).any(-1)


@dataclasses.dataclass
class _Table:
    """How a table was made, from which the backward pass makes it again. `learning` are the
    places of the results that have gradients, and `autocast` the arguments of torch.autocast."""

    step: Step
    sizes: Sequence[int]
    axes: Sequence[str]
    learning: Sequence[int]
    autocast: Sequence[Any]

    def gradients(
        self, saved: Sequence[Tensor], needed: Sequence[bool], given: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """`saved` are the step's sources, and then the axes of the grid."""
        count = len(saved) - len(self.axes)
        used = functools.reduce(torch.logical_or, (_used_points(x, len(self.axes)) for x in given))
        grid = _within(dict(zip(self.axes, saved[count:], strict=True)), used)
        wanted = [place for place in range(count) if needed[place]]

        def table(*learned: Tensor) -> list[Tensor]:
            sources = dict(enumerate(saved[:count])) | dict(zip(wanted, learned, strict=True))
            with torch.autocast(*self.autocast):
                value = _on_grid(self.step, self.sizes, grid, list(sources.values()))[0]
            return [_pytree.tree_leaves(value)[place] for place in self.learning]

        found = _pulled_back(table, [saved[place] for place in wanted], given)
        by_place = {place: x.where(used.any(), 0) for place, x in zip(wanted, found, strict=True)}
        return [by_place.get(place) for place in range(len(needed))]


def _copies(values: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [value.clone() for value in values]


class _WhereUsed(torch.autograd.Function):
    """Its inputs are a _Table, what `_Table.gradients` takes as saved, and the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: _Table, *tensors: Tensor) -> Any:
        return tuple(_copies(tensors[-len(table.learning) :]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.table = inputs[0]
        save_for_backward(ctx, inputs[1 : -len(output)])

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Any, ...]:
        return None, *ctx.table.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], given)


# The same for a graph that can hold only operators. `table` is a _Table as JSON, whose symbolic
# integers are in `numbers`, or the reason why there is none.
where_used = define(
    "where_used(Tensor[] results, Tensor[] sources, Tensor[] grid, SymInt[] numbers, str table) "
    "-> Tensor[]",
    _copies,
    _copies,
)


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    _, sources, grid, ctx.numbers, ctx.table = inputs
    save_for_backward(ctx, (*sources, *grid))


def _backward(ctx: Any, given: Sequence[Tensor]) -> tuple[Any, ...]:
    fields, saved = json.loads(ctx.table), ctx.saved_tensors
    if isinstance(fields, str):
        raise UnsupportedError(
            f"the score mod has no gradient in a recorded graph, since {fields} cannot be saved "
            "with it: write that part with PyTorch's own operations"
        )
    table = _Table(**_saved_steps.decoded(fields, saved, ctx.numbers))
    results, sources, grid = ctx.needs_input_grad[:3]
    found = table.gradients(saved, sources, given)
    no_numbers: Any = None if ctx.numbers else []  # PyTorch takes an empty list for one of tensors.
    return [None] * len(results), found, [None] * len(grid), no_numbers, None


torch.library.register_autograd(where_used, _backward, setup_context=_save_operands, lib=LIBRARY)


def _may_learn(result: Tensor) -> bool:
    if records_only_operators():  # The graph's inputs may require gradients later.
        return torch.is_grad_enabled() and result.is_floating_point()
    # A tensor of torch.vmap never says that it requires one.
    while not result.requires_grad and _functorch.is_functorch_wrapped_tensor(result):
        result = _functorch.get_unwrapped(result)
    return result.requires_grad


def _watched(results: Sequence[Tensor], step: Step) -> list[Tensor]:
    """The same values, which have no gradient. The operator is there for its rule of torch.vmap."""
    sources = [tensor.detach() for tensor in real_tensors(step)]
    if not sources or not torch.compiler.is_exporting() or in_func_grad():
        return list(results)
    return where_used([x.detach() for x in results], sources, [], [], "null")  # type: ignore[no-any-return]


def _guarded(
    results: Sequence[Tensor], step: Step, sizes: Sequence[int], grid: Mapping[str, Tensor]
) -> list[Tensor]:
    """The same values, whose gradients are taken only where they are used."""
    learning = [place for place, x in enumerate(results) if _may_learn(x) and x.numel()]
    if not learning or not any(x.is_floating_point() or x.is_complex() for x in real_tensors(step)):
        return _watched(results, step)
    step, sources = without_tensors(step)
    kind = "cuda" if any(tensor.is_cuda for tensor in sources) else "cpu"
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    table = _Table(step, sizes, list(grid), learning, autocast)
    detached, axes = [results[place].detach() for place in learning], list(grid.values())
    if records_only_operators() and not in_func_grad():
        numbers: list[int] = []
        try:
            fields = _saved_steps.encoded(vars(table), sources, numbers, axes[0].device)
        except _saved_steps.UnsavableError as error:
            fields = str(error)
        guarded = where_used(detached, sources, axes, numbers, json.dumps(fields))
    else:
        guarded = _WhereUsed.apply(table, *sources, *axes, *detached)  # type: ignore[no-untyped-call]
    return list((dict(enumerate(results)) | dict(zip(learning, guarded, strict=True))).values())


def tabulate(step: Step, sizes: Sequence[int], grid: Mapping[str, Tensor]) -> Replayed:
    """The step's results and soundness, each with the axes of `grid` before its own dimensions.
    `sizes` are the bounds of the four positions."""
    try:
        value, *flags = _on_grid(step, sizes, grid)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise TraceError(f"PyTorch cannot compute it for all positions: {error}") from error
    results, nesting = _pytree.tree_flatten(value)
    value = _pytree.tree_unflatten(_guarded(results, step, sizes, grid), nesting)
    if not flags or (flags[0].is_cpu and not is_recorded() and flags[0].all()):
        return Replayed(value, None)
    return Replayed(value, flags[0])

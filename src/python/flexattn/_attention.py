"""Attention calls, plans, and the merging of their results."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from flexattn import _core
from flexattn._arrays import (
    Array,
    ArrayLike,
    ArrayT,
    DTypeLike,
    empty_like,
    returned_like,
    shape_of,
)
from flexattn._autograd import recorded, refuse_backward
from flexattn._errors import InvalidArgumentError, UnsupportedError
from flexattn._expr import Captured
from flexattn._memory import Guard, view_of
from flexattn._mods import ScoreMod
from flexattn._options import (
    AttentionOptions,
    Backend,
    KeyValues,
    RaggedBatch,
    RunOptions,
    fields_of,
    guards_of,
)
from flexattn._recipes import Computed, array_of, computed_from, twins_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class ResultOptions(AttentionOptions, total=False):
        out: Array | None
        out_dtype: DTypeLike

    class PlanRunOptions(RunOptions, total=False):
        out: Array | None
        out_dtype: DTypeLike
        captures: Mapping[str, ArrayLike] | Iterable[tuple[Captured, ArrayLike]] | None
        workspace: Array | None
        stream: int | None


# The options that are arrays which a call writes.
_OUTPUTS = ("lse", "max_scores", "status", "workspace")


def dtype_of_sums(q: Any) -> Literal["f32", "f64"]:
    """That of a call's lse, and of the gradients of its sinks and tables."""
    dtype: Any = getattr(q, "dtype", None)
    is_wide = dtype == "f64" if type(dtype) is str else getattr(dtype, "itemsize", 0) == 8
    return "f64" if is_wide else "f32"


def compute(
    model: Any,
    shape: Callable[[], tuple[int, ...]],
    options: dict[str, Any],
    return_lse: bool,
    call: Callable[[Array], None],
    *,
    held: Sequence[Guard] = (),
    written: Collection[Any] = (),
) -> Any:
    """Runs `call(out)`, with the outputs that `options` lacks made like `model`. `held` and
    `written` are as for `recorded`, and leave out what is in `options`."""
    given, dtype = options.pop("out", None), options.pop("out_dtype", None)
    if given is not None and dtype is not None:
        raise InvalidArgumentError("give out or out_dtype, not both")
    out = empty_like(model, shape(), dtype) if given is None else given
    given_lse = options.get("lse")
    if given is not None or not options.keys().isdisjoint(_OUTPUTS):
        written = (given, *map(options.get, _OUTPUTS), *written)
    if return_lse and given_lse is None:
        options["lse"] = empty_like(model, shape()[:-1], dtype_of_sums(model))
    held = (*guards_of(options), *held)
    if sources := recorded(lambda: call(out), written, held, options.get("stream")):
        lse = options.get("lse") if given_lse is None else None
        refuse_backward((out if given is None else None, lse), sources)
    if given is None:
        out = returned_like(model, out)
    if not return_lse:
        return out
    return out, returned_like(model, options["lse"]) if given_lse is None else given_lse


def _dense_shape(q: Array, v: Array) -> tuple[int, ...]:
    return shape_of(q, "q", 4)[:3] + shape_of(v, "v", 4)[3:]


def _ragged_shape(q: Array, kv: KeyValues) -> tuple[int, ...]:
    return shape_of(q, "q", 3)[:2] + shape_of(kv.v, "v")[-1:]


@overload
def attention(
    q: ArrayT,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[ResultOptions],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[ResultOptions]
) -> tuple[ArrayT, ArrayT]: ...
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Unpack[ResultOptions]
) -> Any:
    """softmax(mask(score_mod(q k^T * scale))) v

        q    [batch, heads, q_len, qk_dim]           f32, bf16 or f16; or all three f64
        k    [batch or 1, kv_heads, kv_len, qk_dim]  any stored dtype; kv_heads divides heads
        v    [batch or 1, kv_heads, kv_len, v_dim]   any stored dtype
        out  [batch, heads, q_len, v_dim]            q's dtype or f32

    The result is `out`, or a new array of q's kind and of `out_dtype`. The other keywords are
    those of AttentionOptions: score_mod, mask_mod, block_mask, scale, sinks, lse, max_scores,
    q_offset, q_offsets, kv_offset, head_offset, kv_lens, k_scales, v_scales, selected,
    selected_block, dropout, dropout_seed, products, status, threads, backend, max_isa, gemm,
    cuda_kernel and stream.
    `attention_backward` gives the gradients; PyTorch's `backward()` raises if it reaches the
    result.
    """
    fields = fields_of(options, q)
    return compute(
        q,
        lambda: _dense_shape(q, v),
        fields,
        return_lse,
        lambda out: _core.attention(q, k, v, out, fields),
    )


@overload
def ragged_attention(
    q: ArrayT,
    kv: KeyValues,
    batch: RaggedBatch,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[ResultOptions],
) -> ArrayT: ...
@overload
def ragged_attention(
    q: ArrayT,
    kv: KeyValues,
    batch: RaggedBatch,
    *,
    return_lse: Literal[True],
    **options: Unpack[ResultOptions],
) -> tuple[ArrayT, ArrayT]: ...
def ragged_attention(
    q: Array,
    kv: KeyValues,
    batch: RaggedBatch,
    *,
    return_lse: bool = False,
    **options: Unpack[ResultOptions],
) -> Any:
    """`attention` for a ragged batch, which may mix prefill, decode and speculative verification.

    q is `[tokens, heads, qk_dim]` and the result `[tokens, heads, v_dim]`. Mods see the request's
    index as `b`. `batch` gives the lengths and positions.
    """
    fields = fields_of(options, q)
    return compute(
        q,
        lambda: _ragged_shape(q, kv),
        fields,
        return_lse,
        lambda out: _core.ragged_attention(q, vars(kv), vars(batch), out, fields),
    )


class Plan:
    """A checked and scheduled attention call, to be run many times: once per layer, say.

    `Plan(q, k, v, ...)` plans `attention`, and `Plan(q, kv, batch, ...)` plans `ragged_attention`.
    It holds shapes, dtypes and a snapshot of the lengths and the mask, but not q, k or v. Many
    threads may run one plan at once; `replan` waits for them.
    """

    def __init__(
        self,
        q: Array,
        k: Array | KeyValues,
        v: Array | RaggedBatch,
        **options: Unpack[AttentionOptions],
    ) -> None:
        self._handle = _core.Plan()
        # By process, since the child of a fork may inherit a lock that is held.
        self._replanning: dict[int, threading.Lock] = {}
        self._score_mod: ScoreMod | None = None
        self._stream: int | None = None
        # The guards of the arrays that a run uses, by the option that they came in.
        self._held: dict[str, list[Guard]] = {}
        self.replan(q, k, v, **options)

    def replan(
        self,
        q: Array,
        k: Array | KeyValues,
        v: Array | RaggedBatch,
        **options: Unpack[AttentionOptions],
    ) -> None:
        """Plans another call in this plan's memory. If that fails, replan it before it runs."""
        given = options.get("score_mod")
        score_mod = options["score_mod"] = None if given is None else ScoreMod(given)
        fields = fields_of(options, q)
        for key in ("sinks", *_OUTPUTS):
            if fields.get(key) is not None:
                fields[key] = view_of(fields[key], key)
        for guard in guards_of(fields):
            guard.check()
        # The plan has a snapshot of a mask mod, but a block mask's mod may be live.
        kept = ("score_mod", "block_mask", "sinks", *_OUTPUTS)
        held = {key: found for key in kept if (found := _core.guards(fields.get(key)))}
        with self._replanning.setdefault(os.getpid(), threading.Lock()):
            if isinstance(k, KeyValues) and isinstance(v, RaggedBatch):
                self._handle.replan_ragged(q, vars(k), vars(v), fields)
            else:
                self._handle.replan(q, k, v, fields)
            self._score_mod, self._held, self._stream = score_mod, held, fields.get("stream")
            guards = held.get("score_mod", [])
            self._computes = any(isinstance(guard, Computed) for guard in guards)
            arrays = [id(array) for guard in guards for array in guard.arrays]
            self._has_twins = len(set(arrays)) < len(arrays)

    @overload
    def run(
        self,
        q: ArrayT,
        k: Array | KeyValues,
        v: Array | None = None,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[PlanRunOptions],
    ) -> ArrayT: ...
    @overload
    def run(
        self,
        q: ArrayT,
        k: Array | KeyValues,
        v: Array | None = None,
        *,
        return_lse: Literal[True],
        **options: Unpack[PlanRunOptions],
    ) -> tuple[ArrayT, ArrayT]: ...
    def run(
        self,
        q: Array,
        k: Array | KeyValues,
        v: Array | None = None,
        *,
        return_lse: bool = False,
        **options: Unpack[PlanRunOptions],
    ) -> Any:
        """`run(q, k, v)`, or `run(q, kv)` for a ragged plan.

        scale, sinks, lse, max_scores, dropout_seed, status and stream default to the plan's.
        `captures` gives the score mod's arrays other values of the same dtype and shape for this
        run: by name, or as (Captured, values) pairs. `workspace` is a contiguous array of
        `workspace_bytes`.
        """
        fields = fields_of(options, q)
        if self._stream and fields.get("stream") is None:
            fields["stream"] = self._stream
        held: list[Guard] = []
        written: list[Guard] = []
        for option, guards in self._held.items():
            if fields.get(option) is None:
                held += guards
                written += guards if option in _OUTPUTS else ()
        if (captures := fields.get("captures")) is not None:
            pairs = captures.items() if isinstance(captures, Mapping) else captures
            tables = [(self._capture(key), values) for key, values in pairs]
            tables += self._twins(tables)
            fields["captures"] = [(table._handle, values) for table, values in tables]
            for table, _ in tables:
                self._check_rebinding(table)
                own = _core.guards(table._handle.values())
                held = [guard for guard in held if guard not in own]
        if isinstance(k, KeyValues):
            if v is not None:
                raise TypeError("a ragged plan runs on q and KeyValues alone")
            return compute(
                q,
                lambda: _ragged_shape(q, k),
                fields,
                return_lse,
                lambda out: self._handle.run_ragged(q, vars(k), out, fields),
                held=held,
                written=written,
            )
        return compute(
            q,
            lambda: _dense_shape(q, cast(Array, v)),
            fields,
            return_lse,
            lambda out: self._handle.run(q, k, v, out, fields),
            held=held,
            written=written,
        )

    def _twins(self, tables: list[tuple[Captured, Any]]) -> list[tuple[Captured, Any]]:
        """The other tables of the same arrays, which are rebound with them."""
        if not self._has_twins:
            return []
        known, named = self.captures, {table.name for table, _ in tables}
        return [
            (known[twin], values)
            for table, values in tables
            for twin in twins_of(table.name, known)
            if twin not in named
        ]

    def _check_rebinding(self, table: Captured) -> None:
        if self._computes and (others := computed_from(array_of(table), self.captures)):
            raise UnsupportedError(
                f"a run cannot rebind {table.name}, since the score mod also computes "
                f"{', '.join(others)} from it: compute that outside the mod, and rebind both"
            )

    def _capture(self, key: str | Captured) -> Captured:
        if isinstance(key, Captured):
            return key
        captures = self.captures
        if key not in captures:
            raise InvalidArgumentError(f"the score mod reads {list(captures)}, and no {key!r}")
        return captures[key]

    @property
    def captures(self) -> dict[str, Captured]:
        """The score mod's arrays, which a run may rebind."""
        return {} if self._score_mod is None else self._score_mod.captures

    def check_status(self, status: int) -> None:
        """Raises the ModFaultError that a value read from `status` stands for, unless it is 0."""
        self._handle.check_status(status)

    @property
    def backend(self) -> Backend:
        """The name of the backend that took the call."""
        return cast(Backend, self._handle.backend())

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a run needs."""
        return self._handle.workspace_bytes()

    def explain(self) -> str:
        """The problem, the backend that took it, its kernels and its schedule."""
        return self._handle.explain()


@overload
def merge_states(
    parts: Iterable[tuple[ArrayT, Array]],
    *,
    return_lse: Literal[False] = False,
    sinks: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    lse: Array | None = None,
    threads: int | None = None,
) -> ArrayT: ...
@overload
def merge_states(
    parts: Iterable[tuple[ArrayT, Array]],
    *,
    return_lse: Literal[True],
    sinks: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    lse: Array | None = None,
    threads: int | None = None,
) -> tuple[ArrayT, ArrayT]: ...
def merge_states(
    parts: Iterable[tuple[Array, Array]], *, return_lse: bool = False, **options: Any
) -> Any:
    """Combines attention over disjoint sets of keys into attention over all of them.

    Each part is the f32 `(out, lse)` of a call without sinks. To merge in place, let `out` and
    `lse` be a part's own arrays.
    """
    states = list(parts)
    model = states[0][0] if states else options.get("out")
    if model is None:
        raise InvalidArgumentError("merge_states needs a part, or `out`, to know the shape")
    return compute(
        model,
        lambda: shape_of(model, "a part's out"),
        options,
        return_lse,
        lambda out: _core.merge_states(states, out, options),
    )

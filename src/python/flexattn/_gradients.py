"""The backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict

from flexattn import _core
from flexattn._arrays import (
    Array,
    ArrayLike,
    ArrayT,
    DTypeLike,
    Tensor,
    empty_like,
    returned_like,
    shape_of,
)
from flexattn._attention import dtype_of_sums
from flexattn._autograd import recorded
from flexattn._errors import InvalidArgumentError, UnsupportedError
from flexattn._memory import is_torch
from flexattn._mods import ScoreMod, compile_mod
from flexattn._options import AttentionOptions, KeyValues, RaggedBatch, fields_of, guards_of
from flexattn._recipes import Computed, array_of, computed_from, twins_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class BackwardOptions(AttentionOptions, total=False):
        grad_lse: Array | None
        wrt: Wanted | None
        captures: Wanted | None
        grad_dtype: DTypeLike

    class BackwardRunOptions(TypedDict, total=False):
        lse: Array | None
        scale: float | None
        sinks: ArrayLike | None
        dropout_seed: int | None
        stream: int | None
        workspace: Array | None
        grad_lse: Array | None
        wrt: Wanted | None
        captures: Wanted | None
        grad_dtype: DTypeLike


Wanted: TypeAlias = Iterable[str] | Mapping[str, Array | None]
"""Names, each of which may have an array to write."""


@dataclass(frozen=True, eq=False)
class Gradients(Generic[ArrayT]):
    """Each has the shape of the array that it is named after, or is None if it was not asked for.
    `captures` holds those of the score mod's arrays, by name."""

    q: ArrayT | None = None
    """Of the queries."""
    k: ArrayT | None = None
    """Of the keys."""
    v: ArrayT | None = None
    """Of the values."""
    sinks: ArrayT | None = None
    """Of the sinks."""
    captures: dict[str, ArrayT] = field(default_factory=dict)


def _by_name(wanted: Wanted) -> dict[str, Any]:
    names = [wanted] if isinstance(wanted, str) else wanted
    return dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)


def _check_names(keyword: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"{keyword} names {name!r}, but the call has {list(known)}")


def _fields_of(given: Any, q: Array) -> dict[str, Any]:
    """The same as `fields_of`, with a function traced so that no term of a gradient is lost."""
    options: dict[str, Any] = given
    learned = options.get("captures") or ()
    options["captures"] = learned = _by_name(learned)
    if (score_mod := options.get("score_mod")) is not None:
        options["score_mod"] = compile_mod(_core.ScoreMod, score_mod, "call", gradients=learned)
    return fields_of(options, q)


def _as_array(array: Any) -> Any:
    return array.detach() if is_torch(array) else Tensor(array).numpy()


def _as_torch(array: Any) -> Any:
    return array.detach() if is_torch(array) else Tensor(array).torch()


class _TableGradients:
    """The gradients of a score mod's arrays. The extension gives those of its tables, some of which
    may be computed from an array."""

    def __init__(self, score_mod: Any, wanted: dict[str, Any], model: Any) -> None:
        self._tables = tables = {} if score_mod is None else ScoreMod(score_mod).captures
        self._arrays = {name: array_of(table) for name, table in tables.items()}
        for guard in _core.guards(score_mod):
            for root in guard.recipe.sources if isinstance(guard, Computed) else ():
                self._arrays.setdefault(root.name or "table", root.array)
        _check_names("captures", wanted, self._arrays)

        def new(array: Any, name: str) -> Any:
            return empty_like(model, shape_of(array, name), dtype_of_sums(model))

        self.results = {
            name: new(tables.get(name, self._arrays[name]), name) if given is None else given
            for name, given in wanted.items()
        }
        self.places = {name: array for name, array in self.results.items() if name in tables}
        self._terms = {name: self._computed_from(name) for name in wanted}
        _check_names("captures", [name for name in wanted if not self._terms[name]], tables)
        self._twins = {
            name: [twin for twin in twins_of(name, tables) if twin not in wanted] for name in wanted
        }
        for others in (*self._terms.values(), *self._twins.values()):
            for name in set(others) - self.places.keys():
                self.places[name] = new(tables[name], name)

    def _computed_from(self, name: str) -> dict[str, Computed]:
        terms = computed_from(self._arrays[name], self._tables)
        terms = {key: guard for key, guard in terms.items() if "float" in guard.recipe.dtype}
        for key, guard in terms.items():
            if not guard.recipe.is_all_torch:
                raise UnsupportedError(
                    f"the gradient of {name} cannot be followed through {key}: compute that "
                    "outside the mod, and ask for its gradient"
                )
        return terms

    def pairs(self) -> list[tuple[_core.Captured, Any]]:
        return [(self._tables[name]._handle, array) for name, array in self.places.items()]

    def add_the_other_terms(self) -> None:
        for name, terms in self._terms.items():
            for twin in self._twins[name]:
                total = _as_array(self.results[name])
                total += _as_array(self.places[twin])
            if terms:
                total = _as_torch(self.results[name])
                if name not in self.places:
                    total.zero_()
                for key, guard in terms.items():
                    term = guard.gradient(self._arrays[name], _as_torch(self.places[key]))
                    total += term.to(total.device)


def _differentiate(
    inputs: dict[str, Any],
    grad_out: Array,
    options: dict[str, Any],
    call: Callable[[dict[str, Any]], None],
) -> Gradients[Any]:
    """Runs `call(gradients)`, with the arrays that `options` lacks made like q."""
    model, dtype = inputs["q"], options.pop("grad_dtype", None)
    if options.get("sinks") is not None:
        inputs["sinks"] = Tensor(options["sinks"])
    wrt, given_tables = options.pop("wrt", None), options.pop("captures")
    given = _by_name(list(inputs) if wrt is None else wrt)
    _check_names("wrt", given, inputs)
    tables = _TableGradients(options.get("score_mod"), given_tables, model)
    dtypes = {"sinks": dtype_of_sums(model)}
    places = {
        name: empty_like(model, shape_of(inputs[name], name), dtypes.get(name, dtype))
        if array is None
        else array
        for name, array in given.items()
    }
    gradients = {
        **places,
        "captures": tables.pairs(),
        "grad_out": grad_out,
        "grad_lse": options.pop("grad_lse", None),
    }

    def run() -> None:
        call(gradients)
        tables.add_the_other_terms()

    written = [*places.values(), *tables.results.values()]
    recorded(run, written, guards_of(options), options.get("stream"))

    def results(written: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        return {n: a if a is theirs[n] else returned_like(model, a) for n, a in written.items()}

    return Gradients(**results(places, given), captures=results(tables.results, given_tables))


def attention_backward(
    q: ArrayT, k: Array, v: Array, out: Array, grad_out: Array, **options: Unpack[BackwardOptions]
) -> Gradients[ArrayT]:
    """The gradients of a loss whose gradient by `out` is `grad_out`.

    It takes the arrays and keywords of an earlier `attention` call, with the `out` and the `lse`
    that it gave. The other keywords are:

        grad_lse    the loss's gradient by the lse, in its dtype, if it depends on the lse
        wrt         which of "q", "k", "v" and "sinks" to compute; by default all that there are
        captures    the names of the score mod's float arrays whose gradients to compute
        grad_dtype  that of the gradients of q, k and v: q's, or f32. The others have the lse's

    If `wrt` or `captures` is a dictionary, its arrays are overwritten and returned.
    """
    fields = _fields_of(options, q)
    return _differentiate(
        {"q": q, "k": k, "v": v},
        grad_out,
        fields,
        lambda gradients: _core.attention_backward(q, k, v, out, gradients, fields),
    )


def ragged_attention_backward(
    q: ArrayT,
    kv: KeyValues,
    batch: RaggedBatch,
    out: Array,
    grad_out: Array,
    **options: Unpack[BackwardOptions],
) -> Gradients[ArrayT]:
    """`attention_backward` for a `ragged_attention` call on packed keys and values of q's dtype."""
    fields = _fields_of(options, q)
    return _differentiate(
        {"q": q, "k": kv.k, "v": kv.v},
        grad_out,
        fields,
        lambda gradients: _core.ragged_attention_backward(
            q, vars(kv), vars(batch), out, gradients, fields
        ),
    )


class BackwardPlan:
    """A checked and scheduled backward call, to be run many times.

    `BackwardPlan(q, k, v, ...)` plans `attention_backward`, and `BackwardPlan(q, kv, batch, ...)`
    its ragged form, with their keywords. It fixes which `captures` get a gradient.
    """

    def __init__(
        self,
        q: Array,
        k: Array | KeyValues,
        v: Array | RaggedBatch,
        **options: Unpack[BackwardOptions],
    ) -> None:
        fields = _fields_of(options, q)
        own = {key: fields.pop(key, None) for key in ("wrt", "captures", "grad_dtype", "grad_lse")}
        # The plan has a snapshot of a mask mod, but a block mask's mod may be live.
        kept = ("score_mod", "block_mask", "sinks", "lse", "stream")
        self._defaults = own | {key: fields[key] for key in kept if key in fields}
        places = {"captures": _TableGradients(fields.get("score_mod"), own["captures"], q).pairs()}
        for guard in guards_of(fields):
            guard.check()
        self._handle = _core.BackwardPlan()
        if isinstance(k, KeyValues) and isinstance(v, RaggedBatch):
            self._handle.replan_ragged(q, vars(k), vars(v), places, fields)
        else:
            self._handle.replan(q, k, v, {**places, "k": k, "v": v}, fields)

    def run(
        self, q: ArrayT, *arrays: Any, **options: Unpack[BackwardRunOptions]
    ) -> Gradients[ArrayT]:
        """`run(q, k, v, out, grad_out)`, or `run(q, kv, out, grad_out)` for a ragged plan.

        The keywords default to the plan's. `workspace` is a contiguous array of `workspace_bytes`.
        """
        ragged = bool(arrays) and isinstance(arrays[0], KeyValues)
        if len(arrays) != (3 if ragged else 4):
            raise TypeError("run takes q, k, v, out and grad_out, or q, kv, out and grad_out")
        kv = vars(arrays[0]) if ragged else {"k": arrays[0], "v": arrays[1]}
        given = {key: value for key, value in fields_of(options, q).items() if value is not None}
        if mods := given.keys() & {"score_mod", "block_mask"}:
            raise TypeError(f"{mods.pop()} belongs to the plan, not to a run")
        fields = self._defaults | given
        fields["captures"] = _by_name(fields["captures"])

        def call(places: dict[str, Any]) -> None:
            rest = {key: fields[key] for key in fields.keys() - {"score_mod", "block_mask"}}
            self._handle.run(ragged, q, kv, arrays[-2], places, rest)

        return _differentiate({"q": q, "k": kv["k"], "v": kv["v"]}, arrays[-1], fields, call)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a run needs on the CPU."""
        return self._handle.workspace_bytes()

    def explain(self) -> str:
        """The problem, and how it will run."""
        return self._handle.explain()

"""The backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from flexattn import _core
from flexattn._arrays import Array, ArrayT, DTypeLike, Tensor, empty_like, returned_like, shape_of
from flexattn._autograd import recorded
from flexattn._errors import InvalidArgumentError
from flexattn._mods import ScoreMod
from flexattn._options import AttentionOptions, KeyValues, RaggedBatch, fields_of, guards_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class BackwardOptions(AttentionOptions, total=False):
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
    k: ArrayT | None = None
    v: ArrayT | None = None
    sinks: ArrayT | None = None
    captures: dict[str, ArrayT] = field(default_factory=dict)


def _by_name(keyword: str, wanted: Wanted, known: Iterable[str]) -> dict[str, Any]:
    names = [wanted] if isinstance(wanted, str) else wanted
    given = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"{keyword} names {name!r}, but the call has {list(known)}")
    return given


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
    score_mod = options.get("score_mod")
    tables = {} if score_mod is None else ScoreMod(score_mod).captures
    wrt, learned = options.pop("wrt", None), options.pop("captures", None)
    given = _by_name("wrt", list(inputs) if wrt is None else wrt, inputs)
    given_tables = _by_name("captures", learned or (), tables)

    def place(array: Any, name: str, source: Any, dtype: DTypeLike) -> Any:
        return empty_like(model, shape_of(source, name), dtype) if array is None else array

    places = {
        name: place(array, name, inputs[name], "f32" if name == "sinks" else dtype)
        for name, array in given.items()
    }
    sums = {name: place(array, name, tables[name], "f32") for name, array in given_tables.items()}
    pairs = [(tables[name]._handle, array) for name, array in sums.items()]
    gradients = {
        **places,
        "captures": pairs,
        "grad_out": grad_out,
        "grad_lse": options.pop("grad_lse", None),
    }
    recorded(lambda: call(gradients), [*places.values(), *sums.values()], guards_of(options))

    def results(written: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        return {n: a if a is theirs[n] else returned_like(model, a) for n, a in written.items()}

    return Gradients(**results(places, given), captures=results(sums, given_tables))


def attention_backward(
    q: ArrayT, k: Array, v: Array, out: Array, grad_out: Array, **options: Unpack[BackwardOptions]
) -> Gradients[ArrayT]:
    """The gradients of a loss whose gradient by `out` is `grad_out`.

    It takes the arrays and keywords of an earlier `attention` call, with the `out` and the `lse`
    that it gave. The other keywords are:

        grad_lse    the loss's gradient by the lse, as f32, if it depends on the lse
        wrt         which of "q", "k", "v" and "sinks" to compute; by default all that there are
        captures    the names of the score mod's float arrays whose gradients to compute
        grad_dtype  that of the gradients of q, k and v: q's, or f32. The others are f32

    If `wrt` or `captures` is a dictionary, its arrays are overwritten and returned.
    """
    fields = fields_of(options, q)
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
    fields = fields_of(options, q)
    return _differentiate(
        {"q": q, "k": kv.k, "v": kv.v},
        grad_out,
        fields,
        lambda gradients: _core.ragged_attention_backward(
            q, vars(kv), vars(batch), out, gradients, fields
        ),
    )

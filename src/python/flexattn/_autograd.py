"""Tells PyTorch's autograd of the calls that it cannot see.

A result that depends on a tensor which requires a gradient gets a backward function that raises,
and a tensor that is written gets a new version.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

from flexattn import _core
from flexattn._errors import UnsupportedError
from flexattn._memory import Guard, is_torch

_ADVICE = (
    "only flexattn.torch takes part in autograd: use its flex_attention, or "
    "flexattn.attention_backward, or detach the inputs or call under torch.no_grad()"
)


class _Call(threading.local):
    # The arrays that the running call has been given, with whatever else it has to keep alive.
    inputs: list[Any] | None = None
    # The CUDA stream that it queues its work on, unless that is the default one.
    stream: int | None = None


CALL = _Call()


def _anything() -> Any:
    """Stands for sources that are no longer known."""
    return sys.modules["torch"].zeros((), device="cpu", requires_grad=True)


class History(Guard):
    """The guard of memory that calls write and later calls read, such as a cache's. `inner` are
    the guards of that memory, if it is the caller's."""

    __slots__ = ("inner", "sources")

    def __init__(self, inner: Sequence[Guard] = ()) -> None:
        self.inner = inner
        self.sources: list[Any] = []

    @property
    def arrays(self) -> Sequence[Any]:
        return self.sources

    def cut(self) -> None:
        """Lets go of the graphs of the tensors that were written, but remembers that there were."""
        if self.sources:
            self.sources = [_anything()]

    def check(self, current: bool = True) -> None:
        for guard in self.inner:
            guard.check(current=False)

    def pin(self) -> None:
        for guard in self.inner:
            guard.pin()


@functools.cache
def _refusal() -> Any:
    class FlexattnCall(sys.modules["torch"].autograd.Function):  # type: ignore[misc,name-defined]
        @staticmethod
        def forward(ctx: Any, result: Any, *sources: Any) -> Any:
            ctx.mark_dirty(result)
            return result

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> NoReturn:
            raise UnsupportedError(f"backward() has reached a result of flexattn, but {_ADVICE}")

    return FlexattnCall


def _places(arrays: Iterable[Any]) -> Iterable[Any]:
    """The PyTorch tensors and the histories behind arrays."""
    for array in arrays:
        if array is None:
            continue
        if isinstance(array, History):
            yield array
            yield from _places(array.inner)
        elif isinstance(array, Guard):
            yield from filter(is_torch, array.arrays)
        elif is_torch(array):
            yield array
        elif isinstance(handle := getattr(array, "_handle", None), _core.Tensor):
            yield from _places(_core.guards(handle))


def _tensors(arrays: Iterable[Any]) -> list[Any]:
    return [place for place in _places(arrays) if type(place) is not History]


def is_followed_by_autograd(array: Any) -> bool:
    """Whether `array` requires a gradient, or may have a tangent."""
    return is_torch(array) and (
        array.requires_grad or sys.modules["torch"].autograd.forward_ad._current_level >= 0
    )


def requiring_grad(arrays: Sequence[Any]) -> list[Any]:
    """Those of a call's inputs that autograd follows."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in filter(is_torch, arrays)
    ):
        raise UnsupportedError(f"an input has a tangent, which would be lost: {_ADVICE}")
    if not torch.is_grad_enabled():
        return []
    return [x for x in arrays if getattr(x, "requires_grad", False)]


def _is_marked(tensor: Any) -> bool:
    return tensor is not None and isinstance(tensor.grad_fn, _refusal()._backward_cls)


def _mark(result: Any, sources: list[Any]) -> None:
    # PyTorch refuses to mark some views, such as those from `unbind`, or to use them afterwards.
    base = result if result._base is None else result._base
    if base.is_leaf and base.requires_grad:
        if any(source is not result for source in sources):
            raise UnsupportedError(
                f"flexattn has written to a leaf that requires a gradient, but {_ADVICE}"
            )
        return
    inputs = [x._base if _is_marked(x._base) else x for x in sources]
    # A buffer that is written again and again would hold the graphs of all its calls. One that is
    # among the sources twice is an input too.
    if _is_marked(base) and sum(source is result for source in sources) < 2:
        base.detach_()
    _refusal().apply(base, _anything(), *(x for x in inputs if x is not base))


def refuse_backward(results: Iterable[Any], sources: list[Any]) -> None:
    """Records that `results` were computed from `sources`, which require a gradient."""
    for result in _places(results) if sources else ():
        if isinstance(result, History):
            known = set(map(id, result.sources))
            result.sources = [x for x in sources if id(x) not in known] or result.sources
        elif result.is_floating_point() and not result.is_inference():
            _mark(result, sources)


def recorded(
    call: Callable[[], object],
    written: Collection[Any] = (),
    held: Sequence[Guard] = (),
    stream: int | None = None,
) -> list[Any]:
    """Runs a call of the extension, and returns those of its inputs that require a gradient.

    It writes the caller's arrays `written`, of which any may be None. Besides its arguments it
    uses the views that `held` guards. On a GPU its work goes on `stream`.
    """
    if stream:
        CALL.stream = stream
        try:
            return recorded(call, written, held)
        finally:
            CALL.stream = None
    inputs: list[Any] = []
    for guard in held:
        guard.check()
        inputs += guard.arrays
    torch = sys.modules.get("torch")
    if torch is None:
        call()
        return []

    CALL.inputs = inputs
    try:
        call()
    finally:
        CALL.inputs = None
        if written and (tensors := _tensors(written)):
            torch.autograd.graph.increment_version(tensors)
    if inputs and (inputs := requiring_grad(inputs)):
        refuse_backward(written, inputs)
    return inputs

"""Steps as JSON, from which the backward pass of an exported program runs them again.

Saved programs hold this form, with the names of its fields, so it may only grow.
A list or a plain value stands for itself, and any other is an object whose one key is its kind.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from numbers import Integral, Real
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_overridable_functions, resolve_name

from flexattn._errors import InvalidArgumentError

from ._steps import Entry, Source, Step, ancestry


class UnsavableError(Exception):
    """Its message names the value."""


@functools.cache
def _tensor_functions() -> frozenset[Any]:
    return frozenset(itertools.chain(*get_overridable_functions().values()))


def _name_of(function: Any) -> str | None:
    """None unless it only computes. `resolve_name` also knows such functions as torch.load."""
    name: str | None = resolve_name(function)  # type: ignore[no-untyped-call]
    if name is None or "from_file" in name:
        return None
    is_operator = not name.startswith("torch.") or hasattr(torch.ops.aten, name.split(".")[-1])
    is_method = name.startswith("torch.Tensor.")
    is_native = not isinstance(function, FunctionType) and (is_operator or is_method)
    return name if is_native or function in _tensor_functions() else None


def encoded(
    fields: dict[str, Any], sources: list[Tensor], numbers: list[int], device: torch.device
) -> Any:
    """What `json.dumps` takes, for steps that are `without_tensors`. Symbolic integers are added to
    `numbers`, and symbolic floats to `sources`. `device` is the mod's."""
    places: dict[Step, int] = {}

    def of_step(step: Step) -> Any:
        if step.entry is None:
            return {"axes": of(step.axes), "tables": of(step.tables)}
        if (name := _name_of(step.entry.func)) is None:
            raise UnsavableError(f"the function '{step.entry.name}'")
        entry = step.entry._asdict() | {"func": name}
        return {"entry": of(entry), "operands": of(step.operands), "item": step.item}

    def of(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case Integral():  # As NumPy's are.
                return int(value)
            case Real():
                return float(value)
            case list():
                return [*map(of, value)]
            case tuple():
                return {"tuple": [*map(of, value)]}
            case dict():
                return {"dict": {key: of(item) for key, item in value.items()}}
            case slice():
                return {"slice": of([value.start, value.stop, value.step])}
            case Step():
                return {"step": places[value]}
            case Source():
                return {"source": value.place}
            case torch.SymInt():
                numbers.append(value)  # type: ignore[arg-type]
                return {"number": len(numbers) - 1}
            case torch.SymFloat():
                sources.append(torch.scalar_tensor(value, dtype=torch.float64))  # type: ignore[arg-type]
                return {"item": len(sources) - 1}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"constant": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": None if value == device else str(value)}
        if value is Ellipsis:
            return {"ellipsis": None}
        raise UnsavableError(f"an argument of type {type(value).__name__}")

    steps = ancestry(fields["step"])
    places |= {step: place for place, step in enumerate(steps)}
    return {"steps": [*map(of_step, steps)], "fields": of(fields)}


def _function(name: str) -> Any:
    """The reverse of `_name_of`."""
    path = name.removeprefix("torch.") if name.startswith("torch.") else f"ops.{name}"
    try:
        function = operator.attrgetter(path)(torch)
    except AttributeError:
        function = None
    if function is None or _name_of(function) is None:
        raise InvalidArgumentError(
            f"a saved score mod calls {name}, which is no operation of PyTorch"
        )
    return function


def _constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise InvalidArgumentError(f"a saved score mod names torch.{name}, which is no constant")
    return value


def decoded(data: Any, saved: Sequence[Tensor], numbers: Sequence[int]) -> Any:
    """The fields that `encoded` took. `saved` are the sources, and then a tensor or more on the
    mod's device."""
    steps: list[Step] = []
    kinds: dict[str, Any] = {
        "tuple": lambda items: tuple(of(items)),
        "dict": lambda items: {key: of(item) for key, item in items.items()},
        "slice": lambda bounds: slice(*of(bounds)),
        "step": steps.__getitem__,
        "source": Source,
        "number": numbers.__getitem__,
        "item": lambda place: saved[place].item(),
        "constant": _constant,
        "device": lambda name: torch.device(name or saved[-1].device),
        "ellipsis": lambda _: ...,
    }

    def of(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return kinds[kind](content)
        return [*map(of, value)] if isinstance(value, list) else value

    for number, written in enumerate(data["steps"]):
        fields = {key: of(value) for key, value in written.items()}
        if entry := fields.get("entry"):
            fields["entry"] = Entry(**entry | {"func": _function(entry["func"])})
        steps.append(Step(number, frozenset(), None, **fields))
    return of(data["fields"])

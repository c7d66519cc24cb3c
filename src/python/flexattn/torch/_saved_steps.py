"""Steps as JSON, from which the backward pass of an exported program runs them again.

Saved programs hold this form, with the names of its fields, so it may only grow.
A list or a plain value stands for itself, and any other is an object whose one key is its kind.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import resolve_name

from flexattn._errors import InvalidArgumentError

from ._steps import Entry, Source, Step, ancestry


class UnsavableError(Exception):
    """Its message names the value."""


def encoded(
    fields: dict[str, Any], sources: list[Tensor], numbers: list[int], device: torch.device
) -> Any:
    """What `json.dumps` takes, for steps that are `without_tensors`. Symbolic integers are added to
    `numbers`, and symbolic floats to `sources`. `device` is the mod's."""
    places: dict[Step, int] = {}

    def of_step(step: Step) -> Any:
        if step.entry is None:
            return {"axes": of(step.axes), "tables": of(step.tables)}
        if (name := resolve_name(step.entry.func)) is None:  # type: ignore[no-untyped-call]
            raise UnsavableError(f"the function '{step.entry.name}'")
        entry = step.entry._replace(func=name)._asdict()
        return {"entry": of(entry), "operands": of(step.operands), "item": step.item}

    def of(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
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
    """The reverse of `resolve_name`, which gives no function but PyTorch's and operators."""
    path = name.removeprefix("torch.") if name.startswith("torch.") else f"ops.{name}"
    try:
        function = operator.attrgetter(path)(torch)
    except AttributeError:
        function = None
    if function is None or resolve_name(function) is None:  # type: ignore[no-untyped-call]
        raise InvalidArgumentError(f"a saved score mod calls {name}, which PyTorch does not have")
    return function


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
        "constant": lambda name: getattr(torch, name),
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

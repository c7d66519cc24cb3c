"""The tensors that a mod computes with, each of which stands for a traced value.

They are of PyTorch's own class, so a mod that tests types takes the branch that it takes in
PyTorch. They hold no values: a mode takes over every operation on them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode

from ._constructors import CONSTRUCTORS
from ._contractions import CONTRACTIONS
from ._decompositions import decomposition
from ._dtypes import HALF_DTYPES, KINDS, kind_of
from ._program import TooLong, Trace, TraceError, unsupported
from ._recording import unrecorded
from ._registry import ELEMENTWISE, checked, custom_op_body, has_backward, name_of
from ._steps import Entry
from ._tables import Tables, may_be_view
from ._values import Traced, call

# A stand-in is one of these as `vmap` would pass it. Such a tensor has no storage, so code that
# gets round the mode, as TorchScript does, fails instead of computing with a wrong value.
with unrecorded():
    _BASES = {dtype: torch.empty(1, dtype=dtype, device="cpu") for dtype in KINDS}

_VIEWS = {"getitem", "select", "unbind", "squeeze", "unsqueeze", "detach", "data", "alias"}
_VIEWS |= {"view", "reshape", "expand", "view_as", "reshape_as", "expand_as"}
_VIEWS |= {"flatten", "broadcast_to", "narrow", "split", "chunk"}
_VIEWS |= {"permute", "transpose", "swapaxes", "swapdims", "t", "T", "mT"}
_SUMS = {"sum", "prod", "mean", "norm", "vecdot", "outer", *CONTRACTIONS}
# Past so many operations of the library, one of PyTorch's may be faster as a table of pairs.
_LONG_OPERATION = 512
_OWN_METHODS = frozenset(vars(Traced))


def is_stand_in(tensor: Tensor) -> bool:
    """A tensor that torch.vmap has made is none."""
    return _functorch.is_batchedtensor(tensor) and any(
        _functorch.get_unwrapped(tensor) is base for base in _BASES.values()
    )


def _changed_by(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an operation changes in place, or None."""
    if (name[-1] == "_" and name[0] != "_") or name in ("setitem", "__set__"):
        return args[0] if args else None
    if kwargs.get("inplace"):
        return args[0] if args else kwargs.get("input")
    return kwargs.get("out")


def _shares_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other or torch._C._is_alias_of(tensor, other) for other in others)


class StandIns(TorchFunctionMode):
    """The mode under which mods run."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = Tables()
        # By a stand-in's id: itself, which keeps the id its own, and its value.
        self._values: dict[int, tuple[Tensor, Traced]] = {}
        # By a traced value's id: all that share its memory in PyTorch, and whether it is outdated.
        self._aliases: dict[int, list[int]] = {}
        self._outdated: set[int] = set()
        # The real tensors that the kernel is to read, and those that a traced value was added to.
        self._read: list[Tensor] = []
        self._lost: list[Tensor] = []

    def wrap(self, value: Any, operands: Sequence[Tensor] = ()) -> Any:
        """`value` with stand-ins for its traced values. Those of `operands` are used again."""
        if isinstance(value, tuple) and type(value) is not torch.Size:
            return type(value)([*map(self.wrap, value)])
        if not isinstance(value, Traced):
            return value
        for tensor in operands:
            if self._values[id(tensor)][1] is value:
                return tensor
        kind_of(value.dtype)
        tensor = _functorch._add_batch_dim(_BASES[value.dtype], 0, 1)
        self._values[id(tensor)] = tensor, value
        return tensor

    def result_of(self, result: Any, argument: Tensor) -> tuple[Trace, Any]:
        """The trace of a mod that was given `argument`, and the value of its `result`."""
        trace = self._values[id(argument)][1].trace
        if trace.differentiable:
            with torch._C.DisableTorchFunction():
                for tensor, _ in self._values.values():
                    # An autograd.Function leaves these marks on its results, with no operation.
                    if tensor.requires_grad or (not tensor.is_inference() and tensor._version):
                        trace.note_own_backward()
        return trace, self._unwrap(result, [], [])

    def _unwrap(self, value: Any, stand_ins: list[Tensor], real: list[Tensor]) -> Any:
        if isinstance(value, Tensor):
            if (known := self._values.get(id(value))) is None:
                self._check_real(value)
                real.append(value)
                return value
            if id(known[1]) in self._outdated:
                raise unsupported("using a value after a view of it was changed in place")
            stand_ins.append(value)
            return known[1]
        if isinstance(value, (tuple, list)) and type(value) is not torch.Size:
            items = [self._unwrap(item, stand_ins, real) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if type(value) is slice:
            return slice(*self._unwrap((value.start, value.stop, value.step), stand_ins, real))
        return value

    def _check_real(self, tensor: Tensor) -> None:
        if is_stand_in(tensor):
            raise unsupported("a traced value kept from another call")
        if self._lost and _shares_memory(tensor, self._lost):
            raise unsupported("using a real tensor after a traced value has changed it in place")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A mod may call a compiled function, which must then run as it is written.
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()
        kwargs = kwargs or {}
        stand_ins: list[Tensor] = []
        real: list[Tensor] = []
        values = [self._unwrap(value, stand_ins, real) for value in args]
        named = kwargs and {key: self._unwrap(x, stand_ins, real) for key, x in kwargs.items()}
        name = name_of(func)
        target = _changed_by(name, values, named)
        if not stand_ins:
            if isinstance(target, Tensor) and _shares_memory(target, self._read):
                raise unsupported(f"'{name}' on a real tensor that the mod has already read")
            return func(*args, **kwargs)

        trace = self._values[id(stand_ins[0])][1].trace
        if trace.in_function():
            _note_inputs(trace, [*real, *(self._values[id(t)][1] for t in stand_ins)])
        if "::" in name and (body := custom_op_body(name, trace.device)):
            if has_backward(name) and trace.differentiable and torch.is_grad_enabled():
                trace.note_own_backward()
            with self:
                return body(*args, **kwargs)

        entry = Entry(name, func, values, named, target is not None, torch.is_grad_enabled())
        if (result := self.tables.in_advance(trace, entry)) is None:
            if body := decomposition(name, values):
                with self:
                    return checked(name, body, *args, **kwargs)
            name, result = self._traced(trace, entry)
        self._read += real
        if isinstance(target, Tensor):
            self._lost.append(target)
        elif target is not None:
            self._outdated.update(self._aliases.get(id(target), ()))
            self._outdated.discard(id(target))
        if name in _VIEWS and values and _is_view(name, *values):
            self._note_views(values[0], result)
        wrapped = self.wrap(result, stand_ins)
        return iter(wrapped) if func is Tensor.__iter__ else wrapped

    def _traced(self, trace: Trace, entry: Entry, may_stop: bool = True) -> tuple[str, Any]:
        """As `_apply`, but what cannot be traced is left to PyTorch, if it can be."""
        if may_stop and not (trace.is_mask or entry.is_in_place or trace.sizes is None):
            trace.limit = len(trace.lines) + _LONG_OPERATION
        try:
            try:
                operands = self.tables.operands_for(entry)
                name, result = _apply(entry.func, entry.name, operands, entry.kwargs)
            finally:
                trace.limit = -1
        except TooLong:
            result = self.tables.of_pairs(trace, entry)
            return self._traced(trace, entry, False) if result is None else (entry.name, result)
        except TraceError as refusal:
            result = self.tables.instead(trace, entry, refusal)
            if entry.args and isinstance(entry.args[0], Traced) and may_be_view(entry.name):
                self._note_views(entry.args[0], result)
            return entry.name, result
        self.tables.note(entry, name, result)
        if trace.is_mask and _needs_rounding(name, result):
            call("round_to_dtype_", (result,), {})
        return name, result

    def _note_views(self, source: Traced, result: Any) -> None:
        group = self._aliases.setdefault(id(source), [id(source)])
        for view in result if isinstance(result, tuple) else (result,):
            group.append(id(view))
            self._aliases[id(view)] = group


# Nor is Dynamo to compile the tracer, once it has given up on such a function.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    StandIns.__torch_function__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)


def _note_inputs(trace: Trace, operands: Sequence[Any]) -> None:
    """Refuses the backward pass if these operands, in an autograd.Function, may have gradients.

    Their tensors become tables even if the result needs none of their values. Autograd then knows
    that the call has to do with them.
    """
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand.is_floating_point():
                trace.capture(operand)
                trace.note_own_backward()
        elif operand.carries_gradient() and 0 not in operand.shape:
            operand.at([0] * operand.ndim)
            trace.note_own_backward()


def _needs_rounding(name: str, result: Any) -> bool:
    if not isinstance(result, Traced) or result.dtype not in HALF_DTYPES:
        return False
    plain = name.strip("_").removeprefix("linalg_")
    return plain in ELEMENTWISE or plain in _SUMS or name.startswith("__r")


def _is_view(name: str, source: Any, *rest: Any) -> bool:
    """Indexing by a tensor makes a copy."""
    if name == "getitem":
        items = rest[0] if type(rest[0]) is tuple else rest
        if any(isinstance(item, (Traced, Tensor)) for item in items):
            return False
    return isinstance(source, Traced)


def _apply(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, Any]:
    """The operation's name, or that of the attribute that it reads, and its result."""
    if name == "__get__":
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if not hasattr(args[0], name):
            raise unsupported(f"the attribute '{name}'")
        return name, getattr(args[0], name)
    if name in ("__repr__", "__format__"):
        return name, repr(args[0])
    if name == "__iter__":
        return "unbind", tuple(args[0])
    if func in CONSTRUCTORS:
        return name, CONSTRUCTORS[func](*args, **kwargs)
    if name in _OWN_METHODS and name != "where" and args and isinstance(args[0], Traced):
        return name, getattr(args[0], name)(*args[1:], **kwargs)
    return name, Traced.__torch_function__(func, (), args, kwargs)

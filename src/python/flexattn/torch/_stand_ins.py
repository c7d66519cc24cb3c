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
from ._dtypes import HALF_DTYPES, KINDS, kind_of
from ._program import Trace, unsupported
from ._recording import unrecorded
from ._registry import ELEMENTWISE, custom_op_body, has_backward, name_of
from ._values import Traced, call

# A stand-in is one of these as `vmap` would pass it. Such a tensor has no storage, so code that
# gets round the mode, as TorchScript does, fails instead of computing with a wrong value.
with unrecorded():
    _BASES = {dtype: torch.empty(1, dtype=dtype, device="cpu") for dtype in KINDS}

_VIEWS = {"getitem", "select", "unbind", "squeeze", "unsqueeze", "detach", "data", "alias"}
_VIEWS |= {"view", "reshape", "expand", "view_as", "reshape_as", "expand_as"}
_SUMS = {"sum", "prod", "mean", "norm", "dot", "vdot", "inner", "matmul"}
_OWN_METHODS = frozenset(vars(Traced))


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
        if type(value) is tuple:
            return tuple(map(self.wrap, value))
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
        if _functorch.is_batchedtensor(tensor):
            raise unsupported("a traced value kept from another call, or a tensor of torch.vmap,")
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
        if "::" in name:
            if has_backward(name) and trace.differentiable and torch.is_grad_enabled():
                trace.note_own_backward()
            with self:
                return custom_op_body(name, trace.device)(*args, **kwargs)

        name, result = _apply(func, name, values, named)
        if trace.is_mask and _needs_rounding(name, result):
            call("round_to_dtype_", (result,), {})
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

    def _note_views(self, source: Traced, result: Any) -> None:
        group = self._aliases.setdefault(id(source), [id(source)])
        for view in result if type(result) is tuple else (result,):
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

"""The parameters of frozen layers: tensors that can be computed with, but not changed."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

from flexattn._errors import UnsupportedError

from . import _products
from ._guards import Guard, Outside
from ._recording import unrecorded


def refuse_change(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} would change a parameter of a frozen layer: load the model again, change it, and "
        "then freeze it"
    )


class Packing(NamedTuple):
    """Where in a Product a weight lies. It is `exact` if that has the original values."""

    layer: int
    transposed: bool
    exact: bool


def _of_a_copy(name: str) -> Any:
    """A method that looks at a tensor's memory, of which the dispatcher does not hear."""
    return lambda self, *args, **options: getattr(self.readable().clone(), name)(*args, **options)


class ReadOnly(Tensor):
    """`inner` has its values, or if it has a `packing` is the handle of the Product that has."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    inner: Tensor
    packing: Packing | None
    # It keeps the handle's product alive. The compiler's copies have none.
    product: _products.Product | None = None
    guard: Guard
    lent: weakref.ref[Tensor] | None = None  # Its latest copy.

    @staticmethod
    def of(inner: Tensor, packing: Packing | None = None, like: Any = None) -> ReadOnly:
        """`like` is a packed weight's shape and dtype."""
        shape, dtype = (inner.shape, inner.dtype) if packing is None else like
        layout = {"strides": inner.stride()} if packing is None else {}
        tensor = Tensor._make_wrapper_subclass(
            ReadOnly, shape, dtype=dtype, device=inner.device, **layout
        )
        tensor.inner, tensor.packing, tensor.guard = inner, packing, Guard()
        return tensor

    def readable(self) -> Tensor:
        if self.packing is None:
            return self.inner
        return _products.unpack(self.inner, *self.packing[:2], self.shape, self.dtype)

    def lend(self, state: dict[str, Any]) -> Tensor:
        """An ordinary copy for a state_dict, in which tied tensors stay one."""
        copy = self.lent and self.lent()
        if copy is None or not any(copy is tensor for tensor in state.values()):
            self.guard.settle()
            with unrecorded():
                copy = self.inner.clone() if self.packing is None else self.readable()
            self.guard.watch(Outside(copy))
            self.lent = weakref.ref(copy)
        return copy

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["inner"], (self.packing and tuple(self.packing), self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: Any, shape: Any, _: Any) -> Tensor:
        return ReadOnly.of(tensors["inner"], rest[0] and Packing(*rest[0]), (shape, rest[1]))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[place] if place < len(args) else kwargs.get(argument.name)
                if _pytree.tree_any(lambda x: isinstance(x, ReadOnly), written):
                    refuse_change(str(func))
        source = args[0] if func.is_view else None
        if func is torch.ops.aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):
                alias = ReadOnly.of(args[0].inner, args[0].packing, (args[0].shape, args[0].dtype))
            alias.product = args[0].product
            return alias
        values, kwargs = _pytree.tree_map_only(ReadOnly, ReadOnly.readable, (args, kwargs))
        result = func(*values, **kwargs)
        if not isinstance(source, ReadOnly):
            return result
        # What is written to a view would be lost, or would not reach the packed weight.
        with torch.inference_mode(source.is_inference()):
            return _pytree.tree_map_only(
                Tensor,
                lambda x: ReadOnly.of(x) if torch._C._is_alias_of(x, values[0]) else x,
                result,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif value is not self:
            refuse_change("assigning to `data`")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.readable().numpy(force=force)
        array.flags.writeable = False
        return array

    tolist, __dlpack__ = _of_a_copy("tolist"), _of_a_copy("__dlpack__")
    __reduce_ex__ = _of_a_copy("__reduce_ex__")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnly(shape={list(self.shape)}, dtype={self.dtype})"


def _give_the_values(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        tensor = state.get(prefix + name)
        # With keep_vars it is its own.
        if isinstance(own, ReadOnly) and isinstance(tensor, ReadOnly) and tensor is not own:
            if own.packing is not None and not own.packing.exact:
                raise UnsupportedError(
                    f"{prefix}{name} was rounded or pruned when it was frozen, and its original "
                    "values are gone: save the model before it is frozen"
                )
            state[prefix + name] = own.lend(state)


def install(module: torch.nn.Module, name: str, tensor: ReadOnly) -> None:
    """Replaces a parameter or buffer. The module's state_dict has ordinary tensors all the same."""
    if name in module._parameters:
        tensor._is_param = True  # type: ignore[attr-defined]  # For isinstance.
    slots: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
    slots[name] = tensor
    if _give_the_values not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_give_the_values)

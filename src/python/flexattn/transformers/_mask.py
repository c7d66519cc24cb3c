"""The mask interface: a model's mask function, traced once for all layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree
from transformers import masking_utils

from flexattn import _core
from flexattn._block_mask import BlockMask
from flexattn._errors import UnsupportedError
from flexattn._mods import MaskMod
from flexattn.torch import create_block_mask
from flexattn.torch._program import Program, table_name
from flexattn.torch._tracer import Mod, trace_mod

from ._call import Step, both

_NO_VALUES = (
    "this model computes with its attention mask, which it cannot do under torch.compile with "
    "attn_implementation='flexattn'"
)


class GraphMask:
    """A mask that is made under torch.compile.

    It is not itself a BlockMask, since a model that computes with its mask may take one of those
    as a sign that flex_attention is in use, and drop it.
    """

    ndim = 4

    def __init__(self, blocks: Any, shape: Sequence[int]) -> None:
        self.blocks, self.shape = blocks, shape

    @property
    def dtype(self) -> torch.dtype:
        raise UnsupportedError(_NO_VALUES)

    def __eq__(self, other: object) -> bool:
        raise UnsupportedError(_NO_VALUES)

    __hash__ = object.__hash__


def _of_the_values(name: str) -> Any:
    """A method that looks at a tensor's memory, of which the dispatcher does not hear."""
    return lambda mask, *args, **options: getattr(values_of(mask), name)(*args, **options)


class FunctionMask(Tensor):
    """An additive `[batch, 1, q_len, kv_len]` mask that has no storage.

    Attention reads its program. A model that computes with its mask gets the values that eager
    attention would, and from then on they are the mask, since the model may have changed them.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    text: str
    # The attributes that hold the program's tables: torch.compile looks for tensors by name.
    table_names: tuple[str, ...]
    # No query sees a key from this one on.
    used_keys: int
    step: Step | None = None
    make_values: Callable[[], Tensor] | None = None
    dense: Tensor | None = None

    @staticmethod
    def of(program: Program, shape: Sequence[int], dtype: torch.dtype) -> FunctionMask:
        device = program.tables[-1].device
        mask = Tensor._make_wrapper_subclass(FunctionMask, shape, dtype=dtype, device=device)
        mask.text, mask.used_keys = program.text, shape[3]
        mask.table_names = tuple(map(table_name, range(len(program.tables))))
        vars(mask).update(zip(mask.table_names, program.tables, strict=True))
        return mask

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return list(self.table_names), (self.text, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tables: dict[str, Tensor], rest: Any, shape: Any, _: Any) -> Tensor:
        return FunctionMask.of(Program(rest[0], list(tables.values())), shape, rest[1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler's copies have only the program.
        if func is torch.ops.aten.detach.default and args[0].make_values is None:
            return FunctionMask.of(program_of(args[0]), args[0].shape, args[0].dtype)
        dense_args, kwargs = _pytree.tree_map_only(FunctionMask, values_of, (args, kwargs or {}))
        result = func(*dense_args, **kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], FunctionMask):
            return _python_dispatch.return_and_correct_aliasing(func, args, kwargs, args[0])
        return result

    tolist, numpy = _of_the_values("tolist"), _of_the_values("numpy")
    __array__, __dlpack__ = _of_the_values("__array__"), _of_the_values("__dlpack__")
    __reduce_ex__, __deepcopy__ = _of_the_values("__reduce_ex__"), _of_the_values("__deepcopy__")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FunctionMask(shape={list(self.shape)})"


def program_of(mask: FunctionMask) -> Program:
    """Its positions count from the first query and the first key of the call."""
    return Program(mask.text, [getattr(mask, name) for name in mask.table_names])


def values_of(mask: FunctionMask) -> Tensor:
    if mask.dense is None:
        if mask.make_values is None:
            raise UnsupportedError(_NO_VALUES)
        mask.dense = mask.make_values()
    return mask.dense


# What a traced mask function calls its positions, until `_placed` says what they are.
_POSITIONS = ("b", "head", "row", "column")


def _placed(text: str, q: str = "q", kv: str = "kv") -> str:
    """transformers' masks are the same for every head."""
    return f"(head:=0,row:={q},column:={kv},{text})[-1]"


def _mod(text: str, tables: Sequence[Tensor]) -> MaskMod:
    captures = [_core.Captured(table, table_name(number)) for number, table in enumerate(tables)]
    return MaskMod(_core.MaskMod.parse_pytorch(text, captures))


def _used_keys(program: Program, shape: Sequence[int], q_offset: int, kv_offset: int) -> int:
    """Leaves out the keys after the last query, a static cache's free slots, if all are hidden."""
    batch, _, q_len, kv_len = shape
    written = max(q_offset + q_len - kv_offset, 0)
    if written >= kv_len or 0 in shape:
        return kv_len
    text = _placed(program.text, q=f"q+{q_offset}", kv=f"kv+{kv_offset + written}")
    rest = BlockMask.create(_mod(text, program.tables), q_len, kv_len - written, batch=batch)
    return written if rest.sparsity() == 100 else kv_len


def _dense(originals: list[Tensor], copies: list[Tensor], keys: Any, **arguments: Any) -> Tensor:
    """`keys` are the dispatcher's when the mask was made: inside `__torch_dispatch__`, those that
    vmap needs are off."""
    with torch._C._ForceDispatchKeyGuard(*keys):
        if not all(map(torch.equal, originals, copies)):
            raise UnsupportedError(
                "the model computes with its attention mask, but a tensor that the mask function "
                "reads has changed since the mask was made"
            )
        return masking_utils.eager_mask(**arguments).contiguous()


def _in_graph(
    function: Mod, padding: Tensor | None, shape: Sequence[int], offsets: Any, device: Any
) -> GraphMask:
    """Under torch.compile values are unknown, so the offsets stay tensors."""
    q_offset, kv_offset = (x.clone() if isinstance(x, Tensor) else x for x in offsets)
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, shape[3], kv_offset)

    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        visible = function(b, h * 0, q + q_offset, kv + kv_offset)
        return visible if padding is None else visible & padding[b, kv + kv_offset]

    return GraphMask(create_block_mask(mask_mod, shape[0], None, shape[2], shape[3], device), shape)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Mod = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    **_: Any,
) -> Any:
    """The mask for `attention_forward`, or None if nothing is hidden and the model allows that.

    `attention_mask` is `[batch, positions]`, false for padding; positions past its end are hidden.
    The result keeps the present values of the offsets and of every tensor that the mask reads.
    """
    if isinstance(attention_mask, GraphMask):  # An outer model has made it already.
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    may_skip = (
        allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function
    )
    if may_skip and attention_mask is None:
        return None
    padding = None if attention_mask is None else attention_mask.bool()
    if torch.compiler.is_compiling():
        return _in_graph(mask_function, padding, shape, (q_offset, kv_offset), device)

    device, q_offset, kv_offset = torch.device(device), int(q_offset), int(kv_offset)
    traced = trace_mod(mask_function, device, False, names=_POSITIONS)
    copies = [table.detach().clone() for table in traced.tables]
    program = Program(traced.text, copies)
    used = _used_keys(program, shape, q_offset, kv_offset) if device.type == "cpu" else kv_length
    if padding is not None:
        known = padding.shape[1]
        padding = torch.nn.functional.pad(padding, (0, max(kv_offset + kv_length - known, 0)))
        if not padding[:, kv_offset : kv_offset + used].all():
            entry = "0" if len(padding) == 1 else "b"
            program = both(program, f"{table_name(len(copies))}[{entry},column]", [padding])
            used = min(used, max(known - kv_offset, 0))
        elif may_skip:
            return None

    # With the offsets in tables, the steps of a compiled model share one graph.
    count = len(program.tables)
    text = _placed(program.text, q=f"q+{table_name(count)}", kv=f"kv+{table_name(count + 1)}")
    offsets = [torch.tensor(offset, device=device) for offset in (q_offset, kv_offset)]
    mask = FunctionMask.of(Program(text, [*program.tables, *offsets]), shape, dtype)
    mask.used_keys = used
    if device.type == "cpu":
        mask.step = Step(
            (batch_size, q_length, kv_length),
            mask_mod=_mod(_placed(program.text), program.tables),
            q_offset=q_offset,
            kv_offset=kv_offset,
            kv_lens=None if used == kv_length else [used] * batch_size,
        )
    mask.make_values = functools.partial(
        _dense,
        traced.tables,
        copies,
        (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=padding,
        dtype=dtype,
        device=device,
        use_vmap=use_vmap,
    )
    return mask

"""Weights that are packed once for the GEMM kernels, and a store of a model's constants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, cast

from flexattn import _core
from flexattn._arrays import (
    Array,
    ArrayLike,
    ArrayT,
    DTypeLike,
    DTypeName,
    Immutable,
    NumpyArray,
    Tensor,
    dtype_name,
    returned_like,
    shape_of,
)
from flexattn._attention import compute
from flexattn._autograd import refuse_backward, requiring_grad
from flexattn._block_mask import BlockMask
from flexattn._memory import view_of
from flexattn._mods import MaskMod, ScoreMod
from flexattn._options import GemmProvider, Isa
from flexattn._safetensors import Path, SafetensorsFile

if TYPE_CHECKING:
    from typing_extensions import Unpack


class FreezeOptions(TypedDict, total=False):
    dtype: DTypeLike
    """How it is stored: f32, bf16, f16 or i8. The default is the weight's own dtype."""
    threads: int | None
    max_isa: Isa | None
    """This and `gemm` fix its layout, and so every later call's code."""
    gemm: GemmProvider | None


def freeze_fields(options: FreezeOptions) -> dict[str, object]:
    dtype = options.get("dtype")
    return {**options, "dtype": None if dtype is None else dtype_name(dtype)}


class FrozenWeight(Immutable):
    """A weight in the layout of the kernels that multiply it: one copy, for any number of rows.
    Blocks that hold only zeros are neither stored nor multiplied. Immutable.

    Make one with `freeze`.
    """

    __slots__ = ("_handle",)

    def __init__(self, handle: _core.FrozenWeight) -> None:
        if not isinstance(handle, _core.FrozenWeight):
            raise TypeError("make a FrozenWeight with FrozenWeight.freeze")
        self._handle = handle

    @staticmethod
    def freeze(
        *parts: Array, scales: ArrayLike | None = None, **options: Unpack[FreezeOptions]
    ) -> FrozenWeight:
        """Packs a weight `[out_features, in_features]`, or stacks several, such as Q, K and V.
        They are not needed afterwards. `scales` are those of a weight that is i8 already.
        A frozen weight is a constant, and has no gradient."""
        fields = {**freeze_fields(options), "scales": scales}
        return FrozenWeight(
            _core.FrozenWeight.freeze([_core.Tensor(part) for part in parts], fields)
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Output features, and input features."""
        return self._handle.shape()

    @property
    def dtype(self) -> DTypeName:
        """How it is stored."""
        return dtype_name(self._handle.dtype())

    @property
    def provider(self) -> GemmProvider:
        """Whose code multiplies by it."""
        return cast(GemmProvider, self._handle.provider())

    @property
    def isa(self) -> Isa:
        """The instruction set of that code."""
        return cast(Isa, self._handle.isa())

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._handle.bytes()

    def sparsity(self) -> float:
        """The percentage, 0 to 100, of its elements that lie in blocks which it left out."""
        return self._handle.sparsity()

    def unpack(self) -> NumpyArray:
        """A new f32 array of the values that it multiplies by."""
        return Tensor(self._handle.unpack()).numpy()

    def __repr__(self) -> str:
        return f"FrozenWeight(shape={self.shape}, dtype={self.dtype!r}, nbytes={self.nbytes})"


def handle_of_weight(weight: FrozenWeight, name: str) -> _core.FrozenWeight:
    if not isinstance(weight, FrozenWeight):
        raise TypeError(f"{name} is a {type(weight).__name__}: pack it with FrozenWeight.freeze")
    return weight._handle


def linear(
    x: ArrayT,
    weight: FrozenWeight,
    bias: ArrayLike | None = None,
    *,
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    threads: int | None = None,
) -> ArrayT:
    """x weight^T + bias + residual, summed in float32 and rounded once.

    `x` is `[..., in_features]`. `out` may be the very array that `x` or `residual` is.
    """
    handle = handle_of_weight(weight, "weight")
    fields = {
        "bias": bias,
        "residual": residual,
        "threads": threads,
        "out": out,
        "out_dtype": out_dtype,
    }
    return compute(
        x,
        lambda: shape_of(x, "x")[:-1] + weight.shape[:1],
        fields,
        False,
        lambda result: _core.linear(x, handle, result, fields),
    )


def prune_blocks(weight: ArrayT, sparsity: float, block: tuple[int, int] = (64, 64)) -> ArrayT:
    """A copy of `weight` in which `sparsity` percent of the blocks, those of least mean square,
    are zero. This changes what a model computes."""
    pruned = Tensor(_core.prune_blocks(_core.Tensor(weight), sparsity, *block))
    result = returned_like(weight, pruned)
    refuse_backward((result,), requiring_grad((weight,)))
    return result


@dataclass(frozen=True)
class FreezeRequest:
    """A weight to freeze."""

    name: str
    """The entry that the weight will be."""
    parts: Sequence[str] = ()
    """Tensors to stack into one new weight called `name`. The default is the entry `name`."""
    scales: str = ""
    """The tensor that holds the scales of a weight that is i8 already."""


class FreezeEntry(NamedTuple):
    name: str
    outcome: Literal["freed", "kept", "skipped"]
    reason: str
    nbytes: int


@dataclass(frozen=True)
class FreezeReport:
    """What freezing did. It prints as a table."""

    entries: list[FreezeEntry]
    """For each original: its name, outcome, the reason for that, and its bytes."""
    freed_bytes: int
    """Of the originals that the store let go of. An array that Python still holds stays valid."""
    kept_bytes: int
    """Of the originals that were kept."""
    packed_bytes: int
    """Of the new weights."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


Constant: TypeAlias = Tensor | FrozenWeight | MaskMod | ScoreMod | BlockMask
ConstantKind: TypeAlias = Literal[
    "tensor", "frozen", "pruned", "mask_mod", "score_mod", "block_mask", "unreadable"
]
_KINDS: tuple[ConstantKind, ...] = (
    "tensor",
    "frozen",
    "pruned",
    "mask_mod",
    "score_mod",
    "block_mask",
    "unreadable",
)
_WRAPPERS: dict[type, Any] = {
    _core.Tensor: Tensor,
    _core.FrozenWeight: FrozenWeight,
    _core.MaskMod: MaskMod,
    _core.ScoreMod: ScoreMod,
    _core.BlockMask: BlockMask,
}


class Constants:
    """A model's constants by name: arrays, frozen weights, mods and block masks.

    `store[name] = value` adds or replaces one, and views an array without copying it. Any thread
    may call any method: one that changes the store waits for the others.
    """

    def __init__(self) -> None:
        self._handle = _core.Constants()

    def _checked(self) -> _core.Constants:
        """The store, once it is known that the memory of its arrays is still there."""
        for name in self:
            if self.kind(name) == "tensor":
                self.tensor(name)._checked()
        return self._handle

    def load(self, file: SafetensorsFile | Path, prefix: str = "") -> None:
        """Adds the file's tensors whose names start with `prefix`: all of them, or none."""
        opened = file if isinstance(file, SafetensorsFile) else SafetensorsFile(file)
        self._handle.load(opened._handle, prefix)

    def __setitem__(self, name: str, value: Constant | Array) -> None:
        self._handle.set(
            name, value._handle if isinstance(value, Constant) else view_of(value, name)
        )

    def __getitem__(self, name: str) -> Any:
        """A Tensor, FrozenWeight, MaskMod, ScoreMod or BlockMask."""
        if name not in self:
            raise KeyError(name)
        handle = self._handle.get(name, False)
        return _WRAPPERS[type(handle)](handle)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._handle.erase(name)

    def __contains__(self, name: str) -> bool:
        return self._handle.contains(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._handle.names())

    def __len__(self) -> int:
        return len(self._handle.names())

    def kind(self, name: str) -> ConstantKind:
        """A "pruned" name is that of a tensor which was frozen under another name, and freed.
        An "unreadable" one is that of a file's tensor whose dtype or rank the library lacks."""
        return _KINDS[self._handle.kind(name)]

    def tensor(self, name: str) -> Tensor:
        """A tensor, or the original of a frozen weight if it was kept."""
        return Tensor(cast(_core.Tensor, self._handle.get(name, True)))

    def freeze(
        self, weights: str | Iterable[str | FreezeRequest], **options: Unpack[FreezeOptions]
    ) -> FreezeReport:
        """Packs the weights one by one, and lets go of each original before it packs the next,
        unless another entry, a mod or a Tensor shares its memory. An array that Python still
        refers to stays valid in any case."""
        requests = [
            vars(FreezeRequest(weight) if isinstance(weight, str) else weight)
            for weight in ([weights] if isinstance(weights, str) else weights)
        ]
        entries, *totals = self._checked().freeze(requests, freeze_fields(options))
        return FreezeReport([FreezeEntry(*entry) for entry in entries], *totals)  # type: ignore[arg-type]

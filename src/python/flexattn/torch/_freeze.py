"""freeze: puts a model's linear layers on packed weights, one product at a time."""

from __future__ import annotations

import collections
import ctypes
import fnmatch
import mmap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from flexattn._arrays import DTypeLike, dtype_name
from flexattn._errors import InvalidArgumentError
from flexattn._weights import FreezeEntry, FreezeReport, FrozenWeight, prune_blocks

from . import _forwards, _read_only
from ._dtypes import HALF_DTYPES, PLAIN_TENSORS
from ._frozen import (
    FrozenLayer,
    Part,
    activation_name,
    frozen_class,
    fused_class,
    is_transposed,
)
from ._guards import Guard, Outside, span_of
from ._modules import has_hooks
from ._norms import quicken_norms
from ._products import Product
from ._read_only import Packing, ReadOnly
from ._recording import unrecorded

_Model = TypeVar("_Model", bound=nn.Module)
# A module, and the name of one of its parameters or buffers.
_Slot = tuple[nn.Module, str]

_STORED = ("f32", "bf16", "f16", "i8")
_BLOCK = 64  # The side of the blocks that a frozen weight can leave out.
# Freed memory of this size is worth a search of the allocator's heaps.
_LEAST_TRIMMED = 1 << 18
_LIBC = ctypes.CDLL(None)
_MADV_PAGEOUT = 21


class _Group(NamedTuple):
    """The layers of one product. With a `fusion`, they and an activation are `parent`'s."""

    layers: list[Any]
    parent: nn.Module | None = None
    fusion: _forwards.Fusion | None = None


def _why_not(layer: Any) -> str | None:
    if isinstance(layer, FrozenLayer):
        return "it is frozen already"
    if has_hooks(layer):
        return "it has hooks"
    if hasattr(layer, "parametrizations") or not {"weight", "bias"} <= layer._parameters.keys():
        return "its parameters are computed"
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    is_conv1d = (owner.__module__, owner.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if "forward" in vars(layer) or not (owner is nn.Linear or is_conv1d):
        return "it has a forward of its own"
    weight, bias = layer.weight, layer.bias
    if type(weight) not in PLAIN_TENSORS or (bias is not None and type(bias) not in PLAIN_TENSORS):
        return "its parameters are of a subclass"
    if not weight.is_cpu or weight.layout is not torch.strided:
        return "its weight is not dense and on the CPU"
    if weight.dtype not in (torch.float32, *HALF_DTYPES):
        return f"its weight is {weight.dtype}"
    if weight.dim() != 2 or weight.numel() == 0:
        return f"its weight has the shape {list(weight.shape)}"
    expected = (_matrix(layer).shape[:1], weight.dtype, weight.device)
    if bias is not None and (bias.shape, bias.dtype, bias.device) != expected:
        return "its bias does not match its weight"
    return None


def _values(tensor: Tensor) -> Tensor:
    return tensor.inner if isinstance(tensor, ReadOnly) else tensor


def _matrix(layer: Any) -> Tensor:
    """`[out_features, in_features]`"""
    weight = _values(layer.weight).detach()
    return weight.T if is_transposed(layer) else weight


def _reasons(model: nn.Module, skip: Sequence[str]) -> dict[nn.Module, str | None]:
    """For each linear layer, why it is left alone, or None."""
    reasons = {
        module: _why_not(module)
        for module in model.modules()
        if isinstance(module, nn.Linear) or is_transposed(module)
    }
    for parent in model.modules():
        for name, child in parent.named_children():
            if reasons.get(child, "") is None and name in _forwards.weights_read(parent.__class__):
                reasons[child] = f"{type(parent).__name__} computes with its weight"
    named = [(n, m) for n, m in model.named_modules(remove_duplicate=False) if m in reasons]
    for pattern in skip:
        matches = [layer for name, layer in named if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise InvalidArgumentError(f"skip has {pattern!r}, which names no linear layer")
        reasons.update(dict.fromkeys(matches, "it is in `skip`"))
    return reasons


def _groups(model: nn.Module, layers: Iterable[nn.Module]) -> list[_Group]:
    free, groups = dict.fromkeys(layers), []

    def take(group: _Group) -> None:
        members = group.layers
        if len(free.keys() & members) == len(members) and (
            len({(_matrix(layer).shape[1], layer.weight.dtype) for layer in members}) == 1
        ):
            groups.append(group)
            for layer in members:
                del free[layer]

    for parent in model.modules():
        children = {name: child for name, child in parent.named_children() if child in free}
        if not children or "forward" in vars(parent):
            continue
        members = (vars(parent) | parent._modules).items()
        activations = frozenset(name for name, member in members if activation_name(member))
        if fusion := _forwards.fusion_of(type(parent).forward, frozenset(children), activations):
            take(_Group([children[name] for name in fusion.layers], parent, fusion))
        for names in _forwards.siblings(parent.__class__):
            if len(found := [children[n] for n in names if children.get(n) in free]) > 1:
                take(_Group(found))
    return groups + [_Group([layer]) for layer in free]


def _slots(model: nn.Module) -> dict[_Slot, Tensor]:
    return {
        (module, name): tensor
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if type(tensor) in PLAIN_TENSORS and tensor.is_cpu and tensor.layout is torch.strided
        if not tensor.is_nested and tensor.numel() > 0
    }


def _sharers(model: nn.Module) -> dict[_Slot, list[_Slot]]:
    """For each tensor of the model, all whose memory overlaps with its own, itself included."""
    found: dict[_Slot, list[_Slot]] = {}
    cluster: list[_Slot] = []
    end = 0
    for slot, tensor in sorted(_slots(model).items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() >= end:
            cluster = []
        end = max(end, tensor.data_ptr() + span_of(tensor))
        cluster.append(slot)
        found[slot] = cluster
    return found


def _make_private(slots: Sequence[_Slot], guard: Guard) -> list[Outside]:
    """Replaces these tensors by read-only copies. Those that are one view become one tensor."""
    copies: dict[tuple[Any, ...], ReadOnly] = {}
    originals = []
    for module, name in slots:
        tensor = getattr(module, name)
        view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in copies:
            copies[view] = ReadOnly.of(tensor.detach().clone())
            copies[view].guard = guard
            originals.append(Outside(tensor))
            _page_out(tensor)
        _read_only.install(module, name, copies[view])
    return originals


def _protect(slots: Sequence[_Slot]) -> None:
    """For tensors that overlap, and stay in the model. Nothing can write to them afterwards."""
    if slots and not isinstance(getattr(*slots[0]), ReadOnly):
        guard = Guard()
        for original in _make_private(slots, guard):
            guard.watch(original)


def _page_out(weight: Tensor) -> None:
    """A checkpoint's file stays mapped, and its pages resident, for as long as any tensor of it
    lives. This is only advice, which changes no value."""
    if (
        weight.nbytes >= mmap.PAGESIZE
        and weight.is_contiguous()
        and not weight.untyped_storage().resizable()
    ):
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = weight.data_ptr() + weight.nbytes - start
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def _trim(freed_bytes: int) -> None:
    """glibc would keep the originals' memory, and packed weights do not use it."""
    if freed_bytes >= _LEAST_TRIMMED and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


class _Freezer:
    def __init__(self, model: nn.Module, dtype: str | None, sparsity: float) -> None:
        self._dtype, self._sparsity = dtype, sparsity
        self._sharers = _sharers(model)
        self._largest = max((tensor.nbytes for tensor in _slots(model).values()), default=0)
        self._names = {module: name for name, module in model.named_modules()}
        self.entries: dict[nn.Module, FreezeEntry] = {}
        self.packed_bytes = 0

    def growth(self, group: _Group) -> tuple[bool, int]:
        """The order in which the least memory is needed: what is kept comes last."""
        is_kept = any(len(self._sharers[layer, "weight"]) > 1 for layer in group.layers)
        return is_kept, sum(layer.weight.nbytes for layer in group.layers)

    def _pack(self, layers: Sequence[Any]) -> FrozenWeight:
        matrices = [_matrix(layer) for layer in layers]
        if self._sparsity:
            matrices = [prune_blocks(matrix, self._sparsity) for matrix in matrices]
        return FrozenWeight.freeze(*matrices, dtype=self._dtype)

    def run(self, group: _Group) -> None:
        layers, size = group.layers, self.growth(group)[1]
        features = [len(_matrix(layer)) for layer in layers]
        for layer in layers:
            _protect(self._sharers.get((layer, "bias"), ()))
            if len(sharers := self._sharers[layer, "weight"]) > 1:
                _protect(sharers)
                _trim(size)
        # A stack is packed while all of its originals exist.
        if size > self._largest or (self._sparsity and any(n % _BLOCK for n in features[:-1])):
            weights = [self._pack([layer]) for layer in layers]
        else:
            weights = [self._pack(layers)]
        freed = {x: Outside(x.weight) for x in layers if not isinstance(x.weight, ReadOnly)}
        for layer in freed:
            _page_out(layer.weight)
        self._install(group, weights, features)
        while freed:
            layer = next(iter(freed))
            layer.weight.guard.watch(freed.pop(layer))
        _trim(size)

    def _install(self, group: _Group, weights: list[FrozenWeight], features: list[int]) -> None:
        layers, bias = group.layers, None
        if any(layer.bias is not None for layer in layers):
            biases = [
                torch.zeros(count, device="cpu") if layer.bias is None else _values(layer.bias)
                for layer, count in zip(layers, features, strict=True)
            ]
            bias = torch.cat(biases)
        guards = [
            [
                t.guard if isinstance(t, ReadOnly) else Guard()
                for t in (x.weight, x.bias)
                if t is not None
            ]
            for x in layers
        ]
        product = Product(weights, features, bias, layers[0].weight.dtype, guards)
        self.packed_bytes += sum(weight.nbytes for weight in weights)
        for index, layer in enumerate(layers):
            old, in_features = layer.weight, _matrix(layer).shape[1]
            self.entries[layer] = self._entry(group, layer)
            if not isinstance(old, ReadOnly):
                exact = not self._sparsity and self._dtype in (None, "f32", dtype_name(old.dtype))
                packing = Packing(index, is_transposed(layer), exact)
                new = ReadOnly.of(product.handle, packing, (old.shape, old.dtype))
                new.product, new.guard = product, guards[index][0]
                _read_only.install(layer, "weight", new)
            part = Part(product, index, layer.weight, layer.bias, old.dtype, in_features)
            layer._flexattn_part, layer.__class__ = part, frozen_class(layer.__class__)
        if group.parent is not None:
            group.parent.__class__ = fused_class(group.parent.__class__, group.fusion)

    def _entry(self, group: _Group, layer: Any) -> FreezeEntry:
        notes = []
        if others := [self._names[x].rpartition(".")[2] for x in group.layers if x is not layer]:
            notes.append(f"one product with {', '.join(others)}")
        if group.fusion is not None:
            activation = activation_name(getattr(group.parent, group.fusion.activation))
            notes.append(f"{'gated by' if others else 'with'} {activation}")
        sharers = [slot for slot in self._sharers[layer, "weight"] if slot != (layer, "weight")]
        notes += [f"shared with {self._names[module]}.{name}" for module, name in sharers[:1]]
        outcome: Any = "kept" if sharers else "freed"
        return FreezeEntry(self._names[layer], outcome, "; ".join(notes), layer.weight.nbytes)


def _report(entries: list[FreezeEntry], packed_bytes: int) -> FreezeReport:
    totals = collections.Counter[str]()
    for entry in entries:
        totals[entry.outcome] += entry.nbytes
    width = max((len(entry.name) for entry in entries), default=0)
    lines = [f"{e.name:{width}}  {e.outcome:7}  {e.reason}".rstrip() for e in entries]
    frozen = sum(entry.outcome != "skipped" for entry in entries)
    lines.append(
        f"{frozen} of {len(entries)} linear layers frozen: {packed_bytes / 1e6:.1f} MB packed, "
        f"{totals['freed'] / 1e6:.1f} MB freed, {totals['kept'] / 1e6:.1f} MB kept"
    )
    return FreezeReport(entries, totals["freed"], totals["kept"], packed_bytes, "\n".join(lines))


def freeze(
    model: _Model, *, dtype: DTypeLike = None, sparsity: float = 0, skip: str | Iterable[str] = ()
) -> _Model:
    """Readies a model for inference on the CPU, in place, with its linear layers on packed weights.

        dtype     how weights are stored: f32, bf16, f16 or i8. The default is each one's own
        sparsity  the percentage of each weight's blocks of 64 x 64 to prune, the smallest ones
        skip      layers to leave alone, by their names or by patterns such as "*.down_proj"

    Layers that read one input become one product, and RMS norms such as Llama's run in one pass. An
    original weight is freed, unless the model shares it.
    Afterwards `model.freeze_summary` is a FreezeReport of all linear layers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, not a {type(model).__name__}")
    stored = None if dtype is None else dtype_name(dtype)
    if stored not in (None, *_STORED):
        raise InvalidArgumentError(f"dtype is {stored}, which is not one of {', '.join(_STORED)}")
    if not 0 <= sparsity <= 100:
        raise InvalidArgumentError(f"sparsity is a percentage, but is {sparsity}")
    reasons = _reasons(model, [skip] if isinstance(skip, str) else list(skip))
    model.eval().requires_grad_(False).zero_grad()
    with unrecorded():
        freezer = _Freezer(model, stored, sparsity)
        groups = _groups(model, (layer for layer, reason in reasons.items() if reason is None))
        for group in sorted(groups, key=freezer.growth):
            freezer.run(group)
        # Originals that were views of one storage have held it for each other.
        for layer in freezer.entries:
            for guard in cast(FrozenLayer, layer).guards():
                guard.settle()
    if freezer.entries:
        quicken_norms(model)
    entries = [
        freezer.entries.get(layer) or FreezeEntry(name, "skipped", str(reasons[layer]), 0)
        for name, layer in model.named_modules()
        if layer in reasons
    ]
    model.freeze_summary = _report(entries, freezer.packed_bytes)  # type: ignore[assignment]
    return model

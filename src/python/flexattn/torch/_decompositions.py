"""PyTorch's operations on rows, written in its simpler ones.

They run on the mod's own tensors, so a part of one that depends on one position can become a table:
`cosine_similarity(x[q], y[kv])` is a `dot` of two rows that PyTorch has normalized.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._contractions import einsum_parts
from ._dtypes import promote_types
from ._program import unsupported
from ._registry import Function
from ._values import common_shape


def _normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Tensor:
    if out is not None:
        raise unsupported("the argument 'out' of 'normalize'")
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = common_shape([x1.shape, x2.shape])
    x, y = (functional.normalize(row.expand(shape), 2.0, dim, eps) for row in (x1, x2))
    return torch.linalg.vecdot(x, y, dim=dim)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def _einsum(equation: str, *given: Any) -> Tensor:
    """Three operands or more, two at a time."""
    operands, subscripts, out = einsum_parts(equation, given)
    result, labels = operands.pop(0), subscripts.pop(0)
    while operands:
        shared = [len(set(labels) & set(own)) for own in subscripts]
        place = shared.index(max(shared))
        other, own = operands.pop(place), subscripts.pop(place)
        needed = "".join((*subscripts, out))
        kept = "".join(x for x in dict.fromkeys(labels + own) if x in needed) if operands else out
        result, labels = torch.einsum(f"{labels},{own}->{kept}", result, other), kept
    return result


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


def _shifted(input: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    """Less its largest element, if that is finite, and that element."""
    largest = input.detach().amax(dim, keepdim=True)
    largest = largest.where(largest.isfinite(), 0.0)
    return input - largest, largest


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    shifted, largest = _shifted(input, dim)
    return shifted.exp().sum(dim, keepdim).log() + largest.sum(dim, keepdim)


def _of_logits(function: Function) -> Function:
    def softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
        dim = int(input.ndim not in (0, 1, 3)) if dim is None else dim
        shifted = _shifted(input.to(dtype or input.dtype), dim)[0]
        return function(shifted, shifted.exp().sum(dim, keepdim=True))

    return softmax


_softmax = _of_logits(lambda shifted, total: shifted.exp() / total)


def _var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    squares = (input - input.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    count = math.prod(input.shape) // math.prod(squares.shape)
    return squares / max(count - (unbiased if correction is None else correction), 0)


def _std(*args: Any, **kwargs: Any) -> Tensor:
    variance = _var(*args, **kwargs)
    return torch.where(variance == 0, 0.0, variance.sqrt())


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    dims = tuple(range(-len(normalized_shape), 0))
    if eps is None:
        eps = torch.finfo(promote_types(input.dtype, torch.float32)).eps
    result = input * (input.square().mean(dims, keepdim=True) + eps).rsqrt()
    return result if weight is None else result * weight


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    centred = input - input.mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    result = _rms_norm(centred, normalized_shape, weight, eps)
    return result if bias is None else result + bias


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.view(-1, *[1] * (input.ndim - 2)) if input.ndim > 1 else weight.view(())
    return torch.where(input > 0, input, input * slopes)


_DECOMPOSITIONS: dict[str, Function] = {
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "dist": lambda input, other, p=2: (input - other).norm(p),
    "cdist": _cdist,
    "pairwise_distance": _pairwise_distance,
    "einsum": _einsum,
    "bilinear": _bilinear,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "softmin": lambda input, **options: _softmax(-input, **options),
    "log_softmax": _of_logits(lambda shifted, total: shifted - total.log()),
    "var": _var,
    "std": _std,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "glu": _glu,
    "prelu": _prelu,
}


def decomposition(name: str, args: Sequence[Any]) -> Function | None:
    if name == "einsum" and args[0].count(",") < 2:
        return None
    return _DECOMPOSITIONS.get(name)

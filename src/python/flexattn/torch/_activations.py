"""The activations of `torch.nn.functional`, with PyTorch's derivatives at their kinks."""

from __future__ import annotations

import math
from typing import Any

from ._composites import add_one_liners, bounded
from ._primitives import as_float, minimum, where
from ._program import TraceError, unsupported
from ._registry import elementwise, structural
from ._values import Scalar

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@elementwise("softplus")
def softplus(input: Scalar, beta: Any = 1.0, threshold: Any = 20.0) -> Scalar:
    x = as_float(input)
    scaled = x * beta
    return where(scaled > threshold, x, scaled.exp().log1p() / beta)


@elementwise("special_ndtr")
def normal_cdf(input: Scalar) -> Scalar:
    return (input * -math.sqrt(0.5)).erfc() * 0.5


@elementwise("gelu")
def gelu(input: Scalar, approximate: str = "none") -> Scalar:
    x = as_float(input)
    if approximate == "none":
        return x * normal_cdf(x)
    if approximate != "tanh":
        raise TraceError(f"'gelu' takes approximate='none' or 'tanh', not {approximate!r}")
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


@elementwise("elu")
def elu(input: Scalar, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Scalar:
    return where(input > 0, input, alpha * (input * input_scale).expm1()) * scale


@elementwise("leaky_relu")
def leaky_relu(input: Scalar, negative_slope: Any = 0.01) -> Scalar:
    return where(input > 0, input, input * negative_slope)


@elementwise("rrelu")
def rrelu(input: Scalar, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Scalar:
    if training:
        raise unsupported("'rrelu' in training")
    return leaky_relu(input, (lower + upper) / 2)


@structural("dropout")
def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    if training and p:
        raise unsupported("'dropout' in training")
    return input


def _hardsigmoid(input: Scalar) -> Scalar:
    return bounded(input + 3, 0, 6, 0) / 6


add_one_liners(
    {
        "relu": lambda input: bounded(input, 0, None, 0),
        "relu6": lambda input: bounded(input, 0, 6, 0),
        "hardtanh": lambda input, min_val=-1.0, max_val=1.0: bounded(input, min_val, max_val, 0),
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda input: input * _hardsigmoid(input),
        "hardshrink": lambda input, lambd=0.5: where(abs(input) <= lambd, 0.0, input),
        "softshrink": lambda input, lambd=0.5: input - bounded(input, -lambd, lambd, 1),
        "tanhshrink": lambda input: input - input.tanh(),
        "threshold _threshold": lambda input, threshold, value: where(
            input <= threshold, value, input
        ),
        "celu": lambda input, alpha=1.0: elu(input, alpha, 1.0, 1 / alpha),
        "selu": lambda input: elu(input, _SELU_ALPHA, _SELU_SCALE),
        "silu": lambda input: input * input.sigmoid(),
        "mish": lambda input: input * softplus(input).tanh(),
        "softsign": lambda input: input / (abs(input) + 1),
        "log_sigmoid": lambda input: minimum(input, 0.0) - (-abs(input)).exp().log1p(),
    }
)

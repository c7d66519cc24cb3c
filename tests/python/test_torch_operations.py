"""Each operation in a mod gives what PyTorch gives on tensors, in value and in dtype."""

import itertools
import math
import operator

import needs
import pytest

torch = needs.package("torch")

import numpy as np  # noqa: E402
from torch.nn import functional  # noqa: E402

from flexattn import ModFaultError, attention  # noqa: E402
from flexattn.torch import AuxRequest, TraceError, create_block_mask, flex_attention  # noqa: E402

FINITE = [-0.0, 0.0, 1e-20, -1e-6, 0.01, 0.24, -0.26, 0.49999997, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5]
FINITE += [-3.5, 7.25, -19.0, 21.0, 60.0, 8388609.0]
FLOATS = torch.tensor([*FINITE, math.inf, -math.inf, math.nan])
INTEGERS = torch.tensor([-128, -77, -8, -7, -2, -1, 0, 1, 2, 3, 7, 8, 100, 127])


def largest_scores(mod, heads, scores):
    """With one key, a row's largest score is the mod's value."""
    q = scores.view(1, 1, -1, 1).expand(1, heads, -1, 1)
    one = torch.ones(1, heads, 1, 1)
    aux = flex_attention(q, one, one, mod, return_aux=AuxRequest(max_scores=True))[1]
    return aux.max_scores[0]


def float_values(mod, heads, scores):
    """The same, but for infinity too, which makes NaN of a row."""
    values = largest_scores(mod, heads, scores)
    infinite = largest_scores(lambda *at: mod(*at) == math.inf, heads, scores)
    return values.masked_fill(infinite == 1, math.inf)


def check(function, x, y=None, from_score=False):
    """`function` of each element of `x`, or of each pair of elements of `x` and `y`."""
    operands = (x[None, :],) if y is None else (x[None, :], y[:, None])
    expected_dtype = function(*operands).dtype
    expected = function(*(t.double() if t.is_floating_point() else t for t in operands))

    def value(s, b, h, q, kv):
        first = s if from_score else x[q]
        result = function(first) if y is None else function(first, y[h])
        assert result.dtype == expected_dtype
        return result

    scores = x if from_score else torch.zeros(len(x))
    if not expected.is_floating_point():
        same = largest_scores(
            lambda *at: value(*at) == expected[at[2], at[3]], len(expected), scores
        )
        assert same.all(), (x[same.argmin() % len(x)], y, expected)
        return
    actual = float_values(value, len(expected), scores)
    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=1e-30, equal_nan=True)


UNARY = """abs neg sign signbit square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
cosh tanh sigmoid floor ceil trunc round relu isnan isinf isfinite isneginf isposinf logical_not
sinh atanh asin acos atan asinh acosh erf erfc arctan deg2rad""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    check(getattr(torch, name), FLOATS)
    check(getattr(torch, name), torch.tensor(FINITE[1:]), from_score=True)
    check(operator.methodcaller(name), INTEGERS[1:-2])


@pytest.mark.parametrize(
    "function",
    [
        *(torch.sin, torch.cos, torch.tan, torch.frac, torch.special.expit, torch.special.log1p),
        *(functional.softplus, functional.silu, functional.elu, functional.leaky_relu),
        *(functional.logsigmoid, functional.hardtanh, functional.relu6, functional.softsign),
        *(functional.mish, functional.tanh, torch.nn.ReLU(), torch.nn.Softplus(2, 5)),
        *(functional.gelu, functional.selu, functional.hardswish, functional.hardsigmoid),
        *(torch.nn.CELU(2), torch.nn.Hardshrink(), torch.nn.Softshrink(1), torch.special.ndtr),
        *(torch.nn.Threshold(0.5, 3), torch.nn.RReLU().eval(), torch.nn.ELU(0.5)),
        lambda x: functional.tanhshrink(x + 2),
        lambda x: torch.sinc(x / 61),
        lambda x: functional.gelu(x.clamp(min=-3), approximate="tanh"),
        lambda x: torch.logit(x + 0.1, eps=0.125),
        lambda x: x.round(decimals=1) + x.round(decimals=-1),
        lambda x: torch.clamp(input=x, max=2).clamp_min(-1).clip(min=-0.5),
        lambda x: torch.nan_to_num(x.log(), 2.0, neginf=-3.0),
        lambda x: np.float32(2) * x + np.int64(3),
        lambda x: 2**x + (+x) ** 2 + 7 // (x.abs() + 3) + 7 % (x.abs() + 3),
        lambda x: torch.add(x, 2, alpha=3).lerp(x * 2, 0.25).addcmul(x, x, value=2),
        lambda x: x.unsqueeze(0)[None].squeeze(0)[0].detach().contiguous().type_as(x),
    ],
)
def test_functions_of_a_float(function):
    check(function, torch.tensor(FINITE[:-1]))


@pytest.mark.parametrize(
    "function",
    [
        *(functional.gelu, torch.nn.GELU("tanh"), functional.relu, functional.silu, torch.erf),
        *(torch.nn.Softplus(2, 5), torch.nn.ELU(0.5), functional.leaky_relu, torch.special.erfc),
        lambda x: torch.rsqrt(x * x + 1),
    ],
)
def test_activations_in_the_plain_package(function):
    x, one = torch.tensor(FINITE[:-1]), torch.ones(1, 1, 1, 1)
    mod = lambda s, b, h, q, kv: function(s)  # noqa: E731
    lse = attention(x.view(1, 1, -1, 1), one, one, score_mod=mod, return_lse=True)[1]
    torch.testing.assert_close(lse.flatten(), function(x.double()).float())


BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    *(torch.fmod, torch.minimum, torch.maximum, torch.min, torch.max, torch.fmin, torch.copysign),
    *(torch.logical_and, torch.logical_or, torch.logical_xor),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: x.div(y, rounding_mode="floor"),
    lambda x, y: torch.where(x > 1, x, y),
    lambda x, y: torch.where(x > y, 1, 0.5) + torch.where(x < y, x, 2),
]


@pytest.mark.parametrize("function", BINARY)
def test_binary_promotes_as_pytorch_does(function):
    divisors = torch.tensor([-7, -2, 1, 3, 100])
    dtypes = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)
    for first, second in itertools.product(dtypes, repeat=2):
        check(function, INTEGERS.to(first), divisors.to(second))
    check(function, torch.tensor(FINITE[4:-1]), torch.tensor([-2.0, 0.25, 3.0]))


@pytest.mark.parametrize(
    "function",
    [operator.add, operator.mul, operator.and_, operator.or_, operator.xor, torch.minimum],
)
def test_booleans(function):
    both = torch.tensor([False, True])
    check(function, both, both)
    check(function, both, INTEGERS)
    check(lambda x: function(~x, x == True), both)  # noqa: E712


def test_special_pairs():
    check(torch.logaddexp, FLOATS, torch.tensor([-math.inf, 3.0, math.inf]))
    for function in (torch.fmax, torch.atan2, torch.hypot, torch.xlogy, torch.isclose):
        check(function, FLOATS, FLOATS)
    check(torch.arctan2, INTEGERS, INTEGERS)
    check(lambda x, y: x.isclose(y, 0.3, 0.1, equal_nan=True), FLOATS, FLOATS)
    check(lambda x, y: torch.isclose(x, y, rtol=0.2, atol=1), INTEGERS, INTEGERS)
    check(torch.pow, INTEGERS.short(), torch.arange(6).short())
    for dtype in (torch.int8, torch.int32, torch.int64):
        check(operator.lshift, INTEGERS.to(dtype), torch.tensor([0, 3, 7], dtype=dtype))
        check(lambda x: ~x >> 2 ^ -x & 0x55, INTEGERS.to(dtype))
    check(lambda x: (x * 2**24 + 2**30) // 3, INTEGERS.int())
    check(
        lambda x: torch.isin(x, INTEGERS[3:6]) ^ torch.isin(x, INTEGERS[:4], invert=True), INTEGERS
    )
    check(lambda x: torch.searchsorted(INTEGERS[::3].clone(), x, right=True), INTEGERS)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32])
def test_casts_to_integers(dtype):
    check(lambda x: x.to(dtype), torch.tensor([0, -1, 128, 255, 256, -32769, 2**31, -(2**40) - 5]))
    check(lambda x: x.to("cpu", dtype), torch.tensor([0.0, 0.9, 1.5, 100.99]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casts_to_narrow_floats_round_exactly(dtype):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(500, generator=generator) * 2.0 ** torch.arange(-30, 20).repeat(10)
    ties = 1 + torch.arange(16) * torch.finfo(dtype).eps / 2
    edges = torch.tensor([0, 65504, 65519, 65520, 1.9999999, 2, 2.0000002, 3.39e38, 3.4e38])
    x = torch.cat([spread, ties, -ties, edges, -edges])
    x_and_infinity = torch.cat([x, torch.tensor([math.inf, -math.inf])])
    from_table = float_values(
        lambda s, b, h, q, kv: x_and_infinity[q].to(dtype), 1, torch.zeros(len(x) + 2)
    )
    assert torch.equal(from_table[0], x_and_infinity.to(dtype).float())
    x = x[x.abs() < 1e38]
    assert torch.equal(float_values(lambda s, *_: s.to(dtype), 1, x)[0], x.to(dtype).float())


def test_an_operator_on_a_real_tensor_rebinds_it():
    def mod(s, b, h, q, kv):
        total = torch.tensor(1.0)
        total += q
        return total

    assert largest_scores(mod, 1, torch.zeros(3)).tolist() == [[1, 2, 3]]


def test_builtins_and_constructors_that_pytorchs_compiler_accepts():
    def clipped(x):
        return min(max(x, -1), 2, max(3, 4))

    def mod(s, b, h, q, kv):
        pair = torch.tensor([q, 7]) + torch.full((), q)
        return clipped(s) + 10 * torch.as_tensor(pair.sum(), dtype=s.dtype)

    assert largest_scores(mod, 1, torch.tensor([-5.0, 0.5, 9.0])).tolist() == [[69, 100.5, 132]]
    divided = lambda s, b, h, q, kv: sum(divmod(q - 9, 4)) + divmod(7, q + 1)[1] * divmod(7, 2)[0]  # noqa: E731
    assert largest_scores(divided, 1, torch.zeros(3)).tolist() == [[0, 1, 2]]
    check(lambda x: torch.take(INTEGERS.view(2, 7), x), torch.arange(14))


def lost_update(s, b, h, q, kv):
    total = torch.tensor(1.0)
    total.add_(q)
    return s + total


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, q, kv: s if q > kv else -s, "data-dependent `if`"),
        (lambda s, b, h, q, kv: s * (q > 0 and kv > 0), "data-dependent `if`"),
        (lambda s, b, h, q, kv: s + q.item(), r"item\(\)"),
        (lambda s, b, h, q, kv: math.exp(s), "Python float"),
        (lambda s, b, h, q, kv: s + [1, 2][h], "Python int"),
        (lambda s, b, h, q, kv: torch.erfinv(s), "'erfinv'"),
        (lambda s, b, h, q, kv: s.lgamma(), "'lgamma'"),
        (lambda s, b, h, q, kv: functional.gelu(s, approximate="fast"), "gelu"),
        (lambda s, b, h, q, kv: s + torch.rand_like(s), "'rand_like'"),
        (lambda s, b, h, q, kv: FLOATS[:q].sum(), "slice"),
        (lambda s, b, h, q, kv: FLOATS[s], "index of dtype torch.float32"),
        (lambda s, b, h, q, kv: FLOATS[q, kv], "too many"),
        (lambda s, b, h, q, kv: FLOATS + s, "must return one value"),
        (lambda s, b, h, q, kv: None, "must return one value"),
        (lambda s, b, h, q, kv: s & 1, "'&'"),
        (lambda s, b, h, q, kv: s + 1j, "operand of type complex"),
        (lambda s, b, h, q, kv: s.to(torch.complex64), "complex64"),
        (lambda s, b, h, q, kv: 2**q**-1, "power -1"),
        (lambda s, b, h, q, kv: q.add_(s), "does not fit its target"),
        (lambda s, b, h, q, kv: (torch.ones(5000) + s).sum(), "5000 elements"),
        (lambda s, b, h, q, kv: torch.ones(3).__setitem__(q, s), "'setitem'"),
        (lost_update, "in place"),
    ],
)
def test_what_cannot_be_traced_is_named(mod, message):
    with pytest.raises(TraceError, match=message):
        largest_scores(mod, 1, torch.zeros(2))


def test_a_value_cannot_outlive_its_call():
    kept = []
    mod = lambda s, b, h, q, kv: (kept.append(s + 1), s + kept[0])[1]  # noqa: E731
    largest_scores(mod, 1, torch.zeros(2))
    with pytest.raises(TraceError, match="another call"):
        largest_scores(mod, 1, torch.zeros(2))


def test_a_mask_is_a_boolean():
    with pytest.raises(TraceError, match="must return a boolean"):
        create_block_mask(lambda b, h, q, kv: q - kv, 1, 1, 4, 4, "cpu")


def test_a_read_out_of_range_shows_the_tensor():
    with pytest.raises(ModFaultError, match=r"torch.int64 of shape \[14\]"):
        largest_scores(lambda s, b, h, q, kv: INTEGERS[q], 1, torch.zeros(15))

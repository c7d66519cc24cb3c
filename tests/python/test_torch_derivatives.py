"""Each operation in a mod has the derivative that PyTorch's float64 autograd gives it."""

import math
import operator

import needs
import pytest

torch = needs.package("torch")

from torch.nn import functional  # noqa: E402
from torch_oracle import Squash, compiled  # noqa: E402

from flexattn import UnsupportedError  # noqa: E402
from flexattn.torch import TraceError, flex_attention  # noqa: E402

# Every kink and tie of the operations below is among these.
POINTS = [0.0, -0.0, 1e-6, 0.125, 0.24, -0.26, 0.5, -0.5, 0.875, 1.0, -1.0, 1.5, 2.0, -2.0, 2.5]
POINTS += [-3.5, 3.0, -3.0, 6.0, -19.0, 21.0]
OTHERS = [0.0, 0.5, -2.0, 1.0]


def mod_values(mod, scores, attention=flex_attention):
    """With one key, a row's lse is the mod's value."""
    one = torch.ones(1, 1, 1, 1)
    return attention(scores.view(1, 1, -1, 1), one, one, mod, return_lse=True)[1].flatten()


def check(function, arity=1, *, theirs=None, attention=flex_attention):
    """With the first operand as the score and as a table, wherever PyTorch's results are finite."""
    grid = torch.cartesian_prod(*map(torch.tensor, [POINTS, *[OTHERS] * (arity - 1)]))
    operands = [x.clone().requires_grad_() for x in grid.view(-1, arity).T]
    wide = [x.double() for x in operands]
    expected = torch.stack([(theirs or function)(*row) for row in zip(*wide, strict=True)])
    slopes = torch.autograd.grad(
        expected.sum() + 0 * wide[0].sum(), operands, materialize_grads=True
    )
    usable = expected.isfinite() & torch.stack(slopes).isfinite().all(0)
    assert usable.sum() >= 5

    first, *rest = operands
    for mod, scores in (
        (lambda s, b, h, q, kv: function(s, *[x[q] for x in rest]), first),
        (lambda s, b, h, q, kv: function(*[x[q] for x in operands]), first * 0),
    ):
        values = mod_values(mod, scores, attention)
        found = torch.autograd.grad(values.sum(), operands, materialize_grads=True)
        for actual, wanted in zip((values, *found), (expected, *slopes), strict=True):
            near = torch.isclose(actual, wanted.float(), rtol=1e-4, atol=1e-5) | ~usable
            assert near.all(), (grid[~near], actual[~near], wanted[~near])


UNARY = """abs neg sign square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
sinh cosh tanh atanh sigmoid logit floor ceil trunc round frac relu nan_to_num clone asin acos atan
asinh acosh erf erfc sinc""".split()  # noqa: SIM905
ACTIVATIONS = """relu6 leaky_relu elu silu mish softplus softsign logsigmoid hardtanh gelu selu celu
hardsigmoid hardswish hardshrink softshrink tanhshrink""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", UNARY + ACTIVATIONS)
def test_unary(name):
    check(getattr(torch if name in UNARY else functional, name))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(min=0) + 2 * x.clamp(max=0.5),
        lambda x: x.clamp_min(0) + 2 * x.clamp_max(1),
        lambda x: x.clone().mul_(3).relu_(),
        lambda x: torch.logit(x, eps=0.125),
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: functional.softplus(x, 2, 5) + functional.threshold(x, 0.5, 3),
        lambda x: x.round(decimals=1) * x,
        lambda x: x**0 + x**1 + x**3 + 2**x,
        lambda x: x.abs() ** 1.5,
        lambda x: x % 0.5 + x.fmod(-2),
        lambda x: x.bfloat16().float() * 2,
        lambda x: x.half().float() * 2,
        lambda x: x.long() * x,
        lambda x: x.masked_fill(x > 1, 3.0),
        lambda x: x.new_tensor(1.0) * torch.full_like(x, 2) * x,
        lambda x: torch.as_tensor(x) * x,
    ],
)
def test_composites(function):
    check(function)


@pytest.mark.parametrize(
    "function",
    [
        *(operator.mul, operator.truediv, operator.mod, operator.pow, torch.fmod, torch.copysign),
        *(torch.minimum, torch.max, torch.fmin, torch.fmax, torch.logaddexp, torch.float_power),
        *(torch.clamp_min, torch.clamp_max, torch.clamp, torch.hypot, torch.xlogy),
        lambda x, y: torch.atan2(x - 0.5, y),
        lambda x, y: x.clamp(max=y),
        lambda x, y: x.clamp(y, y + 1),
        lambda x, y: x.div(y, rounding_mode="trunc") + x.div(y, rounding_mode="floor") * y,
        lambda x, y: torch.where(x > y, x * y, y),
        lambda x, y: x.lerp(y, y).addcdiv(x, y),
        lambda x, y: torch.stack([x, y]).norm() + torch.stack([x, y]).norm(0.5),
        lambda x, y: torch.stack([x, y, -x]).norm(math.inf) + torch.stack([x, y]).norm(1),
        lambda x, y: torch.stack([x, y]).prod() + torch.stack([x, y]).mean(),
    ],
)
def test_binary(function):
    check(function, 2)


@pytest.mark.parametrize("name", ["amax", "amin", "max", "min"])
def test_ties_share_an_extremum_evenly(name):
    check(lambda *xs: getattr(torch.stack(xs), name)(), 3)


def test_builtin_extrema_are_those_of_pytorchs_compiler():
    def clipped(x):
        return min(max(x, 0), 1.0)

    check(clipped, theirs=lambda x: x.clamp(min=0).clamp(max=1.0))


def paused(x, y):
    with torch.no_grad():
        factor, pair = (x * y).sin(), torch.stack([x, y]) * 2
        factor += 1
    return x * factor + (pair * y).sum()


STOPPED = [
    lambda x, y: x * (x * y).detach() + y,
    lambda x, y: x * y.data + x.data,
    lambda x, y: x + (x.round() * y - x).detach(),
    lambda x, y: (torch.stack([x, y]).detach() * y).sum(),
    paused,
]


@pytest.mark.parametrize("function", STOPPED)
def test_what_stops_a_gradient(function):
    check(function, 2)


def test_what_stops_a_gradient_when_compiled():
    attention = compiled(flex_attention)
    check(lambda x, y: sum(f(x, y) for f in STOPPED) + x.relu(), 2, attention=attention)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_new_tensors_are_detached():
    check(lambda x: x * torch.tensor(x) + x.new_tensor(x), theirs=lambda x: x * x.detach() + x.data)


def test_detaching_keeps_every_bit():
    x = torch.cat([sign * 1.2345678 * 2.0 ** torch.arange(-149, 128) for sign in (1, -1)])
    x.requires_grad_()
    same = mod_values(lambda s, b, h, q, kv: x[q].detach() == x[q], torch.zeros(len(x)))
    assert (same == 1).all()


def test_rows_without_gradients():
    rows = torch.randn(4, 2000, requires_grad=True)

    def mod(s, b, h, q, kv):
        with torch.no_grad():
            fixed = rows[q]
        padded = functional.embedding(q, rows, padding_idx=-1)
        return rows[q].detach() @ rows[q] + fixed @ rows[q] + fixed[q] + padded[0]

    mod_values(mod, torch.zeros(4)).sum().backward()
    expected = 2 * rows.detach()
    expected[:3, 0] += 1
    torch.testing.assert_close(rows.grad, expected, rtol=1e-3, atol=1e-4)


def test_a_mod_that_was_first_called_without_gradients():
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    mod = lambda s, b, h, q, kv: s.relu() * (s + 1).detach()  # noqa: E731
    with torch.no_grad():
        assert mod_values(mod, x).tolist() == [0, 6]
    mod_values(mod, x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0, 3])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.5

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.library.custom_op("flexattn_test::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x * 1.5


reverse.register_fake(torch.empty_like)
reverse.register_autograd(lambda ctx, grad: -grad)


@pytest.mark.parametrize("function", [Reverse.apply, Squash.apply, reverse])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_of_the_mods_own_is_refused(function, is_compiled):
    torch._dynamo.reset()
    attention = (
        torch.compile(flex_attention, backend="aot_eager") if is_compiled else flex_attention
    )
    x = torch.ones(2, requires_grad=True)
    values = mod_values(lambda s, b, h, q, kv: function(s), x, attention)
    torch.testing.assert_close(values, function(x))
    with pytest.raises(UnsupportedError, match="whose backward cannot be traced"):
        values.sum().backward()


@pytest.mark.parametrize(
    "body",
    [torch.clone, torch.ones_like, lambda x: x.detach().sign(), lambda x: x.data, lambda x: x[...]],
)
def test_a_backward_of_the_mods_own_never_becomes_zero(body):
    class Function(Reverse):
        @staticmethod
        def forward(ctx, x, *index):
            return x[index] if index else body(x)

    rows = torch.full((2, 3), 2.0, requires_grad=True)
    for mod, expected in (
        (lambda s, b, h, q, kv: Function.apply(rows[q, 0]), body(rows)),
        (lambda s, b, h, q, kv: Function.apply(rows[q])[0], body(rows)),
        (lambda s, b, h, q, kv: Function.apply(rows, q)[0], rows),
    ):
        values = mod_values(mod, torch.zeros(2))
        torch.testing.assert_close(values, expected[:, 0])
        with pytest.raises(UnsupportedError, match="whose backward cannot be traced"):
            values.sum().backward()


def test_a_hidden_update_is_refused():
    def mod(s, b, h, q, kv):
        with torch.no_grad():
            s *= 2
        return s

    with pytest.raises(TraceError, match="under no_grad"):
        mod_values(mod, torch.ones(2))

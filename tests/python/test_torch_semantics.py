"""A mod means what it means in PyTorch, or is refused: types, views, wide values and memory."""

import math

import needs
import pytest

torch = needs.package("torch")

from torch_oracle import KV, attend, check, check_gradients, compiled, learning, tensors  # noqa: E402

import flexattn  # noqa: E402
from flexattn.torch import AuxRequest, TraceError, create_block_mask, flex_attention  # noqa: E402


def values_of(mod, count=1, attention=flex_attention):
    """The mod at each of `count` queries, for a score of 1."""
    one = torch.ones(1, 1, 1, 1)
    q = one.expand(1, 1, count, 1)
    return attention(q, one, one, mod, return_aux=AuxRequest(max_scores=True))[1].max_scores[0, 0]


def check_exactly(function, *tables, attention=flex_attention):
    """`function` of the tables' elements has PyTorch's dtype and value."""
    expected = function(*tables)

    def mod(s, b, h, q, kv):
        result = function(*[table[q] for table in tables])
        assert result.dtype == expected.dtype
        return result == expected[q]

    assert values_of(mod, len(expected), attention).all()


class Typed:
    def mod(self, s, b, h, q, kv):
        row = torch.ones(1, 3)[q]
        tests = [
            isinstance(kv, torch.Tensor),
            isinstance(row, torch.Tensor),
            type(s * 2) is torch.Tensor,
            torch.is_tensor(q - kv),
            not isinstance(kv, int),
            torch.is_floating_point(s),
            not kv.dtype.is_floating_point,
            (s.ndim, kv.dim(), row.shape, len(row), torch.numel(row)) == (0, 0, (3,), 3, 3),
            kv.device.type == "cpu",
            not kv.requires_grad,
        ]
        return s * sum(2**i for i, passed in enumerate(tests) if passed)


def test_a_branch_on_the_type_is_pytorchs():
    assert values_of(Typed().mod) == 1023
    assert values_of(Typed().mod, attention=compiled(flex_attention)) == 1023
    assert values_of(lambda s, *_: s * isinstance(s, torch.FloatTensor)) == 1

    def mod(b, h, q, kv):
        return q >= kv if isinstance(kv, torch.Tensor) else q < kv

    q, k, v = tensors()
    mask = create_block_mask(mod, None, None, q.shape[2], KV, "cpu")
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)


def test_code_that_the_tracer_cannot_see_gets_no_value():
    def mod(s, b, h, q, kv):
        with torch._C.DisableTorchFunction():
            return s.tanh()

    with pytest.raises(RuntimeError):
        values_of(mod)


def test_a_mod_that_calls_a_compiled_function():
    q, k, v = tensors()
    bias = torch.compile(lambda s, q: s * 2 + q % 3, backend="eager")
    out = flex_attention(q, k, v, lambda s, b, h, q, kv: bias(s, kv))
    check(out, q, k, v, lambda s, b, h, q, kv: s * 2 + kv % 3)


def reversing(forward):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def backward(ctx, grad):
            return -grad

    Reverse.forward = staticmethod(forward)
    return Reverse.apply


def dirty(ctx, x):
    ctx.mark_dirty(x)
    return x


def with_grad(ctx, x):
    with torch.enable_grad():
        return x * 1


def hooked(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def with_module_hook(x):
    module = torch.nn.Identity()
    module.register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    return module(x)


REVERSERS = {
    "view": reversing(lambda ctx, x: x.view_as(x)),
    "itself": reversing(lambda ctx, x: x),
    "dirty": reversing(dirty),
    "with grad": reversing(with_grad),
    "step": reversing(lambda ctx, x: (x > 0).float()),
    "hook": hooked,
    "module hook": with_module_hook,
}
own_backward = pytest.raises(
    (flexattn.UnsupportedError, TraceError),
    match=r"backward cannot be traced|register_hook|grad_fn",
)


@pytest.mark.parametrize("name", REVERSERS)
def test_a_backward_of_the_mods_own_is_never_dropped(name):
    q, k, v = tensors()
    table, function = torch.ones(KV, requires_grad=True), REVERSERS[name]
    with own_backward:
        flex_attention(q, k, v, lambda s, b, h, q, kv: s * function(table[kv])).sum().backward()
    with own_backward:
        flex_attention(*learning(q), k, v, lambda s, *_: function(s)).sum().backward()


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
@pytest.mark.parametrize("name", ["view", "itself"])
def test_nor_is_it_dropped_from_a_graph(name, how):
    function = REVERSERS[name]

    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda s, b, h, q, kv: function(s))

    if how == "compile":
        layer = compiled(Layer())
    else:
        layer = torch.export.export(Layer(), tuple(tensors()), strict=how != "export").module()
    inputs = learning(*tensors())
    out = layer(*inputs)
    check(out, *inputs)
    with own_backward:
        out.sum().backward()


def test_a_function_of_real_tensors_has_its_gradient():
    inputs = q, k, v, table = learning(*tensors(), torch.randn(KV))
    mod = lambda s, b, h, q, kv: s * REVERSERS["view"](table)[kv]  # noqa: E731
    reversed_table = REVERSERS["view"](table)
    expected = attend(q, k, v, lambda s, b, h, q, kv: s * reversed_table[kv])
    check_gradients([flex_attention(q, k, v, mod)], expected, inputs)


@pytest.mark.parametrize("view", [torch.detach, lambda x: x[None], lambda x: x.view(1)[0]])
def test_a_change_through_a_view_is_never_lost(view):
    def through_view(s, *_):
        view(s).mul_(2)
        return s

    def through_base(s, *_):
        other = view(s)
        s *= 2
        return other.sum()

    for mod in (through_view, through_base):
        with pytest.raises(TraceError, match="view of it was changed in place"):
            values_of(mod)
    assert values_of(lambda s, *_: view(s).mul_(2).sum()) == 2


def test_a_real_tensor_that_the_mod_changes():
    def after_reading(s, b, h, q, kv):
        table = torch.ones(2)
        first = table[q]
        table[:1] += 1
        return first + table[q]

    def before_reading(s, b, h, q, kv):
        table = torch.ones(2)
        table[:1] += 1
        return table[q]

    def by_a_traced_value(s, b, h, q, kv):
        total = alias = torch.tensor(1.0)
        total += s
        return total + alias

    with pytest.raises(TraceError, match="has already read"):
        values_of(after_reading)
    with pytest.raises(TraceError, match="changed it in place"):
        values_of(by_a_traced_value)
    assert values_of(before_reading, 2).tolist() == [2, 1]


def test_int32_wraps():
    x = torch.tensor([2**31 - 1, -(2**31), 2**30, 5], dtype=torch.int32)
    for function in (
        lambda x, y: x + y,
        lambda x, y: x - y + 1,
        lambda x, y: -x + abs(y),
        lambda x, y: torch.maximum(x, y) + (x | y),
    ):
        check_exactly(function, x, x.roll(1))
    found = values_of(lambda s, b, h, q, kv: q.int() + (2**31 - 2) < 0, 3)
    assert found.tolist() == [0, 0, 1]


def test_casts_to_bfloat16_round_the_least_and_largest_floats():
    x = torch.cat([1.2345678 * 2.0 ** torch.arange(-149.0, -110), torch.tensor([1.8e38, 3.3e38])])
    check_exactly(lambda x: x.bfloat16(), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mask_mod_rounds_16_bit_floats(dtype):
    q, k, v = tensors()
    t = (torch.arange(KV) * 0.1).to(dtype)
    for mod in (
        lambda b, h, q, kv: t[kv] + 1000 <= t[q] + 1000,
        lambda b, h, q, kv: (t[kv] == 0.1) | (t[kv] * 900 >= q + 3000),
    ):
        mask = create_block_mask(mod, None, None, q.shape[2], KV, "cpu")
        visible = mod(0, 0, torch.arange(q.shape[2])[:, None], torch.arange(KV))
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, visible=visible)


def test_integer_powers():
    bases, exponents = torch.cartesian_prod(torch.tensor([-2, -1, 1, 2]), torch.arange(-3, 3)).T
    check_exactly(torch.pow, bases, exponents)
    check_exactly(lambda h: 2 ** -(h + 1), exponents)


TIMES = 1.7e9 + torch.arange(KV, dtype=torch.float64) / 3


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, n: t - 1.7e9 + 0.1,
        lambda t, x, n: t + x,
        lambda t, x, n: t - n,
        lambda t, x, n: t.float() - x,
        lambda t, x, n: x.double() * 0.1,
        lambda t, x, n: n / 60,
        lambda t, x, n: n.double() / 60,
        lambda t, x, n: n + 0.5,
        lambda t, x, n: t // 0.7 + t.fmod(0.3),
        lambda t, x, n: (t * 3).round().long(),
        lambda t, x, n: torch.where(x > 0, t, 0.1).clamp(max=1.7e9 + 5.1),
        lambda t, x, n: torch.where(x > 0, 0.1, 0.2) * t,
        lambda t, x, n: torch.full_like(t, 0.1) + torch.full_like(x, 0.1),
        lambda t, x, n: (t * math.inf).nan_to_num(),
        lambda t, x, n: x.clone().add_(t),
        lambda t, x, n: (t - 1.7e9).half(),
    ],
)
def test_float64_computes_as_in_pytorch(function):
    check_exactly(function, TIMES, torch.linspace(-1, 1, KV), TIMES.long() + 1)


@pytest.mark.parametrize("name", ["log1p", "expm1", "exp", "log", "sinh", "atanh", "rsqrt", "tan"])
def test_functions_of_float64_are_as_precise(name):
    x = torch.tensor([1e-9, 0.01, 0.24, 0.26, 0.49, 0.9], dtype=torch.float64)
    function, expected = getattr(torch, name), getattr(torch, name)(x)
    errors = values_of(lambda s, b, h, q, kv: (function(x[q]) / expected[q] - 1).abs(), len(x))
    assert errors.max() < 1e-14


def test_the_default_dtype():
    n = TIMES.long()
    mod = lambda s, b, h, q, kv: n[q] / 7 - n[kv] / 7  # noqa: E731
    assert values_of(mod, 4)[3] == 0
    one = torch.ones(1, 1, 4, 1)
    torch.set_default_dtype(torch.float64)
    try:
        lse = flex_attention(one, one[:, :, :1], one[:, :, :1], mod, return_lse=True)[1]
    finally:
        torch.set_default_dtype(torch.float32)
    assert lse[0, 0, 3].item() == pytest.approx(1 / 7, rel=1e-5)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_mask_of_float64_times(is_compiled):
    inputs = q, k, v = learning(*tensors())
    attention = compiled(flex_attention) if is_compiled else flex_attention
    for start in (1.7e9 + 0.5, 1.7e9 + 2.5):

        def mod(b, h, q, kv):
            return (TIMES[kv] <= TIMES[q]) & (TIMES[kv] > start)  # noqa: B023

        mask = create_block_mask(mod, None, None, q.shape[2], KV, "cpu", 16)
        out = attention(q, k, v, block_mask=mask)
        check_gradients([out], attend(q, k, v, None, mod), inputs)


def test_keys_of_the_other_16_bit_dtype_are_not_rounded():
    q = torch.full((1, 1, 1, 1), 256.0, dtype=torch.bfloat16)
    k = torch.tensor([1.0, 1.0 + 2**-8], dtype=torch.float16).view(1, 1, 2, 1)
    out = flex_attention(q, k, torch.arange(2).view_as(k).half())
    assert out.dtype is torch.bfloat16
    assert out.item() == pytest.approx(1 / (1 + math.exp(-1)), rel=1e-2)


def test_a_tensor_that_serves_as_a_number_is_read_at_each_call():
    count, rows = torch.tensor(1), torch.ones(1, 4)
    mod = lambda s, b, h, q, kv: (rows[q] * s)[:count].sum() + count  # noqa: E731
    for number in (1, 3):
        count.fill_(number)
        assert values_of(mod) == 2 * number


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_memory_that_is_gone(is_compiled):
    q, k, v = tensors()
    whole, ids = torch.ones(2 * KV), torch.zeros(KV)
    table = whole[KV:]
    mask = create_block_mask(lambda b, h, q, kv: ids[q] == ids[kv], 1, 1, q.shape[2], KV, "cpu")
    attention = compiled(flex_attention) if is_compiled else flex_attention

    def run():
        return attention(q, k, v, lambda s, b, h, q, kv: s * table[kv], mask)

    counts = mask.kv_num_blocks = mask.kv_num_blocks.clone()
    check(run(), q, k, v)
    whole.resize_(1 << 20)
    check(run(), q, k, v)
    for tensor in (table, ids, counts, k):
        storage = tensor.untyped_storage()
        kept = storage.clone()
        storage.resize_(0)
        with pytest.raises(flexattn.InvalidArgumentError, match="freed"):
            run()
        storage.resize_(kept.nbytes()).copy_(kept)
        check(run(), q, k, v)


def test_memory_that_goes_before_the_backward_pass():
    q, k, v = learning(*tensors())
    table = torch.ones(KV)
    loss = flex_attention(q, k, v, lambda s, b, h, q, kv: s * table[kv]).sum()
    table.untyped_storage().resize_(0)
    with pytest.raises(flexattn.InvalidArgumentError, match="freed"):
        loss.backward()


class Wrapper(torch.Tensor):
    """Has no memory of its own, as a DTensor has none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, size, offset):
        return cls._make_wrapper_subclass(cls, (size,), (1,), offset, dtype=torch.int64)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(len(args[0]), args[0].storage_offset())
        raise NotImplementedError(f"{func} has no memory to work on")


def test_a_table_without_memory():
    ids = Wrapper(KV, 1 << 20)
    refusal = pytest.raises((flexattn.InvalidArgumentError, NotImplementedError), match="no memory")
    with refusal:
        create_block_mask(lambda b, h, q, kv: ids[q] == ids[kv], 1, 1, KV, KV, "cpu")
    with refusal:
        flex_attention(*tensors(), lambda s, b, h, q, kv: s + ids[kv])

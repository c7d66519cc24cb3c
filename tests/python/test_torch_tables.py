"""Modules and operations on rows in a mod, unrolled or left to PyTorch as tables."""

import copy
import functools
from unittest import mock

import needs
import pytest

torch = needs.package("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch_oracle import B, H, assert_near, attend, causal, check, compiled, learning, tensors  # noqa: E402

from flexattn import ModFaultError  # noqa: E402
from flexattn.torch import (  # noqa: E402
    BlockMask,
    TraceError,
    _blocks,
    _pairs,
    create_block_mask,
    flex_attention,
    freeze,
)
from flexattn.torch._tracer import trace_mod  # noqa: E402

Q, KV, D = 19, 23, 12


class Parts(nn.Module):
    """What the mods below learn."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.x, self.y = nn.Parameter(torch.randn(B, H, Q, D)), nn.Parameter(torch.randn(KV, D))
            self.pairs = nn.Parameter(torch.randn(Q, KV, 3))
            self.w, self.c = nn.Parameter(torch.randn(H, D, D) / D), nn.Parameter(torch.tensor(0.3))
            self.small = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, H))
            self.deep = nn.Sequential(
                *(nn.Linear(3, 6), nn.LayerNorm(6), nn.PReLU(), nn.Linear(6, 6), nn.GLU()),
                nn.Linear(3, H, bias=False),
            )
            self.wide = nn.Sequential(nn.Linear(1, 2000), nn.Tanh(), nn.Linear(2000, H))
            self.project, self.both = nn.Linear(D, D), nn.Bilinear(D, D, H)
            self.words = nn.Embedding(5, D)
            self.two = nn.Sequential(
                nn.Linear(1, 32), nn.GELU(), nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, H)
            )
            self.own = nn.Parameter(torch.randn(H, 32, 32) / 6)
        self.eval()


def fire(m, s, b, h, q, kv, mlp="small"):
    distance, extent = (q - kv).abs().to(s.dtype), q.clamp(min=4).to(s.dtype)
    position = torch.log1p(m.c * distance) / torch.log1p(m.c * extent)
    return s + getattr(m, mlp)(position.unsqueeze(-1))[h]


def shapes(m, s, b, h, q, kv):
    grid = torch.cat([m.pairs[q, kv], s[None].expand(3)]).view(2, 3)
    first, second = (grid.T @ grid.flatten()[1:3]).split([2, 1])
    return torch.cat([second, first])[h % 3] + grid.mT.reshape(-1)[-1 - h] / 2


def in_place(m, s, b, h, q, kv):
    kv += 2
    total = s.new_ones(())
    total += kv * m.c
    with torch.no_grad():
        fixed = m.c * kv
    return s * (total.mul_(2) + fixed + m.y[kv - 2].detach()[0].abs()).digamma()


# Each with whether it reads something that PyTorch computed.
MODS = {
    "fire": (fire, False),
    "mlp of a pair": (lambda m, s, b, h, q, kv: s + m.deep(m.pairs[q, kv] + s)[h], False),
    "linear of a pair": (lambda m, s, b, h, q, kv: s + m.deep[0](m.pairs[q, kv])[h], False),
    "shapes": (shapes, False),
    "softmax": (lambda m, s, b, h, q, kv: functional.softmin(m.pairs[q, kv] * s, 0)[h % 3], False),
    "statistics": (
        lambda m, s, b, h, q, kv: (
            (row := m.pairs[q, kv] * s).logsumexp(-1) + row.std() + row.log_softmax(-1)[1]
        ),
        False,
    ),
    "cdist": (lambda m, s, b, h, q, kv: s - torch.cdist(m.y[q][None], m.y[kv][None])[0][0], False),
    "p-norms": (
        lambda m, s, b, h, q, kv: (
            s
            - functional.pairwise_distance(m.y[q], m.y[kv], 3.0)
            + functional.normalize(m.pairs[q, kv], 1.0, 0)[0] * torch.dist(m.y[q], m.y[kv])
        ),
        False,
    ),
    "einsum of a pair": (
        lambda m, s, b, h, q, kv: torch.einsum("i,...j", m.pairs[q, kv], m.pairs[q, kv] * s).mean(),
        False,
    ),
    "cosine": (
        lambda m, s, b, h, q, kv: s + functional.cosine_similarity(m.x[b, h, q], m.y[kv], dim=0),
        True,
    ),
    "cosine of batches": (
        lambda m, s, b, h, q, kv: s * torch.cosine_similarity(m.x[b, h, q][None], m.y[kv][None])[0],
        True,
    ),
    "projections": (
        lambda m, s, b, h, q, kv: s + m.project(m.x[b, h, q]).relu() @ m.words(kv % 5).tanh(),
        True,
    ),
    "einsum": (
        lambda m, s, b, h, q, kv: s + torch.einsum("i,j,ij->", m.x[b, h, q], m.y[kv], m.w[h]),
        True,
    ),
    "bilinear": (lambda m, s, b, h, q, kv: s + m.both(m.y[q], m.y[kv])[h], True),
    "mlp of the distance": (
        lambda m, s, b, h, q, kv: s + m.wide(((kv + 3 - q).to(s.dtype) / 9)[None])[h],
        True,
    ),
    "distance of floats": (
        lambda m, s, b, h, q, kv: s + (m.c * (q.type_as(s) - kv).abs() + h + 1).digamma(),
        True,
    ),
    "several results": (
        lambda m, s, b, h, q, kv: (
            s * m.y[kv].topk(2).values[1] + m.y[m.x[b, h, q].max(0)[1], kv % D].sum()
        ),
        True,
    ),
    "a table of a table": (
        lambda m, s, b, h, q, kv: s + (m.y[kv].cumsum(0) * m.w[h][0]).median(),
        True,
    ),
    "in place": (in_place, True),
    "deep fire": (functools.partial(fire, mlp="two"), True),
    "an mlp for each head": (
        lambda m, s, b, h, q, kv: (
            s * (m.own[h] @ m.two[0](m.pairs[q, kv, b][None]).sin()).tanh().mean()
        ),
        True,
    ),
}


def check_mod(mod, attention=flex_attention, q_len=Q, mask=None):
    """The results and all gradients, against PyTorch in float64."""
    parts, inputs = Parts(), learning(*tensors(q_len, KV))
    wide = copy.deepcopy(parts).double()
    found = attention(*inputs, functools.partial(mod, parts), mask, return_lse=True)
    expected = attend(*inputs, functools.partial(mod, wide), mask and mask.mask_mod)[:2]
    gradients = []
    for results, module in ((found, parts), (expected, wide)):
        loss = sum((x * torch.linspace(-1, 1, x.numel()).view(x.shape)).sum() for x in results)
        sources = [*inputs, *module.parameters()]
        gradients.append(torch.autograd.grad(loss, sources, materialize_grads=True))
    for actual, wanted in zip((*found, *gradients[0]), (*expected, *gradients[1]), strict=True):
        scale = max(1, wanted.abs().max().item())
        assert_near(actual / scale, wanted.double() / scale)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", MODS)
def test_values_and_gradients(name):
    mod, has_table = MODS[name]
    check_mod(mod)
    parts = Parts()
    program = trace_mod(
        functools.partial(mod, parts), torch.device("cpu"), True, sizes=(B, H, Q, KV)
    )
    given = {parameter.untyped_storage().data_ptr() for parameter in parts.parameters()}
    floats = [table for table in program.tables if table.is_floating_point()]
    assert any(table.untyped_storage().data_ptr() not in given for table in floats) == has_table


@pytest.mark.parametrize("name", ["cosine", "cosine of batches", "projections", "einsum"])
def test_a_product_of_two_tables_rows_is_one_dot(name):
    mod = functools.partial(MODS[name][0], Parts())
    text = trace_mod(mod, torch.device("cpu"), True, sizes=(B, H, Q, KV)).text
    assert "dot(" in text
    assert text.count("*") < D


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["fire", "deep fire", "cosine", "mlp of the distance", "several results"]
)
def test_compiled(name):
    attention = compiled(flex_attention)
    for q_len in (Q, Q - 2, Q - 5):
        check_mod(MODS[name][0], attention, q_len)


def band(b, h, q, kv):
    return (q > kv - 1) & (q - kv < 3 + b + h)


@pytest.mark.parametrize("kind", ["none", "mod", "lists"])
def test_a_table_of_pairs_is_made_in_parts(kind, monkeypatch):
    monkeypatch.setattr(_pairs, "_PART_ELEMENTS", 48 * KV * 7)
    monkeypatch.setattr(_blocks, "_KEY_BLOCK", 2)
    mask = None if kind == "none" else create_block_mask(band, B, H, Q, KV, "cpu", 4)
    if kind == "lists":
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        mask = BlockMask.from_kv_blocks(*lists, 4, band, (Q, KV))
    with mock.patch.object(_pairs, "tabulate", wraps=_pairs.tabulate) as spy:
        check_mod(MODS["deep fire"][0], mask=mask)
    grids = [call.args[2] for call in spy.call_args_list]
    assert max(len(grid["q"]) for grid in grids) <= 8
    assert mask is None or max(len(grid["kv"]) for grid in grids) <= 16


def test_a_read_out_of_range_in_a_table_of_pairs():
    parts, (q, k, v) = Parts(), tensors(Q, KV)

    def mod(s, b, h, q, kv, period=KV):
        return s + parts.two(parts.x[0, 0, kv % period, q % D][None])[h]

    out = flex_attention(q, k, v, mod, create_block_mask(causal, 1, 1, Q, KV, "cpu"))
    check(out, q, k, v, functools.partial(mod, period=Q), causal)
    with pytest.raises(ModFaultError):
        flex_attention(q, k, v, mod)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["fire", "deep fire", "projections", "mlp of the distance"])
def test_a_mod_may_call_frozen_layers(name, is_compiled):
    attention = compiled(flex_attention) if is_compiled else flex_attention
    (q, k, v), mod = tensors(Q, KV), MODS[name][0]
    frozen = functools.partial(mod, freeze(Parts()))
    out = attention(q, k, v, frozen)
    check(out, q, k, v, functools.partial(mod, Parts().double()))


def test_a_table_follows_values_and_sizes():
    gain = torch.tensor(0.5)
    mod = lambda s, b, h, q, kv: s + torch.lgamma((q - kv).abs() * gain + 1) / 20  # noqa: E731
    for q_len, kv_len in ((Q, KV), (Q, KV), (1, 40), (40, 1), (0, 3)):
        gain += 0.25
        q, k, v = tensors(q_len, kv_len)
        out = flex_attention(q, k, v, mod)
        if q_len:
            check(out, q, k, v, mod)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_an_operator_without_a_python_body():
    library = torch.library.Library("flexattn_tables", "DEF")
    library.define("bump(Tensor x) -> Tensor")
    library.impl("bump", lambda x: x.sin() * 2, "CPU")
    q, k, v = tensors(Q, KV)
    out = flex_attention(q, k, v, lambda s, b, h, q, kv: s * torch.ops.flexattn_tables.bump(kv / 3))
    check(out, q, k, v, lambda s, b, h, q, kv: s * (kv / 3).sin() * 2)


def test_a_table_in_a_mask():
    q, k, v = tensors()
    labels = torch.randn(B, 70, 3)
    mod = lambda b, h, q, kv: labels[b, q].argmax() == labels[b, kv].argmax()  # noqa: E731
    mask = create_block_mask(mod, None, None, q.shape[2], 70, "cpu", 8)
    for _ in range(2):
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)
        labels.neg_()


def test_a_read_out_of_range_in_a_table_is_a_fault_only_where_it_is_used():
    q, k, v = tensors(Q, KV)
    values = torch.rand(Q) + 1
    mod = lambda s, b, h, q, kv: s + values[kv].lgamma()  # noqa: E731
    out = flex_attention(q, k, v, mod, create_block_mask(causal, 1, 1, Q, KV, "cpu"))
    check(out, q, k, v, lambda s, b, h, q, kv: s + values[kv % Q].lgamma(), causal)
    with pytest.raises(ModFaultError):
        flex_attention(q, k, v, mod)

    def guarded(s, b, h, q, kv, period=KV):
        is_large = (kv < Q) & (values[kv % period] > 1.5)
        return s + torch.where(is_large, values[kv % period], 0.5).lgamma()

    check(flex_attention(q, k, v, guarded), q, k, v, functools.partial(guarded, period=Q))


def through_a_view(s, b, h, q, kv):
    square = torch.ones(Q, 2, 2)[q]
    square.diagonal().mul_(2)
    return s + square.sum()


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, q, kv: (s + q).lgamma(), "'lgamma'.* depends on the score"),
        (lambda s, b, h, q, kv: (q + kv + 1.0).lgamma(), "'lgamma'.* both q and kv"),
        (lambda s, b, h, q, kv: (q * 2 - kv + 1.0).lgamma(), "both q and kv"),
        (lambda s, b, h, q, kv: (q.byte().long() - kv).lgamma(), "both q and kv"),
        (lambda s, b, h, q, kv: (q.float() + 1e9 - kv).lgamma(), "both q and kv"),
        (lambda s, b, h, q, kv: torch.sub(q, kv, alpha=2).lgamma(), "both q and kv"),
        (lambda s, b, h, q, kv: torch.rand_like(q * 1.0), "'rand_like'.* cannot compute"),
        (lambda s, b, h, q, kv: functional.dropout(q * 1.0), "'dropout' in training"),
        (lambda s, b, h, q, kv: torch.ones(Q, 2)[q].nonzero().sum(), "'nonzero'"),
        (lambda s, b, h, q, kv: (q * 1.0).lgamma_(), "'lgamma_'"),
        (lambda s, b, h, q, kv: (torch.ones(2, 3) @ s.expand(1)).sum(), "'matmul' cannot multiply"),
        (lambda s, b, h, q, kv: torch.einsum("i->j", s[None]), "no such output"),
        (lambda s, b, h, q, kv: torch.linalg.norm(s.expand(2, 2), 2), "matrix 'norm'"),
        (lambda s, b, h, q, kv: torch.mv(torch.eye(2), q.expand(2) * 1.0, out=s), "'out' of 'mv'"),
        (through_a_view, "view of it was changed"),
    ],
)
def test_what_is_still_refused_is_named(mod, message):
    with pytest.raises(TraceError, match=message):
        flex_attention(*tensors(Q, KV), mod)


@pytest.mark.parametrize(
    "bias",
    [
        lambda x, y, q, kv: (y @ x[q])[kv],
        lambda x, y, q, kv: (x[kv] @ y.T)[q],
        lambda x, y, q, kv: torch.einsum("d,nd->n", x[q], y)[q - kv],
    ],
)
def test_a_product_with_a_row_for_each_key_makes_no_table(bias):
    n = 4096
    x, y = torch.randn(2, n, 4, generator=torch.Generator().manual_seed(0))
    data = x.view(1, 1, n, 4)
    diagonal = create_block_mask(lambda b, h, q, kv: q == kv, 1, 1, n, n, "cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        _, lse = flex_attention(
            data, data, data, lambda s, b, h, q, kv: bias(x, y, q, kv), diagonal, return_lse=True
        )
    assert max(event.cpu_memory_usage for event in profile.events()) < n * n
    wanted = torch.stack([bias(x, y, i, i) for i in range(50)])
    torch.testing.assert_close(lse[0, 0, :50], wanted)


def test_a_sum_over_such_a_row_has_its_table():
    n = 2100
    x, w, y = torch.ones(n, 2), torch.ones(2, n), torch.ones(n).expand(n, n)
    data = x.view(1, 1, n, 2)
    diagonal = create_block_mask(lambda b, h, q, kv: q == kv, 1, 1, n, n, "cpu")

    def mod(s, b, h, q, kv):
        return ((x[q] @ w) * y[kv]).sum()

    _, lse = flex_attention(data, data, data, mod, diagonal, return_lse=True)
    torch.testing.assert_close(lse, torch.full_like(lse, 2 * n))

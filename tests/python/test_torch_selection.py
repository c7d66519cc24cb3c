"""Masks that let each query choose blocks of keys run as selections, and mean what they did."""

import copy
import io
from unittest import mock

import needs
import pytest

torch = needs.package("torch")

from torch_oracle import B, H, attend, check, check_gradients, learning, tensors  # noqa: E402

from flexattn import ModFaultError  # noqa: E402
from flexattn.torch import _attend, _blocks, and_masks, create_block_mask, flex_attention  # noqa: E402

Q, KV, BLOCK, BLOCKS = 70, 250, 16, 16
POSITIONS = torch.meshgrid(*map(torch.arange, (B, H, Q, KV)), indexing="ij")


def gates(*shape, seed=0):
    return torch.rand(*shape, BLOCKS, generator=torch.Generator().manual_seed(seed))


def top(scores, count=2):
    return scores >= scores.topk(count).values[..., -1:]


@pytest.fixture
def ways():
    """The selections of each search that a call has made."""
    found, search = [], _blocks.selections

    def spy(*arguments):
        result = search(*arguments)
        found.append([selection for _, selection in result])
        return result

    with mock.patch.object(_blocks, "selections", spy):
        yield found


def mask_of(mod, block_size=128):
    return create_block_mask(mod, B, H, Q, KV, "cpu", block_size)


GATES = gates(B, H, Q)
CHOSEN, IDS = top(GATES), torch.randint(-2, BLOCKS + 2, (B, H, Q, 3)).int()
TURNED, NARROW = CHOSEN.permute(3, 2, 0, 1).contiguous(), (GATES - 0.85).bfloat16()
LEAST, WIDE = GATES.topk(3).values[..., -1], GATES.double()
LENGTHS, SIZE, KEYS = torch.tensor([KV, 100]), torch.tensor(BLOCK), torch.randint(KV, (B, Q, 5))


def chosen(b, h, q, kv):
    return CHOSEN[b, h, q, kv // BLOCK]


def late(b, h, q, kv):
    return q + 180 >= kv


# The mod, the heads of its selection, and whether the kernel is left with a mod.
NATURAL = {
    "plain": (chosen, H, False),
    "causal": (and_masks(late, chosen), H, True),
    "shifted": (lambda b, h, q, kv: CHOSEN[b][h][q][kv >> 4] * (kv < LENGTHS[b]), H, True),
    "grouped": (lambda b, h, q, kv: CHOSEN[b, h // 2, q, kv // BLOCK], 2, False),
    "shared": (lambda b, h, q, kv: CHOSEN[0, 0][q, kv.div(16, rounding_mode="trunc")], 1, False),
    "by query block": (lambda b, h, q, kv: chosen(b, h, q // 8, kv) & (q % 3 > 0), H, False),
    "turned": (lambda b, h, q, kv: TURNED[kv // 4 // 4, -1 - q, b, h], H, False),
    "size in a tensor": (lambda b, h, q, kv: CHOSEN[b, h, q, kv // SIZE], H, False),
    "lists": (lambda b, h, q, kv: (IDS[b, h, q] + 1 == kv // BLOCK).any(), H, False),
    "single keys": (lambda b, h, q, kv: (kv == KEYS[b, q]).any() & late(b, h, q, kv), 1, False),
    "threshold": (lambda b, h, q, kv: GATES[b, h, q, kv // 16] >= LEAST[b, h, q], H, False),
    "bfloat16": (lambda b, h, q, kv: NARROW[b, h, q, kv // BLOCK] > 0.01, H, False),
    "float64": (lambda b, h, q, kv: -WIDE[b, h, q, kv // 16] <= -WIDE.amax(-1)[b, h, q], H, False),
    "own block": (lambda b, h, q, kv: chosen(b, h, q, kv) | (q // 16 == kv // 16), H, False),
    "window": (
        lambda b, h, q, kv: (
            (chosen(b, h, q, kv) | (q + 180 - kv < 9) | (kv < 2)) & late(b, h, q, kv)
        ),
        H,
        True,
    ),
    "band": (lambda b, h, q, kv: chosen(b, h, q, kv) | ((q - kv).abs() <= 3 + h), H, True),
    "inexact term": (lambda b, h, q, kv: chosen(b, h, q, kv) & ((q * 1.0).sin() > 0), H, True),
}


@pytest.mark.parametrize("name", NATURAL)
def test_a_natural_mask_is_a_selection(name, ways):
    mod, heads, has_rest = NATURAL[name]
    inputs = q, k, v = learning(*tensors(Q, KV, kv_heads=2))
    results = flex_attention(q, k, v, None, mask_of(mod), enable_gqa=True, return_lse=True)
    check(results[0], q, k, v, None, mod)
    check_gradients(results, attend(q, k, v, None, mod), inputs)
    (selections,) = ways
    assert selections
    assert {(x.entries.shape[1], bool(x.rest)) for x in selections} == {(heads, has_rest)}


@pytest.mark.parametrize(
    "mod",
    [
        lambda b, h, q, kv: ~chosen(b, h, q, kv),
        lambda b, h, q, kv: chosen(b, h, q // 32, kv),
        lambda b, h, q, kv: chosen(b, h, q - q % 32, kv),
        lambda b, h, q, kv: chosen(b, h, 0, kv),
        lambda b, h, q, kv: chosen(b, h, q, kv + 3),
        lambda b, h, q, kv: chosen(b, h, q, kv) | (kv % 7 == 0),
        lambda b, h, q, kv: chosen(b, h, q, kv) | (kv + (2**63 - 100) > 2**63 - 3),
        lambda b, h, q, kv: (q < 50) & CHOSEN[:, :, :50][b, h, q, kv // BLOCK],
    ],
)
def test_where_a_selection_would_not_gain_or_be_right(mod, ways):
    q, k, v = tensors(Q, KV)
    out = flex_attention(q, k, v, None, mask_of(mod, (32, 16)))
    try:
        visible = mod(*POSITIONS)
    except IndexError:
        visible = chosen(*POSITIONS) & (POSITIONS[2] < 50)
    check(out, q, k, v, visible=visible)
    assert not any(ways)


def test_a_mask_of_many_rows_is_judged_by_some_and_searched_in_all(ways):
    q, k, v = tensors(Q, KV)
    table = CHOSEN.clone()
    mod = lambda b, h, q, kv: table[b, h, q, kv // BLOCK]  # noqa: E731
    mask = mask_of(mod, (8, 64))
    for count in (5, BLOCKS):
        table[:, 0, 0, :count] = True
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)
    assert [bool(selections) for selections in ways] == [True, False]


def test_a_read_out_of_range_is_a_fault():
    mask = mask_of(lambda b, h, q, kv: CHOSEN[b, h, q, kv // 8])
    with pytest.raises(ModFaultError, match="bool of shape"):
        flex_attention(*tensors(Q, KV), block_mask=mask)


def test_values_are_live_and_the_index_tensors_are_not(ways):
    q, k, v = tensors(Q, KV)
    table = CHOSEN.clone()
    mod = lambda b, h, q, kv: table[b, h, q, kv // BLOCK] & (q >= kv)  # noqa: E731
    visible = mod(*POSITIONS)
    mask, expected = mask_of(mod, 16), mask_of(lambda b, h, q, kv: visible[b, h, q, kv], 16)
    for values in (CHOSEN, top(-GATES, 3), top(-GATES, 3), CHOSEN | True):
        table.numpy()[:] = values
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)
    assert len(ways) == 3
    assert mask.sparsity() == expected.sparsity()
    assert torch.equal(mask.kv_indices, expected.kv_indices)


def test_a_saved_mask(ways):
    q, k, v = tensors(Q, KV)
    file = io.BytesIO()
    torch.save(mask_of(chosen), file)
    for mask in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        copy.deepcopy(mask_of(chosen)),
    ):
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, chosen)
    assert [len(selections) for selections in ways] == [1, 1]


def test_an_entrys_bits_do_not_depend_on_its_batch_mates(ways):
    table = torch.stack([top(gates(H, Q, seed=n), n) for n in (2, 15, 11, 2)])
    inputs = learning(*tensors(Q, KV, batch=4))
    bias, sinks = learning(*torch.randn(2, H))
    score_mod = lambda s, b, h, q, kv: s * bias[h]  # noqa: E731

    def run(part):
        own = table[part]
        mod = lambda b, h, q, kv: own[b, h, q, kv // BLOCK]  # noqa: E731
        mask = create_block_mask(mod, len(own), H, Q, KV, "cpu")
        options = {"score_mod": score_mod, "block_mask": mask, "sinks": sinks, "lse": True}
        return mod, _attend.attend(*(x[part] for x in inputs), **options)[:2]

    mod, together = run(slice(None))
    assert len(ways[0]) == 2
    for b in range(4):
        alone = run(slice(b, b + 1))[1]
        assert all(torch.equal(x[b], y[0]) for x, y in zip(together, alone, strict=True))
    check_gradients(together, attend(*inputs, score_mod, mod, sinks=sinks), [*inputs, bias, sinks])


@pytest.mark.full
def test_compiled(ways):
    def layer(q, k, v, table, block):
        mod = lambda b, h, q, kv: table[b, h, q, kv // block] & late(b, h, q, kv)  # noqa: E731
        mask = create_block_mask(mod, B, H, q.shape[2], k.shape[2], "cpu")
        return flex_attention(q, k, v, block_mask=mask)

    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for table, block, q_len in ((CHOSEN, 16, Q), (top(-GATES), 16, Q), (top(-GATES, 1), 32, 60)):
        inputs = learning(*tensors(q_len, KV))
        mod = lambda b, h, q, kv: table[b, h, q, kv // block] & late(b, h, q, kv)  # noqa: B023, E731
        check_gradients([compiled(*inputs, table, block)], attend(*inputs, None, mod), inputs)
    assert [bool(selections) for selections in ways] == [True] * 3

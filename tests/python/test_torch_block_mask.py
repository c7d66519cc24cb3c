"""Our BlockMask beside PyTorch's, and PyTorch's own in our calls."""

import copy
import pickle

import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch.nn.attention.experimental._paged_attention import PagedAttention  # noqa: E402
from torch.utils import _pytree  # noqa: E402
from torch_oracle import KV, B, H, Q, causal, check, mask_mods, score_mods, tensors  # noqa: E402

from flexattn.torch import BlockMask, create_block_mask, flex_attention  # noqa: E402

LISTS = [
    f"{full}{side}_{what}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for what in ("num_blocks", "indices")
]
makers = pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask])


def assert_same(mask, expected):
    assert isinstance(mask, BlockMask)
    assert (mask.shape, mask.BLOCK_SIZE) == (expected.shape, expected.BLOCK_SIZE)
    for name in LISTS:
        torch.testing.assert_close(getattr(mask, name), getattr(expected, name), rtol=0, atol=0)


def blocks_as_pairs(mask):
    rows, columns = mask.BLOCK_SIZE
    pairs = mask.to_dense().bool().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return pairs[..., : mask.shape[-2], : mask.shape[-1]]


@pytest.mark.parametrize("name", mask_mods())
@pytest.mark.parametrize(("batch", "heads", "block"), [(B, H, (16, 8)), (None, 1, 5)])
def test_index_tensors_equal_pytorchs(name, batch, heads, block):
    arguments = (mask_mods()[name], batch, heads, Q, KV, "cpu", block)
    assert_same(create_block_mask(*arguments), theirs.create_block_mask(*arguments))


def test_methods_equal_pytorchs():
    arguments = (mask_mods()["prefix"], B, H, 48, 64, "cpu", 16)
    mask, expected = create_block_mask(*arguments), theirs.create_block_mask(*arguments)
    assert isinstance(mask, theirs.BlockMask)
    assert (str(mask), repr(mask), mask.numel()) == (
        str(expected),
        repr(expected),
        expected.numel(),
    )
    assert mask.sparsity() == pytest.approx(expected.sparsity())
    assert torch.equal(mask.to_dense(), expected.to_dense())
    assert mask.to("meta").kv_indices.is_meta
    assert mask._kv is None, "none of these needs the mask's own tensors"
    for index in (1, (0, -1), (slice(None), slice(None), 2), (0, 1, torch.tensor([2, 0]))):
        assert_same(mask[index], expected[index])
    assert_same(mask._adjust(20, 40), expected._adjust(20, 40))
    assert_same(BlockMask.from_kv_blocks(*mask.as_tuple()[2:6], 16), expected)
    assert mask.to("meta").q_indices.is_meta


def test_copies():
    mask = create_block_mask(causal, None, None, Q, KV, "cpu", 16)
    copies = [copy.copy(mask), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))]
    copies += [mask.to("cpu"), _pytree.tree_map_only(torch.Tensor, torch.clone, mask)]
    q, k, v = tensors()
    for other in copies:
        check(flex_attention(q, k, v, block_mask=other), q, k, v, None, causal)
        assert_same(other, mask)


def test_a_long_mask_makes_no_tensors():
    mask = create_block_mask(causal, None, None, 1 << 22, 1 << 22, "cpu")
    assert mask.shape == (1, 1, 1 << 22, 1 << 22)
    assert mask.sparsity() == pytest.approx(50, abs=0.01)


def test_options_of_create_block_mask():
    q, k, v = tensors()
    mask = create_block_mask(causal, 1, 1, Q, KV, "cpu", 8, False, False, True)
    assert mask.full_kv_indices is None
    mask.mask_mod = lambda b, h, q, kv: (q >= kv) & (kv % 2 == 0)
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mask.mask_mod)
    with pytest.raises(AssertionError, match="score mod"):
        create_block_mask(theirs._identity, 1, 1, Q, KV)
    with pytest.raises(ValueError, match="blocks of"):
        create_block_mask(causal, 1, 1, Q, KV, BLOCK_SIZE=0)


@makers
def test_partial_blocks_read_live_values(make):
    q, k, v = tensors(q_len=1)
    position, least = torch.tensor(KV - 1), 0
    mod = lambda b, h, q, kv: (kv <= position) & (kv >= least)  # noqa: E731
    # With one query every block is ragged, so none is full.
    mask = make(mod, None, None, 1, KV, "cpu", 16)
    for step in range(4):
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)
        if step == 0:
            position -= 30
        elif step == 1:
            position = torch.tensor(50)
        else:
            least = 20


@pytest.mark.parametrize("gap", [0, 200])
@pytest.mark.parametrize(
    ("q_len", "batch", "heads"), [(1, 1, 1), (5, B, 1), (1, 1, H), (1, B + 1, H), (16, B, H)]
)
def test_a_long_decode_step(q_len, batch, heads, gap):
    q, k, v = tensors(q_len, 1100, kv_heads=2)
    hidden, last = torch.tensor(gap), torch.tensor(1099)

    def mod(b, h, q, kv):
        return ((kv - 100 * b - 50 * h - 150).abs() * 2 >= hidden) & (kv + q <= last)

    mask = create_block_mask(mod, batch, heads, q_len, 1100, "cpu", (16, 32))
    for values in ((gap, 1099), (0, 1099), (40, 333)):
        hidden.fill_(values[0])
        last.fill_(values[1])
        check(flex_attention(q, k, v, block_mask=mask, enable_gqa=True), q, k, v, None, mod)


@makers
def test_full_and_empty_blocks_of_given_lists_ignore_the_mod(make):
    q, k, v = tensors(32, 32)
    mask = make(causal, None, None, 32, 32, "cpu", 16)[:]
    mask.mask_mod = lambda b, h, q, kv: kv % 4 == b
    rows, columns = torch.arange(32)[:, None] // 16, torch.arange(32) // 16
    partial = torch.arange(32) % 4 == torch.arange(B).view(B, 1, 1, 1)
    visible = (rows > columns) | ((rows == columns) & partial)
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, visible=visible)


@makers
def test_decoding_with_slices(make):
    q, k, v = tensors(q_len=1)
    whole = make(causal, None, None, KV, KV, "cpu", 16)
    for position in (0, 15, 16, 69):
        mask = whole[:, :, torch.tensor([position // 16])]
        mask.seq_lengths = (1, KV)
        with pytest.raises(RuntimeError, match="sliced BlockMask"):
            flex_attention(q, k, v, block_mask=mask)
        mask.mask_mod = lambda b, h, q, kv, position=position: causal(b, h, q + position, kv)
        out = flex_attention(q, k, v, block_mask=mask)
        check(out, q, k, v, visible=torch.arange(KV) <= position)


@makers
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edits_of_index_tensors_are_seen(make, mode):
    q, k, v = tensors(48, 64)
    with mode():
        mask = make(theirs.noop_mask, None, None, 48, 64, "cpu", 16)
        edits = [
            lambda: None,
            lambda: mask.full_kv_num_blocks.fill_(2),
            lambda: mask.full_kv_indices.numpy().__setitem__((0, 0, 1, 0), 3),
            lambda: setattr(mask, "full_kv_num_blocks", torch.ones(1, 1, 3, dtype=torch.int64)),
        ]
        for edit, count in zip(edits, (12, 6, 6, 3), strict=True):
            edit()
            assert mask.to_dense().sum() == count
            out = flex_attention(q, k, v, block_mask=mask)
            check(out, q, k, v, visible=blocks_as_pairs(mask))


def test_lists_of_other_shapes():
    q, k, v = tensors(32, 64)
    counts, indices = torch.tensor([2, 1]), torch.tensor([[3, 0, 99], [1, -7, 99]])
    mask = BlockMask.from_kv_blocks(counts, indices, None, None, 16, None, (32, 64), False)
    blocks = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]]).bool()
    visible = blocks.repeat_interleave(16, 0).repeat_interleave(16, 1)
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, visible=visible)
    counts[0] = 3
    with pytest.raises(ValueError, match="lists block 99"):
        flex_attention(q, k, v, block_mask=mask)

    mod = lambda b, h, q, kv: kv < 10 * b + h  # noqa: E731
    larger = create_block_mask(mod, B + 3, H + 1, 32, 64, "cpu", 16)
    check(flex_attention(q, k, v, block_mask=larger), q, k, v, None, mod)
    check(flex_attention(q, k, v, block_mask=theirs._create_empty_block_mask(q, k)), q, k, v)


@makers
def test_paged_attention(make):
    q, k, v = tensors()
    pages = PagedAttention(12, 16, B, "cpu")
    for length in (20, KV):
        for b in range(B):
            pages.reserve(torch.tensor(b), torch.tensor(length))
    k_cache, v_cache = torch.zeros(2, 1, H, 12 * 16, 16)
    pages.assign(torch.arange(B), torch.arange(KV).expand(B, KV), k, v, k_cache, v_cache)

    lengths, score_mod = torch.tensor([KV, 66]), score_mods()["dense"]
    logical = make(lambda b, h, q, kv: q + 25 >= kv, B, 1, Q, KV, "cpu", 16)
    mask = pages.convert_logical_block_mask(logical, kv_len=lengths)
    out = flex_attention(q, k_cache, v_cache, pages.get_score_mod(score_mod, lengths), mask)
    check(out, q, k, v, score_mod, lambda b, h, q, kv: (q + 25 >= kv) & (kv < lengths[b]))

"""A mask from create_block_mask gives what eager PyTorch gives: it follows its mod."""

import copy
import io
import pickle
from unittest import mock

import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils import _pytree  # noqa: E402
from torch_oracle import (  # noqa: E402
    KV,
    B,
    Q,
    attend,
    causal,
    check,
    check_gradients,
    compiled,
    learning,
    tensors,
)

from flexattn import _core  # noqa: E402
from flexattn.torch import BlockMask, create_block_mask, flex_attention  # noqa: E402


class Documents:
    def __init__(self):
        self.ids, self.lengths, self.shift = torch.arange(KV) // 16, torch.tensor([KV, 20]), 0

    def __call__(self, b, h, q, kv):
        return (self.ids[q + self.shift] == self.ids[kv]) & (kv < self.lengths[b] - 4 * h)


def made(mod, q_len=Q, **options):
    return create_block_mask(mod, None, None, q_len, KV, "cpu", 8, **options)


def read(mask):
    assert mask.kv_indices is not None and mask.q_indices is not None
    return mask


def saved(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def cropped(mask, q_len):
    part = mask._adjust(q_len, KV)
    part.seq_lengths = (q_len, KV)  # PyTorch 2.11 rounds them up.
    return part


STATES = {
    "new": lambda mask: mask,
    "read": read,
    "sliced from": lambda mask: (mask[0], mask)[1],
    "moved": lambda mask: read(mask).to("cpu"),
    "copied": copy.copy,
    "deep copy": copy.deepcopy,
    "pickled": lambda mask: pickle.loads(pickle.dumps(mask)),
    "saved": saved,
    "mapped": lambda mask: _pytree.tree_map_only(torch.Tensor, torch.clone, mask),
    "cropped": lambda mask: cropped(mask, Q),
}


def changes(mod):
    """Changes what the mod hides, in each way in turn."""
    yield
    mod.ids.copy_(torch.arange(KV) // 30)
    yield
    mod.ids.data[:] = torch.arange(KV) % 3
    yield
    mod.lengths.numpy()[:] = (9, KV)
    yield
    mod.ids = torch.arange(KV) // 11
    yield
    mod.shift = 20
    yield


def check_follows(mask, attention=flex_attention, q_len=Q):
    q, k, v = tensors(q_len)
    for _ in changes(mask.mask_mod):
        check(attention(q, k, v, block_mask=mask), q, k, v, None, mask.mask_mod)


@pytest.mark.parametrize("state", STATES)
def test_a_mask_follows_its_mod(state):
    check_follows(STATES[state](made(Documents())))


def test_other_ways_to_make_and_use_one():
    with torch.inference_mode():
        check_follows(made(Documents()))
    check_follows(made(Documents(), separate_full_blocks=False))
    check_follows(made(Documents(), 1), q_len=1)
    check_follows(cropped(made(Documents()), 30), q_len=30)
    mask = read(made(causal))
    mask.mask_mod = Documents()
    check_follows(mask)


def test_a_table_that_is_far_larger_than_the_call():
    q, k, v = tensors(20, 24)
    table = torch.zeros(300, 300, dtype=torch.bool)
    mask = create_block_mask(lambda b, h, q, kv: table[q, kv], None, None, 20, 24, "cpu", 8)
    table[:, ::3] = True
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mask.mask_mod)


@pytest.mark.parametrize("state", ["new", "read"])
def test_only_a_change_builds_the_blocks_again(state):
    q, k, v = tensors()
    # NaN is unequal to itself, and is no change.
    times = torch.arange(2048.0).index_fill(0, torch.tensor(5), torch.nan)
    mask = STATES[state](made(lambda b, h, q, kv: times[kv] <= times[q]))
    by_batch = STATES[state](made(Documents()))
    with mock.patch.object(_core.BlockMask, "create", wraps=_core.BlockMask.create) as builds:
        for change, count in ((0, 2), (0, 2), (1, 3), (0, 3)):
            times[9] += change
            for batch in (1, B):
                for each in (mask, by_batch):
                    flex_attention(q[:batch], k[:batch], v[:batch], block_mask=each)
            assert builds.call_count == count


@pytest.mark.parametrize("state", STATES)
def test_edited_and_given_lists_are_fixed(state):
    q, k, v = tensors()
    edited = made(causal)
    edited.full_kv_num_blocks.numpy()[:] = 0  # The ragged row, from 40 on, has none.
    given = BlockMask.from_kv_blocks(*edited.as_tuple()[2:6], 8, causal, (Q, KV))
    for mask in (edited, given):
        out = flex_attention(q, k, v, block_mask=STATES[state](mask))
        check(out, q, k, v, None, lambda b, h, q, kv: (q >= kv) & ((q // 8 == kv // 8) | (q >= 40)))


@pytest.mark.parametrize("state", ["new", "read"])
def test_compiled_calls(state):
    mask, attention = STATES[state](made(Documents())), compiled(flex_attention)
    inputs = q, k, v = learning(*tensors())
    for _ in zip(range(5), changes(mask.mask_mod), strict=False):
        expected = attend(q, k, v, None, mask.mask_mod)
        check_gradients([attention(q, k, v, block_mask=mask)], expected, inputs)


def test_a_mask_that_compiled_code_makes():
    q, k, v = tensors()
    mod = Documents()

    def run(q, k, v):
        mask = made(mod)
        mod.ids.floor_divide_(2)
        return flex_attention(q, k, v, block_mask=mask), mask

    out, mask = compiled(run)(q, k, v)
    check(out, q, k, v, None, mod)
    check_follows(read(mask))


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ids = torch.nn.Buffer(torch.arange(KV) // 16)
        self.lengths = torch.nn.Buffer(torch.tensor([KV, 20]))
        self.mask = made(lambda b, h, q, kv: self.mod(b, h, q, kv))

    def mod(self, b, h, q, kv):
        return (self.ids[q] == self.ids[kv]) & (kv < self.lengths[b])

    def forward(self, q, k, v):
        return flex_attention(q, k, v, block_mask=self.mask)


@pytest.mark.filterwarnings("ignore:While compiling")
@pytest.mark.parametrize("strict", [False, True])
def test_exporting_a_module_that_holds_a_mask(strict):
    inputs = q, k, v = learning(*tensors())
    layer, file = Holder(), io.BytesIO()
    mask = layer.mask
    torch.export.save(torch.export.export(layer, tuple(tensors()), strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for _ in range(2):
        expected = attend(q, k, v, None, layer.mod)
        for out in (loaded(q, k, v), layer(q, k, v), flex_attention(q, k, v, None, mask)):
            check_gradients([out], expected, inputs)
        layer.ids //= 2
        loaded.ids //= 2
    assert type(mask.q_indices) is torch.Tensor


@pytest.mark.filterwarnings("ignore:While compiling")
@pytest.mark.parametrize("strict", [False, True])
def test_exporting_a_module_that_slices_its_mask(strict):
    whole = made(causal)

    class Step(torch.nn.Module):
        def forward(self, q, k, v):
            mask = whole[:, :, 2]
            mask.mask_mod, mask.seq_lengths = lambda b, h, q, kv: kv <= 20, (1, KV)
            return flex_attention(q, k, v, block_mask=mask)

    q, k, v = tensors(1)
    program = torch.export.export(Step(), (q, k, v), strict=strict)
    for module in (program.module(), Step()):
        check(module(q, k, v), q, k, v, visible=torch.arange(KV) <= 20)


def test_a_mask_as_an_input_of_an_exported_program():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return flex_attention(q, k, v, block_mask=mask)

    q, k, v = tensors()
    mask = made(Documents())
    program = torch.export.export(Layer(), (q, k, v, mask)).module()
    check(program(q, k, v, mask), q, k, v, None, mask.mask_mod)


@pytest.mark.parametrize(
    "mode", [lambda: FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode]
)
def test_lists_that_are_first_read_under_a_mode_are_ordinary(mode):
    mask = made(causal)
    with mode():
        read(mask)
    expected = theirs.create_block_mask(causal, None, None, Q, KV, "cpu", 8)
    assert torch.equal(mask.q_indices, expected.q_indices)
    mask.kv_num_blocks.zero_()

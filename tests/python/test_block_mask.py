from xml.etree import ElementTree

import numpy as np
import pytest
from oracle import assert_close, attend, qkv

import flexattn as fa

Q, K, V = qkv()


def test_blocks_match_brute_force_and_survive_export():
    def mod(b, h, q, kv):
        return q + 10 * b >= kv + h

    options = {"batch": 2, "heads": 4, "block_size": (8, 16)}
    mask = fa.BlockMask.create(mod, 37, 53, **options)
    imported = fa.BlockMask.from_indices(mask.to_indices(), mod, 37, 53, **options)
    assert (mask.batch, mask.heads, mask.q_len, mask.kv_len) == (2, 4, 37, 53)
    assert (mask.block_size, mask.grid) == ((8, 16), (5, 4))

    visible, hidden = mod(*np.indices((2, 4, 37, 53))), 0
    for b, h, row, column in np.ndindex(2, 4, 5, 4):
        block = visible[b, h, 8 * row : 8 * row + 8, 16 * column : 16 * column + 16]
        kind = "full" if block.all() else "partial" if block.any() else "empty"
        assert mask.block(b, h, row, column) == imported.block(b, h, row, column) == kind
        hidden += block.size * (kind == "empty")
    assert mask.sparsity() == pytest.approx(100 * hidden / visible.size)

    expected, _ = attend(Q, K, V, mask_mod=mod)
    assert_close(fa.attention(Q, K, V, block_mask=imported), expected)
    assert_close(
        fa.attention(Q[:, :, 8:24], K, V, block_mask=mask.slice(1, 3)), expected[:, :, 8:24]
    )


def test_a_mask_is_a_snapshot_unless_it_is_live():
    ids = np.arange(53) // 10

    def mod(b, h, q, kv):
        return ids[q] == ids[kv]

    mask = fa.BlockMask.create(mod, 37, 53)
    copied, live = mask.with_mask_mod(mod), mask.with_live_mask_mod(mod)
    before, _ = attend(Q, K, V, mask_mod=mod)
    ids[:] = np.arange(53) // 7
    assert_close(fa.attention(Q, K, V, block_mask=mask), before)
    assert_close(fa.attention(Q, K, V, block_mask=copied), before)
    assert_close(fa.attention(Q, K, V, block_mask=live), attend(Q, K, V, mask_mod=mod)[0])


def test_it_prints_the_chosen_head():
    mask = fa.BlockMask.create("q >= kv + 4 * h", 8, 8, heads=2, block_size=4)
    assert repr(mask) == (
        "BlockMask(q_len=8, kv_len=8, batch=None, heads=2, block_size=(4, 4), sparsity=50.00%)"
    )
    assert str(mask).splitlines()[1:3] == ["0 ░░· ", "4 ██░░"]
    assert mask.to_text(h=1).splitlines()[:2] == ["0 · · ", "4 ░░· "]
    with pytest.raises(fa.InvalidArgumentError, match="head"):
        mask.to_text(h=2)
    with pytest.raises(fa.InvalidArgumentError, match="max_cells"):
        mask.to_svg(max_cells=0)


def test_pictures_are_bounded_and_hold_text_as_text():
    huge = fa.BlockMask.create(fa.masks.causal(), 2**22, 2**22)
    checkered = fa.BlockMask.create("(q // 8 + kv // 8) % 2 == 0", 512, 512, block_size=8)
    assert len(huge._repr_svg_()) < 20_000 and len(str(huge)) < 4_000
    assert len(checkered._repr_svg_()) < 200_000
    assert ElementTree.fromstring(huge._repr_svg_())[0].text == "q >= kv"

    title = "</title><b>&'" + "é" * 99
    picture = ElementTree.fromstring(huge.to_svg(title=title))
    assert picture[0].text == title
    assert {node.tag.rpartition("}")[2] for node in picture.iter()} == {
        *("svg", "title", "rect", "text", "g", "path")
    }


def test_an_empty_mask_has_no_picture():
    mask = fa.BlockMask.create(fa.masks.causal(), 0, 5)
    assert mask._repr_svg_() is None and str(mask) == repr(mask)


@pytest.mark.full
@pytest.mark.parametrize("imported", [False, True])
def test_the_limit_on_runs(imported):
    """Every other block of a row is a run. This takes about 3 GB and half a minute."""
    runs = 2**14

    def build(rows):
        if not imported:
            return fa.BlockMask.create("kv % 2 == 0", rows, 2 * runs, block_size=1)
        lists = {
            "kv_num_blocks": np.broadcast_to(np.int32(runs), (1, 1, rows)),
            "kv_indices": np.broadcast_to(2 * np.arange(runs), (1, 1, rows, runs)),
        }
        return fa.BlockMask.from_indices(lists, None, rows, 2 * runs, block_size=1)

    assert build(2**27 // runs).sparsity() == 50
    with pytest.raises(fa.LimitError, match=f"more than {2**27} runs"):
        build(2**27 // runs + 1)

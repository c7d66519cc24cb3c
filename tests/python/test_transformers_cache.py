"""The dynamic cache appends in place for a flexattn model, and is otherwise what it was."""

import copy
import importlib

import needs
import pytest

torch = needs.package("torch")
transformers = needs.package("transformers")
needs.package("flexattn.transformers")

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer  # noqa: E402

from flexattn.transformers import _cache  # noqa: E402


@pytest.fixture(autouse=True)
def small_caches_append_too(monkeypatch):
    monkeypatch.setattr(_cache, "_LEAST_APPENDED_TO", 0)


def tokens(count, batch=2, dtype=torch.float32):
    return [torch.randn(batch, count, 3, dim).transpose(1, 2).to(dtype) for dim in (4, 6)]


def layers(window=None):
    """Ours, as a flexattn model leaves it, and transformers' own."""
    if window is None:
        pair = _cache.InPlaceLayer(), DynamicLayer()
    else:
        pair = _cache.InPlaceWindowLayer(window), DynamicSlidingWindowLayer(window)
    update(pair, tokens(5))
    _cache.note_attention()
    return pair


def update(pair, new):
    actual, expected = (layer.update(*new) for layer in pair)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert pair[0].get_mask_sizes(1) == pair[1].get_mask_sizes(1)
    return actual, expected


@pytest.mark.parametrize("window", [None, 4, 30])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_appends_seldom_copy_and_change_no_earlier_result(mode, window):
    with mode():
        pair = layers(window)
        results = [update(pair, tokens(1 + step % 2)) for step in range(70)]
    assert len({actual[0].untyped_storage().data_ptr() for actual, _ in results}) == 2
    torch.testing.assert_close(*zip(*results, strict=True), rtol=0, atol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.crop(-2),
        lambda layer: layer.reorder_cache(torch.tensor([1, 1])),
        lambda layer: setattr(layer, "keys", layer.keys[:1].expand(2, -1, -1, -1)),
        lambda layer: setattr(layer, "keys", layer.keys.double()),
        lambda layer: layer.keys.share_memory_().mul_(2),
        lambda layer: layer.reset(),
        lambda layer: copy.copy(layer).update(*tokens(1)),
        lambda layer: copy.deepcopy(layer).update(*tokens(1)),
    ],
)
def test_whatever_else_is_done_to_a_layer(change):
    pair = layers()
    earlier = update(pair, tokens(1))
    for layer in pair:
        change(layer)
    twins = [copy.copy(layer) for layer in pair]
    results = [earlier, *(update(each, tokens(2)) for each in (pair, pair, twins))]
    torch.testing.assert_close(*zip(*results, strict=True), rtol=0, atol=0)


@torch.no_grad()
def test_a_small_cache_is_copied_until_it_has_grown(monkeypatch):
    monkeypatch.undo()
    pair = layers()
    keys = [update(pair, tokens(count))[0][0] for count in (1, 1, 1000, 1, 1)]
    assert [key.is_contiguous() for key in keys] == [True, True, True, False, False]
    assert keys[3].data_ptr() == keys[4].data_ptr()


def test_gradients_pass_and_other_sizes_are_refused():
    pair, new = layers(), [x.requires_grad_() for x in tokens(1)]
    with torch.no_grad():
        update(pair, tokens(1))
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            pair[0].update(*tokens(1, batch=1))
    assert torch.autograd.grad(update(pair, new)[0][0].sum(), new[0])[0].eq(1).all()


@pytest.mark.parametrize("name", ["flexattn", "sdpa"])
def test_generate_copies_only_for_other_implementations(name):
    config = transformers.LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
    keys = []
    model.register_forward_hook(lambda _, __, out: keys.append(next(iter(out[-1]))[0]))
    model.generate(torch.ones(1, 3).long(), min_new_tokens=6, max_new_tokens=6)
    assert len({key.data_ptr() for key in keys}) == (2 if name == "flexattn" else 6)


def test_transformers_can_still_export_a_cache():
    executorch = importlib.import_module("transformers.integrations.executorch")
    executorch.register_dynamic_cache_export_support()
    kinds = ["full_attention", "sliding_attention"]
    config = transformers.Qwen3Config(
        num_hidden_layers=2, layer_types=kinds, use_sliding_window=True, sliding_window=9
    )
    cache, new = transformers.DynamicCache(config=config), tokens(3)
    for layer in range(2):
        cache.update(*new, layer)
    leaves = torch.utils._pytree.tree_leaves(cache)
    torch.testing.assert_close(leaves, [new[0], new[0], new[1], new[1]], rtol=0, atol=0)

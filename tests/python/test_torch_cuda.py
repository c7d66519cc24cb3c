"""CUDA tensors. These tests need a GPU, and a package built with FLEXATTN_WITH_CUDA."""

import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_oracle import (  # noqa: E402
    DIFFERENTIABLE,
    KV,
    B,
    H,
    Q,
    assert_near,
    attend,
    causal,
    check,
    check_gradients,
    check_mod_gradients,
    learning,
    mask_mods,
    reference,
    score_mods,
    tensors,
)

import flexattn  # noqa: E402
from flexattn.torch import (  # noqa: E402
    AuxRequest,
    create_block_mask,
    flex_attention,
    scaled_dot_product_attention,
)

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or flexattn.torch._native.why_not_cuda() is not None,
    reason="no GPU, or flexattn was built without CUDA",
)


@pytest.mark.parametrize("name", score_mods())
def test_score_mods(name):
    q, k, v = tensors(device="cuda")
    mod = score_mods("cuda")[name]
    check(flex_attention(q, k, v, mod), q, k, v, mod)


@pytest.mark.parametrize("name", mask_mods())
def test_mask_mods(name):
    q, k, v = tensors(device="cuda")
    mod = mask_mods("cuda")[name]
    mask = create_block_mask(mod, B, H, Q, KV, BLOCK_SIZE=(16, 8))
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)
    assert mask.kv_indices.is_cuda
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("q_len", [1, 300])
def test_groups_and_statistics(dtype, q_len):
    q, k, v = tensors(q_len, 333, 2, dtype, "cuda", dim=64)
    mask, mod = create_block_mask(causal, None, None, q_len, 333), score_mods("cuda")["softcap"]
    out, aux = flex_attention(q, k, v, mod, mask, None, True, return_aux=AuxRequest(True, True))
    for actual, expected in zip((out, *aux), reference(q, k, v, mod, causal), strict=True):
        assert_near(actual, expected, dtype)


@pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask])
def test_live_tables_and_edited_lists(make):
    q, k, v = tensors(q_len=1, device="cuda")
    position = torch.tensor(KV - 1, device="cuda")
    mask = make(lambda b, h, q, kv: kv <= position, None, None, 1, KV, "cuda", 16)
    keys = torch.arange(KV, device="cuda")
    for _ in range(2):
        check(flex_attention(q, k, v, block_mask=mask), q, k, v, visible=keys <= position)
        position -= 10
    mask.kv_num_blocks.data.fill_(1)
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, visible=keys < 16)


def test_a_mask_follows_its_tables_also_in_a_cuda_graph():
    q, k, v = tensors(device="cuda")
    ids = torch.arange(max(Q, KV), device="cuda") // 16

    def documents(b, h, q, kv):
        return ids[q] == ids[kv]

    mask = create_block_mask(documents, None, None, Q, KV, "cuda", 16)
    flex_attention(q, k, v, block_mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flex_attention(q, k, v, block_mask=mask)
    ids //= 2
    graph.replay()
    check(out, q, k, v, None, documents)
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, documents)


def test_work_goes_on_the_current_stream():
    q, k, v = tensors(device="cuda")
    late = torch.zeros_like(q)
    flex_attention(late, k, v)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late.copy_(q)
        out = flex_attention(late, k, v)
    stream.synchronize()
    check(out, q, k, v)


@pytest.mark.parametrize("fault", ["reads table", "by zero"])
def test_a_fault_spoils_its_row_and_fails_a_later_call(fault):
    q, k, v = tensors(device="cuda")
    numbers = torch.ones(Q, dtype=torch.int64, device="cuda")
    numbers[3] = 0 if fault == "by zero" else 2
    bias = torch.zeros(2, device="cuda")
    out = flex_attention(q, k, v, lambda s, b, h, q, kv: s + bias[numbers[q]] * (kv // numbers[q]))
    assert out.isnan().all(-1).equal(out.isnan().any(-1))
    assert out.isnan().all(-1).equal((numbers != 1).expand(B, H, Q))
    with pytest.raises(flexattn.ModFaultError, match=fault):
        flex_attention(q, k, v)
    check(flex_attention(q, k, v), q, k, v)


def test_a_hidden_key_need_not_be_finite():
    inputs = q, k, v = learning(*tensors(device="cuda"))
    mask = create_block_mask(lambda b, h, q, kv: kv != 5, None, None, Q, KV)
    results = []
    for value in (0, torch.nan):
        k.data[:, :, 5] = v.data[:, :, 5] = value
        out = flex_attention(q, k, v, block_mask=mask)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
def test_rows_of_a_huge_bias_get_the_gradients_of_softmax(bias):
    inputs = q, k, v = learning(*tensors(device="cuda"))
    mask = torch.zeros(Q, KV, device="cuda")
    mask[:9] = bias
    ours = scaled_dot_product_attention(q, k, v, mask)
    plain = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v
    found, expected = (torch.autograd.grad(out.square().sum(), inputs) for out in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_sdpa_and_autocast():
    q, k, v = tensors(device="cuda")
    visible = torch.rand(B, 1, Q, KV, device="cuda") < 0.5
    for mask in (visible, visible.float().log()):
        check(scaled_dot_product_attention(q, k, v, mask), q, k, v, visible=visible)
    with torch.autocast("cuda", torch.float16):
        out = scaled_dot_product_attention(q, k, v, is_causal=True)
    check(out, q.half(), k.half(), v.half(), None, causal)


def test_compiled():
    q, k, v = tensors(device="cuda")
    score_mod, mask_mod = score_mods("cuda")["dense"], mask_mods("cuda")["documents"]
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    out = compiled(q, k, v, score_mod, create_block_mask(mask_mod, None, None, Q, KV))
    check(out, q, k, v, score_mod, mask_mod)


def test_mixed_devices_are_named():
    q, k, v = tensors(device="cuda")
    with pytest.raises(flexattn.Error, match=r"cpu.*cuda|cuda.*cpu"):
        flex_attention(q, k.cpu(), v)


def test_tables_on_the_host_are_uploaded():
    q, k, v = tensors(device="cuda")
    out = flex_attention(q, k, v, score_mods("cpu")["table first"])
    check(out, q, k, v, score_mods("cuda")["table first"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_device_that_is_not_current():
    q, k, v = tensors(device="cuda:1")
    out, lse = flex_attention(q, k, v, return_lse=True)
    assert (lse.device, torch.cuda.current_device()) == (q.device, 0)
    check(out, q, k, v)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_of_score_mods(name):
    check_mod_gradients(flex_attention, name, "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask])
def test_gradients_with_groups_and_masks(dtype, make):
    inputs = q, k, v = learning(*tensors(300, 333, 2, dtype, "cuda", dim=64))
    mask = make(causal, None, None, 300, 333, "cuda")
    results = flex_attention(q, k, v, None, mask, enable_gqa=True, return_lse=True)
    check_gradients(results, attend(q, k, v, None, causal), inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_the_mask_of_the_cpu(dtype):
    inputs = q, k, v = learning(*tensors(dtype=dtype, device="cuda"))
    identity = torch.eye(KV).expand(B, H, KV, KV)
    torch.manual_seed(5)
    factors = KV * scaled_dot_product_attention(
        torch.zeros(q.shape), torch.zeros(k.shape), identity, dropout_p=0.3
    )
    expected = (attend(q, k, identity.cuda())[0] * factors.cuda()) @ v.double()

    def dropped():
        return scaled_dot_product_attention(q, k, v, dropout_p=0.3)

    for run in (
        dropped,
        lambda: checkpoint(dropped, use_reentrant=False),
        lambda: flex_attention(q, k, v, dropout_p=0.3),
    ):
        torch.manual_seed(5)
        out = run()
        assert_near(out, expected)
        check_gradients([out], [expected], inputs, dtype)


def test_a_model_learns_with_its_stock_dropout():
    transformers = needs.package("transformers")
    needs.package("flexattn.transformers")
    tokens = torch.arange(300, device="cuda").view(2, 150) * 7 % 50
    losses = {}
    for way in ("flexattn", "sdpa"):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=2, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=way
        ).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        losses[way] = []
        for _ in range(20):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.train()(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[way].append(loss.item())
    assert losses["flexattn"] == pytest.approx(losses["sdpa"], abs=0.15)
    assert losses["flexattn"][-1] < losses["flexattn"][0] / 2


def test_gradients_of_small_products_and_of_parts_left_to_pytorch():
    sizes = ((8,), (H, 8), (KV, 5))
    tables = [torch.randn(size, device="cuda") / 3 for size in sizes]
    inputs = q, k, v, first, second, rows = learning(*tensors(device="cuda"), *tables)

    def mod(s, b, h, q, kv):
        hidden = torch.erf(first * torch.asinh(s))
        return s + (second[h] * hidden).sum() + (rows[kv][0].abs() + 1).digamma()

    check_gradients([flex_attention(q, k, v, mod)], attend(q, k, v, mod), inputs)


def test_gradients_when_compiled():
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    check_mod_gradients(compiled, "parameter", "cuda")


def test_the_gradient_of_a_table_on_the_host():
    inputs = q, k, v, gain = learning(*tensors(device="cuda"), torch.tensor(0.7))
    out = flex_attention(q, k, v, lambda s, *_: s * gain)
    check_gradients([out], attend(q, k, v, lambda s, *_: s * gain.cuda()), inputs)


def test_gradients_go_on_the_forward_calls_stream():
    inputs = q, k, v = learning(*tensors(device="cuda"))
    weights = torch.randn_like(q)
    expected = torch.autograd.grad(flex_attention(q, k, v), inputs, weights)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = flex_attention(q, k, v)
        torch.cuda._sleep(200_000_000)
        found = torch.autograd.grad(out, inputs, late.copy_(weights))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)

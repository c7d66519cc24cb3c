"""Attention in float64 by plain PyTorch operations, and the mods that several tests share."""

import math

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

B, H, Q, KV = 2, 4, 45, 70
TOLERANCES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors(q_len=Q, kv_len=KV, kv_heads=H, dtype=torch.float32, device="cpu", batch=B, dim=16):
    generator = torch.Generator().manual_seed(q_len * 1000 + kv_len)
    shapes = [(batch, H, q_len, dim), *[(batch, kv_heads, kv_len, dim)] * 2]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


class IndexByTensors(TorchFunctionMode):
    """Keeps indexing from asking for the value of an index, which vmap could not give."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(item, torch.Tensor) for item in items):
                return torch.ops.aten.index(args[0], items)
        return func(*args, **(kwargs or {}))


def evaluate(mod, shape, device, *scores):
    """`mod` at every position of `shape`."""
    for dim in reversed(range(4)):
        mod = torch.vmap(mod, (*[0] * len(scores), *[0 if d == dim else None for d in range(4)]))
    with IndexByTensors():
        return mod(*scores, *(torch.arange(size, device=device) for size in shape))


def attend(q, k, v, score_mod=None, mask_mod=None, scale=None, visible=None, sinks=None):
    """The output, the lse and the largest scores, with their graph."""
    q, k, v = (t.double() for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = evaluate(score_mod, scores.shape, q.device, scores).double()
    if mask_mod is not None:
        visible = evaluate(mask_mod, scores.shape, q.device)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    logits = scores
    if sinks is not None:
        logits = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., : k.shape[2]]
    return weights @ v, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf), scores.amax(-1)


def reference(*arguments, **options):
    return [result.detach() for result in attend(*arguments, **options)]


def learning(*inputs):
    return [tensor.requires_grad_() for tensor in inputs]


def check_gradients(actual, expected, inputs, dtype=torch.float32):
    """Compares the gradients of one seeded weighted sum of each list of results."""
    generator = torch.Generator().manual_seed(2)
    weights = [torch.randn(x.shape, generator=generator).to(x) for x in actual]

    def gradients(results, keep):
        pairs = zip(results, weights, strict=False)
        loss = sum((x.nan_to_num(neginf=0) * w).sum() for x, w in pairs)
        loss = loss + 0 * inputs[0].sum()
        return torch.autograd.grad(loss, inputs, retain_graph=keep, materialize_grads=True)

    # The two may share the graph of their inputs.
    for wanted, found in zip(gradients(expected, True), gradients(actual, False), strict=True):
        tolerance = TOLERANCES[dtype if found.itemsize > 2 else found.dtype]
        scale = max(1, wanted.abs().max().item())
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance * scale)


def assert_near(actual, expected, dtype=None):
    tolerance = TOLERANCES[dtype or actual.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def check(out, q, k, v, score_mod=None, mask_mod=None, **options):
    assert (out.dtype, out.device) == (q.dtype, q.device)
    assert_near(out, reference(q, k, v, score_mod, mask_mod, **options)[0])


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def causal(b, h, q, kv):
    return q >= kv


@torch.library.custom_op("flexattn_test::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x)


squash.register_fake(torch.empty_like)


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.ops.flexattn_test.squash(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, in_dims, x):
        return torch.tanh(x), 0


def score_mods(device="cpu", parameters=None):
    """If `parameters` is a list, the mods' float tensors require gradients, and are added to it."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        tensor = torch.randn(shape, generator=generator).to(device)
        if parameters is not None:
            parameters.append(tensor.requires_grad_())
        return tensor

    slopes, bias, gain, wide = normal(H), normal(B, H, Q, KV), normal(), normal(KV, 3, 2 * Q)
    q_rows, k_rows = normal(B, H, Q, 8), normal(B, 1, KV, 8)
    points, buckets = normal(KV, 3), normal(16, H)
    half_bias, edges = bias.bfloat16(), torch.tensor([-20, -3, 0, 1, 9], device=device)
    learned = torch.nn.Parameter(normal(H, Q + KV), requires_grad=parameters is not None)
    if parameters is not None:
        parameters.append(learned)

    def bucketed(score, b, h, q, kv):
        distance = (kv - q).abs()
        far = 4 + (torch.log(distance.clamp(min=1).float() / 4.1) / math.log(16) * 4).to(torch.long)
        bucket = torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 7)))
        bucket += (kv > q).to(torch.long) * 8
        return score + buckets[bucket, h]

    def in_place(score, b, h, q, kv):
        total = score.clone()
        alias = total
        total *= 0.5
        total += slopes[h]
        return alias.sub_(q % 3).abs_()

    def unpacked(score, b, h, q, kv):
        x, y, _ = points[q] - points[kv]
        return score - torch.stack([x, y, x * y]).abs().amax() + torch.stack([x, y])[h % 2]

    return {
        "alibi": lambda s, b, h, q, kv: s + torch.exp2(-((h + 1) * 8.0 / H)) * (kv - q),
        "softcap": lambda s, b, h, q, kv: 2 * torch.tanh(s / 2),
        "custom op": lambda s, b, h, q, kv: 2 * Squash.apply(s / 2),
        "table first": lambda s, b, h, q, kv: gain * s + gain - slopes[h] / (gain**2 + 1),
        "dense": lambda s, b, h, q, kv: s + bias[b, h, q, kv],
        "chained": lambda s, b, h, q, kv: s + bias[b][0][q][kv] + bias[1][h, q][-1 - kv],
        "sliced": lambda s, b, h, q, kv: s + wide[kv, 1, ::2][q] + wide[..., q][kv][1:][b],
        "narrow table": lambda s, b, h, q, kv: s + half_bias[b, h, q, kv].to(s.dtype),
        "parameter": lambda s, b, h, q, kv: s + learned[h, q - kv + KV],
        "aten": lambda s, b, h, q, kv: torch.ops.aten.mul.Tensor(
            s, torch.ops.aten.index(slopes, [h])
        ),
        "made inside": lambda s, b, h, q, kv: torch.where(
            kv % 2 == 0, s * torch.arange(H, device=s.device)[h], torch.tensor(-math.inf)
        ),
        "derived table": lambda s, b, h, q, kv: s * slopes.softmax(0)[h] + bias.shape[0],
        "hidden rows": lambda s, b, h, q, kv: s.masked_fill(q - 3 < kv, -math.inf),
        "method where": lambda s, b, h, q, kv: s.where(q > kv, -s) + gain.where(q > 3, s),
        "constant": lambda s, b, h, q, kv: s.new_full((), 2.5) + torch.zeros_like(s),
        "integer": lambda s, b, h, q, kv: (q - kv) % 5,
        "dot": lambda s, b, h, q, kv: s + torch.dot(q_rows[b, h, q], k_rows[b, h // H, kv]),
        "product": lambda s, b, h, q, kv: s + (q_rows[b, h, q] * k_rows[b, 0, kv]).sum(-1),
        "column": lambda s, b, h, q, kv: s + wide[kv, :, q] @ points[q],
        "distance": lambda s, b, h, q, kv: s - (points[q] - points[kv]).pow(2).sum().sqrt(),
        "norm": lambda s, b, h, q, kv: s - (points[q] + 1).norm() * points[kv].mean(),
        "bucketize": lambda s, b, h, q, kv: s + buckets[torch.bucketize(kv - q, edges), h],
        "functional": lambda s, b, h, q, kv: functional.softplus(s) + functional.relu(s) ** 2,
        "embedding": lambda s, b, h, q, kv: s + functional.embedding(abs(q - kv) % 16, buckets)[h],
        "gather": lambda s, b, h, q, kv: (
            s * slopes.gather(0, h[None])[0] + buckets.index_select(0, (kv % 16).view(1))[0, h]
        ),
        "bucketed": bucketed,
        "in place": in_place,
        "unpacked": unpacked,
    }


# Those whose gradients PyTorch gives. A distance of zero has none, nor has Squash a backward.
DIFFERENTIABLE = [name for name in score_mods() if name not in ("distance", "custom op")]


def check_mod_gradients(attention, name, device="cpu"):
    inputs = q, k, v = learning(*tensors(device=device))
    mod = score_mods(device, inputs)[name]
    dtype = torch.bfloat16 if name == "narrow table" else torch.float32
    check_gradients(attention(q, k, v, mod, return_lse=True), attend(q, k, v, mod), inputs, dtype)


def mask_mods(device="cpu"):
    lengths = torch.tensor([9, 1, 33, 27], device=device)
    ids = torch.arange(4, device=device).repeat_interleave(lengths)
    starts = (lengths.cumsum(0) - lengths).int()
    prefix, offset = torch.tensor([5, 40], device=device), torch.tensor(7, device=device)
    allowed = (torch.arange(B * KV, device=device) % 5 != 0).view(B, KV)
    landmarks = torch.tensor([0, 17, 69], device=device)

    def documents(b, h, q, kv):
        return (ids[q] == ids[kv]) & causal(b, h, q - starts[ids[q]], kv - starts[ids[kv]])

    def neighborhood(b, h, q, kv):
        def near(x, y, size):
            return (x.clamp(1, size - 2) - y).abs() <= 1

        return near(q // 7, kv // 7, 10) & near(q % 7, kv % 7, 7)

    def hashed(b, h, q, kv):
        state = (q.int() * 1103515245 + kv.int() * 1664525 + 2000000011) * 22695477
        return (state >> 20) % 3 == 0

    def joined(b, h, q, kv):
        result = q.new_zeros((), dtype=torch.bool)
        for part in (documents, lambda b, h, q, kv: kv < 2):
            result = result | part(b, h, q, kv).to(result.device)
        return result

    return {
        "causal": causal,
        "window": lambda b, h, q, kv: (abs(q - kv) <= 20) & ((q - kv) % 2 == 0),
        "documents": documents,
        "prefix": lambda b, h, q, kv: (kv < prefix[b]) + (q >= kv),
        "per head": lambda b, h, q, kv: (q + offset >= kv) * (q - kv < 8 * h),
        "padding": lambda b, h, q, kv: allowed[b, kv],
        "landmarks": lambda b, h, q, kv: (kv == landmarks).any() ^ (q == kv),
        "nothing": lambda b, h, q, kv: b.new_zeros((), dtype=torch.bool),
        "neighborhood": neighborhood,
        "hashed": hashed,
        "joined": joined,
    }

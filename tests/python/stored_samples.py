"""Writes what a release stores, with the results that it gives, for test_torch_stored.py.

    python -c 'import stored_samples; stored_samples.write("../stored/REVISION")'

Run it once for a release, with that release's package. Saved masks name the mods below, so those
keep their names.
"""

import copy
import json
import pickle
from pathlib import Path

import torch

import flexattn
from flexattn.torch import (
    AuxRequest,
    BlockMask,
    _attend,
    create_block_mask,
    flex_attention,
    scaled_dot_product_attention,
)

B, H, N, DIM, BLOCK = 2, 2, 12, 2, 4

SCORE_TEXTS = [
    "score + (q - kv) * 0.125 - kv % 3 + q // 5 / 4 + -score ** 2 + pow(abs(score), 1.5)",
    "score + ((q & kv | h) ^ ~b) / 8 + ((q << 2) >> kv % 3) / 16 + (q % 3) ** (kv % 3) / 4",
    "score + (q < kv) + (q <= 3) * (kv > 4) - (q >= kv + 2) + (q == kv) - (h != b)",
    "score if 2 < q < 9 and not kv == 3 or kv == 0 else where(h > 0, -score, float('-inf'))",
    "min(score, 0.5) + max(q, kv) / 4 + minimum(kv, 2) * maximum(score, 0) + clamp(score, -1, 1)",
    "floor(kv / 3) + exp(-abs(score)) + exp2(-h) * log(kv + 1) + log2(q + kv + 1) - sqrt(kv)",
    "tanh(score) + sigmoid(score) * sin(kv) + cos(q * score) + clamp(score, min=0) + 2 ** -1 * kv",
    "score * bool(kv % 2) + int(kv * 0.75) / 4 + long(kv > q) + float(kv) % 2.5 + kv // 1.5 / 4",
    "score * gain + slopes[h] * kv + rows[q][1] * rows[-1 - kv, 0] + dot(rows[q], rows[kv])",
    "(d := (q_idx - kv_idx).abs().float(), torch.tanh(score) - math.sqrt(d) + wide[kv])[-1]",
]
MASK_TEXTS = [
    "(q >= kv) & (ids[q] == ids[kv]) | ~(kv > 0)",
    "(True & (kv < lengths[b])) ^ (False | (kv == h)) ^ (wide[kv] > inf) ^ (wide[q] == nan)",
]


class Documents:
    def __init__(self, ids):
        self.ids = ids

    def __call__(self, b, h, q, kv):
        return (self.ids[b, q] == self.ids[b, kv]) & (q + h >= kv)


def causal(b, h, q, kv):
    return q >= kv


def second_row(b, h, q, kv):
    return q + BLOCK >= kv


def _arrays():
    torch.manual_seed(0)
    arrays = dict(zip("qkv", torch.randn(3, B, H, N, DIM), strict=True))
    return arrays | {
        "gain": torch.tensor(0.75),
        "slopes": torch.tensor([0.25, -0.125]).bfloat16(),
        "rows": torch.randn(N, 3),
        "wide": torch.randn(N).double(),
        "ids": torch.arange(N).int() // 5,
        "lengths": torch.tensor([N, 7]),
    }


def _masks():
    """A mask in each state that it can be in."""
    ids = torch.stack([torch.arange(N) // 5, torch.arange(N) // 9])

    def made(mod=causal, sizes=(None, None), **options):
        return create_block_mask(mod, *sizes, N, N, "cpu", BLOCK, **options)

    read, both, edited, assigned, sliced = made(), made(), made(), made(), made()[:, :, 1]
    _ = read.kv_indices, both.q_indices
    edited.full_kv_num_blocks.zero_()
    assigned.kv_num_blocks = torch.zeros_like(assigned.kv_num_blocks)
    sliced.mask_mod, sliced.seq_lengths = second_row, (BLOCK, N)
    lists = torch.tensor([[[2, 1, 0]]]), torch.tensor([[[[2, 0], [1, 0], [0, 0]]]])
    return {
        "runs": made(),
        "tables": made(Documents(ids), (B, H)),
        "read": read,
        "read both ways": both,
        "edited": edited,
        "assigned": assigned,
        "sliced": sliced,
        "cropped": made()._adjust(7, 10),
        "moved": made().to("cpu"),
        "copied": copy.deepcopy(made()),
        "no full blocks": made(separate_full_blocks=False),
        "write order": made(compute_dq_write_order=True),
        "given": BlockMask.from_kv_blocks(*lists, None, None, BLOCK, None, (N, N), False),
    }


class _Mods(torch.nn.Module):
    """Captured tensors, stopped gradients, casts, and a mask that is made inside."""

    def __init__(self, arrays):
        super().__init__()
        self.rows = torch.nn.Parameter(arrays["rows"].clone())
        self.gain = torch.nn.Parameter(arrays["gain"].clone())
        self.ids = torch.nn.Buffer(arrays["ids"])
        self.wide = torch.nn.Buffer(arrays["wide"])

    def forward(self, q, k, v):
        def score_mod(s, b, h, q, kv):
            stopped = s * (s * self.gain).detach() + s.relu() + self.rows[q] @ self.rows[kv]
            integers = (kv % 3 - 1) ** (h - 2) + 2 ** (h - kv % 3) + q.int() * kv.int() % 3
            return stopped + integers + self.rows[kv, 0].bfloat16() + self.wide[kv].float()

        def mask_mod(b, h, q, kv):
            return (self.ids[q] == self.ids[kv]) | (kv <= b)

        mask = create_block_mask(mask_mod, B, None, N, N, "cpu", BLOCK)
        out, aux = flex_attention(q, k, v, score_mod, mask, 0.5, return_aux=AuxRequest(True, True))
        return out, *aux


class _Kinds(torch.nn.Module):
    """SDPA with both kinds of mask, sinks, and lists that the caller gave."""

    def __init__(self, arrays):
        super().__init__()
        self.bias = torch.nn.Parameter(arrays["rows"] @ arrays["rows"].T)
        self.sinks = torch.nn.Parameter(arrays["slopes"].float())
        self.counts = torch.nn.Buffer(torch.tensor([[[2, 1, 0]]]))
        self.indices = torch.nn.Buffer(torch.tensor([[[[2, 0], [1, 0], [0, 0]]]]))

    def forward(self, q, k, v):
        given = BlockMask.from_kv_blocks(
            self.counts, self.indices, None, None, BLOCK, causal, (N, N), False
        )
        return (
            scaled_dot_product_attention(q, k, v, self.bias, is_causal=True),
            scaled_dot_product_attention(q, k[:, :1], v[:, :1], self.bias > 0, enable_gqa=True),
            _attend.attend(q, k, v, mask_mod=causal, sinks=self.sinks)[0],
            flex_attention(q, k, v, block_mask=given),
        )


class _Inference(torch.nn.Module):
    def forward(self, q, k, v):
        mask = create_block_mask(causal, None, None, q.shape[2], k.shape[2], "cpu", BLOCK)
        return (flex_attention(q, k, v, lambda s, b, h, q, kv: s.tanh(), mask),)


def with_text(entry, arrays):
    """The output for an entry of texts.json."""
    kind = flexattn.ScoreMod if entry["kind"] == "score_mod" else flexattn.MaskMod
    tables = {name: array for name, array in arrays.items() if name not in "qkv"}
    mod = kind(entry["text"], tables)
    return mod, flexattn.attention(*(arrays[name] for name in "qkv"), **{entry["kind"]: mod})


def with_mask(mask, arrays):
    q_len, kv_len = mask.seq_lengths
    k, v = (arrays[name][:, :, :kv_len] for name in "kv")
    return flex_attention(arrays["q"][:, :, :q_len], k, v, block_mask=mask)


def with_program(program, arrays, backward):
    """The results, and then the gradients of the inputs and of the parameters."""
    module = program.module()
    inputs = [arrays[name].clone().requires_grad_(backward) for name in "qkv"]
    results = list(module(*inputs))
    if backward:
        loss = sum(result.sin().sum() for result in results)
        parameters = [value for _, value in sorted(module.named_parameters())]
        results += torch.autograd.grad(loss, inputs + parameters)
    return [result.detach() for result in results]


def write(folder):
    folder, arrays, results = Path(folder), _arrays(), {}
    flexattn.save_safetensors(folder / "arrays.safetensors", arrays, {"made by": "flexattn"})

    texts = []
    for kind, sources in (("score_mod", SCORE_TEXTS), ("mask_mod", MASK_TEXTS)):
        for text in sources:
            mod, out = with_text({"kind": kind, "text": text}, arrays)
            texts.append({"kind": kind, "text": text, "printed": str(mod)})
            results[text] = out
    (folder / "texts.json").write_text(json.dumps(texts, indent=1) + "\n")

    masks = _masks()
    torch.save(masks, folder / "masks.pt")
    (folder / "mask.pickle").write_bytes(pickle.dumps(masks["tables"]))
    for name, mask in masks.items():
        results[name] = with_mask(mask, arrays), mask.to_dense()

    inputs = tuple(arrays[name].clone() for name in "qkv")
    length = {2: torch.export.Dim.DYNAMIC}
    programs = {
        "mods": torch.export.export(_Mods(arrays), inputs),
        "kinds": torch.export.export(_Kinds(arrays), inputs),
    }
    with torch.no_grad():
        programs["inference"] = torch.export.export(
            _Inference(), inputs, dynamic_shapes=[length] * 3
        )
    for name, program in programs.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It names the writer's folders.
        torch.export.save(program, folder / f"{name}.pt2")
        results[name] = with_program(program, arrays, name != "inference")
    torch.save({"arrays": arrays, "results": results}, folder / "expected.pt")

"""llama.cpp's two forms of attention, and its matrix product, as graphs for ggml's CPU backend."""

import math
import os
from dataclasses import dataclass

import torch
from ggml import Ggml, Tensor
from problem import (
    MAX_FOLDED_QUERIES,
    LinearProblem,
    PagedProblem,
    Problem,
    Setup,
    require_memory,
    rotated,
)
from ragged import alibi_slopes, cache_dtypes, named_mods, stacked, to_ragged, token_error
from torch.nn.functional import pad
from trial import Reporter, Trial, pin_openmp_threads

FLASH, MATMUL = "flash_attn_ext", "mul_mat"
KEY_MULTIPLE = 32  # llama.cpp pads its cache too: the fast products need whole vectors.
ALIBI_MAX_BIAS = 8.0


@dataclass
class Part:
    """One attention node's inputs, as [batch, heads, length, dim]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None  # Additive.
    softcap: float = 0.0
    max_bias: float = 0.0


def version() -> str | None:
    return Ggml(1).version() if os.environ.get("GGML_ROOT") else None


def setups(problem: Problem | PagedProblem) -> list[Setup]:
    dtypes = cache_dtypes(problem, "q8_0")
    q_len = problem.q_len if isinstance(problem, Problem) else min(problem.q_lens)
    fold = problem.fields["heads"] > problem.fields["kv_heads"] and q_len <= MAX_FOLDED_QUERIES
    layouts = ["grouped", "folded"] if fold else [""]
    # Its tiled kernel, for many queries, has no bf16.
    flash = [d for d in dtypes if d != "bf16" or q_len <= MAX_FOLDED_QUERIES]
    return [
        *(Setup(dtype, heads, FLASH) for dtype in flash for heads in layouts),
        *(Setup(dtype, layouts[-1], MATMUL) for dtype in dtypes if dtype != "q8_0"),
    ]


def linear_setups(problem: LinearProblem) -> list[Setup]:
    return [
        Setup(dtype) for dtype in (["q8_0"] if problem.storage == "i8" else ["f32", "f16", "bf16"])
    ]


def _additive(seen: torch.Tensor) -> torch.Tensor:
    return torch.where(seen, 0.0, -math.inf)[None, None]


def _plain_part(problem: Problem) -> Part:
    q, k, v = map(problem.tensor, "qkv")
    part = Part(q, k, v, softcap=problem.softcap())
    slopes = alibi_slopes(problem)
    own_slopes = torch.exp2(-ALIBI_MAX_BIAS / problem.heads * torch.arange(1, problem.heads + 1))
    if slopes is not None and torch.allclose(slopes, own_slopes):
        distance = torch.arange(problem.kv_len) - torch.arange(problem.q_len)[:, None]
        part.mask = problem.bias(Setup("f32"), with_score=False) + distance
        part.max_bias = ALIBI_MAX_BIAS
    elif problem.is_causal() and not problem.score:  # In far less memory than bias() needs.
        mask = torch.full((1, 1, problem.q_len, problem.kv_len), -math.inf, dtype=torch.float16)
        part.mask = mask.triu_(1)
    elif problem.mask or problem.score:
        part.mask = problem.bias(Setup("f32"), with_score=not part.softcap)
    return part


def _parts(problem: Problem | PagedProblem) -> list[Part]:
    """It has no pages: a request's keys are contiguous, but for a prefix that all share."""
    if isinstance(problem, Problem) and (problem.score or not named_mods(problem).documents):
        return [_plain_part(problem)]
    ragged = to_ragged(problem, KEY_MULTIPLE)
    requests = range(len(ragged.q_lens))
    if (shared := problem.fields.get("shared_keys")) and max(ragged.q_lens) == 1:
        # Its unified cache: the requests are the queries of one sequence, and a mask parts them.
        k, v = (
            torch.cat([ragged.keys(pool, r, shared if r else 0) for r in requests], dim=1)[None]
            for pool in (ragged.k, ragged.v)
        )
        owners = torch.arange(-1, len(requests)).repeat_interleave(
            torch.tensor([shared, *(n - shared for n in ragged.kv_lens)])
        )
        seen = (owners < 0) | (owners == torch.arange(len(requests))[:, None])
        return [Part(ragged.q.transpose(0, 1)[None], k, v, _additive(seen))]
    if max(ragged.q_lens) == 1 and len(set(ragged.kv_lens)) == 1:
        return [Part(*stacked(ragged))]
    parts, causal = [], named_mods(problem).causal
    for r, q in enumerate(ragged.q.split(ragged.q_lens)):
        k, v = (ragged.keys(pool, r)[None] for pool in (ragged.k, ragged.v))
        seen = torch.ones(len(q), k.shape[2], dtype=torch.bool).tril(k.shape[2] - len(q))
        mask = _additive(seen) if causal and len(q) > 1 else None
        parts.append(Part(q.transpose(0, 1)[None], k, v, mask))
    return parts


def _fold(part: Part) -> None:
    batch, heads, q_len, dim = part.q.shape
    group = heads // part.k.shape[1]
    part.q = part.q.reshape(batch, -1, group * q_len, dim)
    if part.mask is not None:
        mask = part.mask.expand(-1, max(group, part.mask.shape[1]), q_len, -1)
        part.mask = mask.reshape(len(mask), -1, group * q_len, mask.shape[-1])


def _pad_keys(part: Part) -> None:
    if extra := -part.k.shape[2] % KEY_MULTIPLE:
        if part.mask is None:
            part.mask = torch.zeros(1, 1, part.q.shape[2], part.k.shape[2])
        part.mask = pad(part.mask, (0, extra), value=-math.inf)
        part.k, part.v = (pad(x, (0, 0, 0, extra)) for x in (part.k, part.v))


def attend(
    ggml: Ggml,
    form: str,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    dim: int,
    *,
    max_bias: float = 0.0,
    softcap: float = 0.0,
) -> Tensor:
    q, k, v, mask = inputs
    scale = dim**-0.5
    if form == FLASH:
        return ggml.op(FLASH, q, k, v, mask, scale, max_bias, softcap)
    scores = ggml.op(MATMUL, k, q)
    if softcap:
        scores, scale = ggml.op("tanh", ggml.op("scale", scores, scale / softcap)), softcap
    return ggml.op(MATMUL, v, ggml.op("soft_max_ext", scores, mask, scale, max_bias))


def _node(
    ggml: Ggml, part: Part, inputs: list[torch.Tensor], mask: Tensor | None, setup: Setup
) -> Tensor:
    dim, v_dim = part.q.shape[-1], part.v.shape[-1]
    q, k = ggml.tensor(inputs[0], "f32"), ggml.tensor(inputs[1], setup.dtype, dim)
    if len(inputs) == 2:
        v = ggml.view(k, inputs[1], v_dim)
    else:
        v = ggml.tensor(inputs[2], setup.dtype, v_dim if setup.form == FLASH else 0)
    return attend(
        ggml, setup.form, (q, k, v, mask), dim, max_bias=part.max_bias, softcap=part.softcap
    )


def _encoded(ggml: Ggml, part: Part, setup: Setup) -> list[torch.Tensor]:
    inputs = [ggml.encode(part.q, "f32"), ggml.encode(part.k, setup.dtype)]
    if setup.form == MATMUL:  # As in llama.cpp, this form has a transposed cache of values.
        return [*inputs, ggml.encode(part.v.mT, setup.dtype)]
    latent = part.v.shape[-1] < part.k.shape[-1]
    return inputs if latent else [*inputs, ggml.encode(part.v, setup.dtype)]


def time_attention(problem: Problem | PagedProblem, trial: Trial, reporter: Reporter) -> None:
    pin_openmp_threads(trial.threads)
    setup, ggml = trial.setup, Ggml(trial.threads)
    flash, heads = setup.form == FLASH, problem.fields["heads"]
    if isinstance(problem, Problem) and not flash:
        require_memory(4.0 * problem.scores(), "its scores")
    parts = _parts(problem)
    masks, encoded, mask_dtype = [], [], "f16" if flash else "f32"
    for part in parts:
        if setup.heads == "folded":
            _fold(part)
        if not flash:
            _pad_keys(part)
        mask = part.mask
        masks.append(
            None if mask is None else ggml.tensor(ggml.encode(mask, mask_dtype), mask_dtype)
        )
        encoded.append(_encoded(ggml, part, setup))

    graphs, each = [], len(encoded[0])
    for copy in rotated([x for inputs in encoded for x in inputs], trial.rotation):
        outputs = [
            _node(ggml, part, copy[i * each : (i + 1) * each], masks[i], setup)
            for i, part in enumerate(parts)
        ]
        graphs.append(ggml.graph(outputs))

    def by_token(part: Part, output: Tensor) -> torch.Tensor:
        batch, nodes_heads, rows, _ = part.q.shape
        dim = part.v.shape[-1]
        if flash:
            out = ggml.read(output, [batch, rows, nodes_heads, dim]).transpose(1, 2)
        else:
            out = ggml.read(output, [batch, nodes_heads, rows, dim])
        return out.reshape(batch, heads, -1, dim).transpose(1, 2).flatten(0, 1)

    reporter.ready(ggml.instruction_sets())
    reporter.time_calls(
        trial,
        lambda run: graphs[run % len(graphs)](),
        lambda _: token_error(problem, torch.cat(list(map(by_token, parts, outputs)))),
    )


def time_linear(problem: LinearProblem, trial: Trial, reporter: Reporter) -> None:
    pin_openmp_threads(trial.threads)
    dtype, ggml = trial.setup.dtype, Ggml(trial.threads)
    rows, _, width = problem.sizes
    x = ggml.tensor(ggml.encode(problem.tensor("x").view(rows, width), "f32"), "f32")
    graphs = []
    for (weight,) in rotated([ggml.encode(problem.tensor("weight"), dtype)], trial.rotation):
        output = ggml.op(MATMUL, ggml.tensor(weight, dtype, width), x)
        graphs.append(ggml.graph([output]))
    reporter.ready(ggml.instruction_sets())
    reporter.time_calls(
        trial,
        lambda run: graphs[run % len(graphs)](),
        lambda _: problem.error(ggml.read(output, problem.sizes[:2])),
    )

"""PyTorch's compiled FlexAttention, its SDPA, and create_block_mask."""

from collections.abc import Callable
from typing import Any

import torch
from problem import BackwardProblem, Problem, Setup, require_memory, rotated
from torch._inductor.compile_fx import compile_fx
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from trial import Reporter, Trial


def _compile(function: Callable[..., Any], reporter: Reporter) -> Callable[..., Any]:
    """torch.compile with its default backend, reporting when the kernel has been built."""

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        compiled = compile_fx(graph, inputs)
        reporter.ready()
        return compiled

    return torch.compile(function, backend=inductor, dynamic=False, fullgraph=True)


def _block_mask_arguments(problem: Problem) -> dict[str, Any]:
    return {
        "mask_mod": problem.mask_mod(),
        "B": None,
        "H": None,
        "Q_LEN": problem.q_len,
        "KV_LEN": problem.kv_len,
        "device": "cpu",
        "BLOCK_SIZE": (problem.fields["q_block"], problem.fields["kv_block"]),
    }


def _block_mask(problem: Problem) -> BlockMask:
    """What create_block_mask gives, made a row of blocks at a time to bound its memory."""
    arguments = _block_mask_arguments(problem)
    mod, step = arguments["mask_mod"], problem.fields["q_block"]
    rows = []
    for begin in range(0, problem.q_len, step):
        shifted = {
            "mask_mod": _shift_queries(mod, begin),
            "Q_LEN": min(step, problem.q_len - begin),
        }
        rows.append(create_block_mask(**(arguments | shifted)))
    names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    lists: dict[str, Any] = {n: torch.cat([getattr(row, n) for row in rows], dim=2) for n in names}
    return BlockMask.from_kv_blocks(
        **lists,
        BLOCK_SIZE=arguments["BLOCK_SIZE"],
        mask_mod=mod,
        seq_lengths=(problem.q_len, problem.kv_len),
    )


def _shift_queries(mod: Callable[..., Any], offset: int) -> Callable[..., Any]:
    return lambda b, h, q, kv: mod(b, h, q + offset, kv)


def flex_setups(problem: Problem) -> list[Setup]:
    if problem.fields["kind"] == "mask":
        return [Setup(form="eager"), Setup(form="compiled")]
    # Folding would change what the mods see.
    plain = not problem.mask and not problem.score
    layouts = [heads for heads in problem.head_layouts() if heads != "folded" or plain]
    return [Setup(dtype, heads) for dtype in problem.dtypes() for heads in layouts]


def time_flex(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    if problem.fields["kind"] == "mask":
        _time_create_block_mask(problem, trial, reporter)
        return
    copies = rotated(problem.inputs(trial.setup), trial.rotation)
    options = {
        "score_mod": problem.score_mod() if problem.score else None,
        "block_mask": _block_mask(problem) if problem.mask else None,
        "enable_gqa": trial.setup.heads == "grouped",
    }
    flex = _compile(flex_attention, reporter)
    reporter.time_calls(trial, lambda i: flex(*copies[i % len(copies)], **options), problem.error)


def _time_create_block_mask(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    require_memory(float(problem.q_len * problem.kv_len), "its dense mask")
    arguments = _block_mask_arguments(problem)
    create: Callable[..., BlockMask] = create_block_mask
    if trial.setup.form == "compiled":
        create = _compile(create_block_mask, reporter)
    else:
        reporter.ready()
    reporter.time_calls(
        trial, lambda _: create(**arguments), lambda mask: abs(mask.sparsity() - trial.sparsity)
    )


def sdpa_setups(problem: Problem) -> list[Setup]:
    form = "additive" if problem.mask or problem.score else ""
    if problem.is_causal() and not problem.score:
        form = "causal"
    return [Setup(d, heads, form) for d in problem.dtypes() for heads in problem.head_layouts()]


def time_sdpa(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    bias = problem.bias(trial.setup) if trial.setup.form == "additive" else None
    copies = rotated(problem.inputs(trial.setup), trial.rotation)
    causal, grouped = trial.setup.form == "causal", trial.setup.heads == "grouped"

    def call(run: int) -> torch.Tensor:
        q, k, v = copies[run % len(copies)]
        return scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)

    reporter.ready()
    reporter.time_calls(trial, call, problem.error)


def time_sdpa_backward(problem: BackwardProblem, trial: Trial, reporter: Reporter) -> None:
    """Only the backward pass is timed. Like flexattn's, it gives the gradients of the tables."""
    leaves = [*problem.inputs(trial.setup), *problem.learned_tables().values()]
    q, k, v = [leaf.requires_grad_() for leaf in leaves][:3]
    causal, grouped = trial.setup.form == "causal", trial.setup.heads == "grouped"
    with torch.enable_grad():
        bias = problem.bias(trial.setup) if trial.setup.form == "additive" else None
        out = scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)
    grad_out = problem.tensor("d_out").to(out.dtype)
    reporter.ready()
    reporter.time_calls(
        trial,
        lambda _: torch.autograd.grad(out, leaves, grad_out, retain_graph=True),
        problem.gradient_error,
    )

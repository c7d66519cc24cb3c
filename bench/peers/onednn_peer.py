"""oneDNN's graph SDPA, through the program built from onednn_sdpa.cc."""

import torch
from problem import DTYPES, Problem, Setup, copies_to_rotate, require_memory
from program import time_program, write_input
from trial import Reporter, Trial


def onednn_setups(problem: Problem) -> list[Setup]:
    forms = ["additive" if problem.mask or problem.score else ""]
    if problem.is_causal() and not problem.score:
        forms.append("causal")
    if problem.mask and problem.softcap():
        forms.append("boolean")  # The only mask that it fuses with a soft cap.
    layouts = problem.head_layouts()
    return [Setup(d, heads, form) for d in problem.dtypes() for heads in layouts for form in forms]


def time_onednn(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    setup = trial.setup
    require_memory(8.0 * problem.scores(), "its scores and weights")
    tensors = problem.inputs(setup)
    copies = copies_to_rotate(tensors, trial.rotation)
    if setup.form == "additive":
        tensors.append(problem.bias(setup, with_score=not problem.softcap()))
    elif setup.form == "boolean":
        tensors.append(problem.bias(setup, with_score=False).isinf())
    if setup.heads == "grouped":
        # Its grouped pattern is [batch, KV heads, group, length, dim], with broadcasting.
        tensors = [x.unflatten(1, (min(x.shape[1], tensors[1].shape[1]), -1)) for x in tensors]

    dtype_names = {dtype: name for name, dtype in DTYPES.items()} | {torch.bool: "bool"}
    arguments: list[object] = [problem.softcap(), int(setup.form == "causal")]
    for name, tensor in zip(("q", "k", "v", "mask"), tensors, strict=False):
        write_input(trial, name, tensor)
        arguments.append(",".join([dtype_names[tensor.dtype], *map(str, tensor.shape)]))
    time_program(
        "onednn_sdpa",
        arguments,
        copies=copies,
        out_dtype=setup.dtype,
        problem=problem,
        trial=trial,
        reporter=reporter,
    )

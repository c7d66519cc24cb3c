"""oneDNN's graph SDPA, through the program built from onednn_sdpa.cc."""

import os
import subprocess

import torch
from problem import DTYPES, CannotRunError, Problem, Setup, copies_to_rotate, require_memory
from trial import Reporter, Trial

UNSUPPORTED_STATUS = 3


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
    scores = problem.batch * problem.heads * problem.q_len * problem.kv_len
    require_memory(8.0 * scores, "its scores and weights")
    tensors = problem.inputs(setup)
    copies = copies_to_rotate(tensors) if trial.rotate else 1
    if setup.form == "additive":
        tensors.append(problem.bias(setup, with_score=not problem.softcap()))
    elif setup.form == "boolean":
        tensors.append(problem.bias(setup, with_score=False).isinf())
    if setup.heads == "grouped":
        # Its grouped pattern is [batch, KV heads, group, length, dim], with broadcasting.
        tensors = [x.unflatten(1, (min(x.shape[1], tensors[1].shape[1]), -1)) for x in tensors]

    folder = trial.path.parent
    dtype_names = {dtype: name for name, dtype in DTYPES.items()} | {torch.bool: "bool"}
    arguments: list[object] = [trial.onednn, folder, trial.seconds, copies, problem.softcap()]
    arguments.append(int(setup.form == "causal"))
    for name, tensor in zip(("q", "k", "v", "mask"), tensors, strict=False):
        tensor.contiguous().view(torch.uint8).numpy().tofile(folder / name)
        arguments.append(",".join([dtype_names[tensor.dtype], *map(str, tensor.shape)]))

    # This process only waits from here on, and must leave the cores to the program.
    torch.set_num_threads(1)
    with subprocess.Popen(
        [str(argument) for argument in arguments],
        env=os.environ | {"OMP_NUM_THREADS": str(trial.threads)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as program:
        assert program.stdout is not None and program.stderr is not None
        for line in program.stdout:
            if line == "ready\n":
                reporter.ready()
            else:
                out = bytearray((folder / "out").read_bytes())
                error = problem.error(torch.frombuffer(out, dtype=DTYPES[setup.dtype]))
                reporter.result(float(line), error)
        message = program.stderr.read().strip()
    if program.returncode == UNSUPPORTED_STATUS:
        raise CannotRunError(message)
    if program.returncode != 0:
        raise RuntimeError(message or f"status {program.returncode}")

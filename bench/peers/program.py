"""Runs a peer that is a program. program.h describes the other side."""

import os
import subprocess

import torch
from problem import DTYPES, CannotRunError, Exported
from trial import Reporter, Trial

UNSUPPORTED_STATUS = 3


def write_input(trial: Trial, name: str, tensor: torch.Tensor) -> None:
    tensor.contiguous().view(torch.uint8).numpy().tofile(trial.path.parent / name)


def time_program(
    name: str,
    arguments: list[object],
    *,
    copies: int,
    out_dtype: str,
    problem: Exported,
    trial: Trial,
    reporter: Reporter,
) -> None:
    folder = trial.path.parent
    command = [trial.programs / name, folder, trial.seconds, copies, *arguments]
    # This process only waits from here on, and must leave the cores to the program.
    torch.set_num_threads(1)
    with subprocess.Popen(
        [str(word) for word in command],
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
                error = problem.error(torch.frombuffer(out, dtype=DTYPES[out_dtype]))
                reporter.result(float(line), error)
        message = program.stderr.read().strip()
    if program.returncode == UNSUPPORTED_STATUS:
        raise CannotRunError(message)
    if program.returncode != 0:
        raise RuntimeError(message or f"status {program.returncode}")

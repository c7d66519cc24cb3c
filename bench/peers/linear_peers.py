"""oneDNN's matmul with prepacked weights, and Eigen's product, on a frozen-weight workload."""

from problem import DTYPES, LinearProblem, Setup, copies_to_rotate
from program import time_program, write_input
from trial import Reporter, Trial


def onednn_setups(problem: LinearProblem) -> list[Setup]:
    """The dtype is the weight's. Some CPUs have a kernel for it only beside f32 rows."""
    narrow = [Setup(problem.storage, form=f"x in {x}") for x in (problem.fields["dtype"], "f32")]
    return [Setup("f32", form="x in f32"), *narrow]


def eigen_setups(problem: LinearProblem) -> list[Setup]:
    return [Setup(d, form=form) for d in ("f32", problem.storage) for form in ("whole", "split")]


def _write_inputs(problem: LinearProblem, trial: Trial, x_dtype: str) -> int:
    """Returns how many copies of the weight to go round."""
    weight, scales = problem.weight(trial.setup.dtype)
    if scales is not None:
        write_input(trial, "scales", scales)
    write_input(trial, "weight", weight)
    write_input(trial, "x", problem.tensor("x").to(DTYPES[x_dtype]))
    return copies_to_rotate([weight], trial.rotation)


def time_onednn(problem: LinearProblem, trial: Trial, reporter: Reporter) -> None:
    x_dtype = trial.setup.form.removeprefix("x in ")
    time_program(
        "onednn_linear",
        [*problem.sizes, x_dtype, trial.setup.dtype],
        copies=_write_inputs(problem, trial, x_dtype),
        out_dtype=x_dtype,
        problem=problem,
        trial=trial,
        reporter=reporter,
    )


def time_eigen(problem: LinearProblem, trial: Trial, reporter: Reporter) -> None:
    x_dtype = trial.setup.dtype if trial.setup.dtype in DTYPES else "f32"
    time_program(
        "eigen_linear",
        [*problem.sizes, trial.setup.dtype, trial.setup.form],
        copies=_write_inputs(problem, trial, x_dtype),
        out_dtype=x_dtype,
        problem=problem,
        trial=trial,
        reporter=reporter,
    )

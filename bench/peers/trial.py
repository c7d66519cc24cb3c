"""Runs one peer in one set-up, in a process of its own that can be stopped when time is up."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
from problem import CannotRunError, Setup, load_problem
from results import Timing

SET_UP_LIMIT_SECONDS = 900
ONE_RUN_SECONDS = 5
# Peers round in more places than flexattn may. This only tells a wrong result from a right one.
ERROR_LIMIT = 2e-2
FP8_ERROR_LIMIT = 8e-2  # Storing keys and values in three bits of fraction loses about 4e-2.

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    path: Path
    setup: Setup
    threads: int
    seconds: float  # How long to go on timing after the first run.
    limit: float  # For all runs together.
    rotation: int  # The bytes of inputs to go round, or 0 for one set.
    sparsity: float  # Of flexattn's mask, for a mask workload.
    compile_only: bool
    programs: Path  # The folder of the peers that are programs.
    screen: bool = False  # Count CPU time per thread, which other processes disturb far less.


class Reporter:
    """What a peer tells the parent process, in this order."""

    def __init__(self, connection: "Connection[Any, Any]") -> None:
        self._connection = connection

    def ready(self, kernel: str = "") -> None:
        """Set-up and compilation are over. `kernel` is what the peer says that it will run."""
        self._connection.send({"kernel": kernel})

    def result(self, seconds: float, error: float) -> None:
        """Once for the first run, and once for the median of the others."""
        self._connection.send((seconds, error))

    def time_calls(
        self,
        trial: Trial,
        call: Callable[[int], T],
        error_of: Callable[[T], float],
        prepare: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`call` takes the number of the run. The first may compile, so a second one follows.

        `prepare` comes before each run but the first, and is not timed.
        """

        def clock() -> float:
            return time.process_time() / trial.threads if trial.screen else time.perf_counter()

        start = clock()
        out = call(0)
        self.result(clock() - start, error_of(out))
        times: list[float] = []
        end = time.perf_counter() + trial.seconds
        while not times or time.perf_counter() < end:
            del out
            prepare(len(times) + 1)
            start = clock()
            out = call(len(times) + 1)
            times.append(clock() - start)
        self.result(statistics.median(times), error_of(out))


def pin_first_thread(count: int) -> list[int]:
    """Gives this thread a CPU. Returns one for each of the others, or none if there are too few.

    Linux may leave two new threads on one CPU for longer than a trial lasts. If they spin there, a
    short call takes a hundred times as long.
    """
    cpus = sorted(os.sched_getaffinity(0))
    if count > len(cpus):
        return []
    os.sched_setaffinity(0, cpus[:1])
    return cpus[1:count]


def pin_openmp_threads(count: int) -> None:
    """It must come before the process's first parallel region, which it starts."""
    before = set(os.listdir("/proc/self/task"))
    torch.zeros(count << 16)
    workers = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
    if len(workers) == count - 1:
        for thread, cpu in zip(workers, pin_first_thread(count), strict=False):
            os.sched_setaffinity(thread, {cpu})


# The first argument is the kind of problem that the peer is listed for.
Peer = Callable[[Any, Trial, Reporter], None]


def _child(peer: Peer, trial: Trial, connection: "Connection[Any, Any]") -> None:
    os.setpgid(0, 0)  # So that the compilers and programs that it starts stop with it.
    torch.set_num_threads(trial.threads)
    try:
        with torch.no_grad():
            peer(load_problem(trial.path), trial, Reporter(connection))
    except CannotRunError as error:
        connection.send(str(error))
    except Exception as error:  # A peer's failure is a result, not the end.
        # OpenVINO begins with a line for each place that the exception passed.
        lines = [x for x in str(error).splitlines() if x and not x.startswith("Exception from")]
        connection.send(f"failed with {type(error).__name__}: {' '.join(lines[:2])[:200]}")


def _follow(trial: Trial, connection: "Connection[Any, Any]") -> Timing:
    timing = Timing(setup=str(trial.setup), dtype=trial.setup.dtype)
    if not connection.poll(SET_UP_LIMIT_SECONDS):
        timing.note = f"not ready after {SET_UP_LIMIT_SECONDS} s"
        return timing
    if isinstance(message := connection.recv(), str) or trial.compile_only:
        timing.note = message if isinstance(message, str) else "ready"
        return timing
    timing.kernel = message["kernel"]

    error_limit = FP8_ERROR_LIMIT if trial.setup.dtype == "fp8" else ERROR_LIMIT
    start = time.monotonic()
    for turn in range(2):
        elapsed = time.monotonic() - start
        if elapsed > min(trial.limit / 2, ONE_RUN_SECONDS):
            break  # A second run would not end in time, or would tell nothing new.
        if not connection.poll(trial.limit + turn * trial.seconds - elapsed):
            break
        if isinstance(message := connection.recv(), str):
            timing.seconds, timing.note = None, message
            return timing
        # The first call of a compiled function includes its compilation; `elapsed` does not.
        timing.seconds = min(message[0], time.monotonic() - start) if turn == 0 else message[0]
        timing.error = message[1]
        if not message[1] <= error_limit:
            break

    if timing.error is None:
        timing.seconds, timing.stopped = trial.limit, True
    elif not timing.error <= error_limit:
        timing.note = f"wrong result, error {timing.error:.1e}"
        timing.seconds = timing.error = None
    return timing


def run_trial(peer: Peer, trial: Trial) -> Timing:
    # A killed child leaves its semaphores to the resource tracker, which frees them and complains.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    if trial.screen:  # Spinning would count as work.
        os.environ["OMP_WAIT_POLICY"] = "passive"
    # In Python 3.11 the server ignores our path, and each child would import PyTorch anew.
    here = str(Path(__file__).resolve().parent)
    if here not in (paths := os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [here, *paths]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["compare", "openvino", "onnxruntime", "onnx.helper"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(peer, trial, sender))
    process.start()
    sender.close()
    assert process.pid is not None
    try:
        return _follow(trial, receiver)
    except EOFError:
        process.join()
        note = f"crashed with status {process.exitcode}"
        return Timing(setup=str(trial.setup), dtype=trial.setup.dtype, note=note)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()

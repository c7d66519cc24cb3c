"""Times flexattn beside its peers, on the same inputs and threads. run.sh starts this.

Each peer runs in every set-up that it has, in a process of its own, and its fastest right one
counts. A set-up is a dtype, a layout of grouped heads, and a way to express the mods. Compiling,
converting inputs and building masks are not timed. All but oneDNN and Eigen are called from Python.
vLLM and OpenVINO read flexattn's shuffled pages, and the others get contiguous keys. Eigen, ggml
and vLLM are compiled for this very CPU.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ggml_peer
import layer_peers
import linear_peers
import onnxruntime_peer
import openvino_peer
import report
import torch
import vllm_peer
from onednn_peer import onednn_setups, time_onednn
from problem import Setup, load_problem
from results import PAGED_PEERS, PEERS, Results, Row, Timing, plain_form
from torch_peers import flex_setups, sdpa_setups, time_flex, time_sdpa, time_sdpa_backward
from trial import Peer, Trial, run_trial

# A peer's set-ups, and what times one.
Runner = tuple[Callable[[Any], list[Setup]], Peer]

ENGINES = {
    "vllm": vllm_peer,
    "openvino": openvino_peer,
    "onnxruntime": onnxruntime_peer,
    "ggml": ggml_peer,
}
ENGINE_RUNNERS: dict[str, Runner] = {
    name: (m.setups, m.time_attention) for name, m in ENGINES.items()
}
# For each kind of problem.
RUNNERS: dict[str, dict[str, Runner]] = {
    "attention": {
        "flex": (flex_setups, time_flex),
        "sdpa": (sdpa_setups, time_sdpa),
        "onednn": (onednn_setups, time_onednn),
        **ENGINE_RUNNERS,
    },
    "paged": ENGINE_RUNNERS,
    "backward": {"sdpa": (sdpa_setups, time_sdpa_backward)},
    "mask": {"flex": (flex_setups, time_flex)},
    "linear": {
        "onednn": (linear_peers.onednn_setups, linear_peers.time_onednn),
        "openvino": (openvino_peer.linear_setups, openvino_peer.time_linear),
        "ggml": (ggml_peer.linear_setups, ggml_peer.time_linear),
        "eigen": (linear_peers.eigen_setups, linear_peers.time_eigen),
    },
    "layer": {
        "sdpa": (layer_peers.torch_setups, layer_peers.time_torch),
        "ggml": (layer_peers.ggml_setups, layer_peers.time_ggml),
    },
}
DEFAULT_NAMES = ["prefill", "backward", "serving", "weights", "mask-document"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/peers/run.sh", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=DEFAULT_NAMES, metavar="NAME",
        help=f"workloads or groups (default: {' '.join(DEFAULT_NAMES)})")  # fmt: skip
    add("--peers", default=",".join(PEERS), help="which to time (default: %(default)s)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every CPU")
    add("--seconds", type=float, default=1.0, help="time spent on each set-up (default: 1)")
    add("--limit", type=float, default=30.0, help="stop a set-up after this long (default: 30)")
    add("--compile-only", action="store_true", help="fill Inductor's cache, and time nothing")
    add("--output", type=Path, help="write OUTPUT.json, .md and .svg (default: build/peers/peers)")
    add("--update", action="store_true", help="keep what OUTPUT.json has of the rest")
    add("--screen", action="store_true", help="rank set-ups by CPU time, on a busy machine")
    add("--winners", action="store_true", help="as --update, but time only the fastest set-ups")
    add("--within", type=float, default=10.0, metavar="RATIO",
        help="--winners skips what took more times flexattn's time (default: 10)")  # fmt: skip
    add("--tool", type=Path, required=True, help=argparse.SUPPRESS)
    add("--work", type=Path, required=True, help=argparse.SUPPRESS)
    add("--without-onednn", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.programs = options.work / "programs"
    options.peers = options.peers.split(",")
    if unknown := [peer for peer in options.peers if peer not in PEERS]:
        parser.error(f"no peer is named {unknown[0]!r}; choose from {', '.join(PEERS)}")
    if options.threads < 1 or not options.seconds >= 0 or not options.limit > 0:
        parser.error("--threads and --limit must be positive, and --seconds not negative")
    if not options.within > 0:
        parser.error("--within must be positive")
    if options.without_onednn:
        options.peers = [peer for peer in options.peers if peer != "onednn"]
    return options


def output_of(*command: object) -> str:
    done = subprocess.run([str(x) for x in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr.strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout.strip()


def bench(options: argparse.Namespace, *arguments: object) -> str:
    return output_of(options.tool, "bench", "--threads", options.threads, *arguments)


def describe_machine(options: argparse.Namespace) -> dict[str, str]:
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    tiny = json.loads(bench(options, "--json", "--seconds", 0, "decode-short"))[0]
    machine = {
        "CPU": name,
        "threads": str(options.threads),
        "instruction set": tiny["isa"],
        "PyTorch": str(torch.__version__),
    }
    if not options.without_onednn:
        machine["oneDNN"] = output_of(options.programs / "onednn_sdpa", "version")
    machine["Eigen"] = output_of(options.programs / "eigen_linear", "version")
    for peer, module in ENGINES.items():
        if version := module.version():
            machine["ggml" if peer == "ggml" else PEERS[peer]] = version
        elif peer in options.peers:
            print(f"peers: leaving {PEERS[peer]} out: it is not installed", file=sys.stderr)
            options.peers.remove(peer)
    return machine


def log(name: str, peer: str, timing: Timing) -> None:
    outcome = timing.note
    if timing.seconds is not None:
        outcome = f"{'over ' if timing.stopped else ''}{timing.seconds * 1e3:.3f} ms"
    if timing.error is not None:
        outcome += f", error {timing.error:.1e}"
    print(f"{name:<18} {peer:<11} {timing.setup:<34} {outcome}", file=sys.stderr, flush=True)


def time_flexattn(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Also run when only peers are wanted: it says whether the workload rotates its inputs."""
    seconds = options.seconds if "flexattn" in options.peers else 0
    result: dict[str, Any] = json.loads(bench(options, "--json", "--seconds", seconds, name))[0]
    return result


def runs_itself(peer: str, name: str) -> bool:
    """A peer without pages shares its times on a paged workload's plain form."""
    return peer in PAGED_PEERS or name == plain_form(name)


def time_peers(
    name: str,
    ours: dict[str, Any],
    options: argparse.Namespace,
    only: dict[str, set[str]] | None = None,
) -> dict[str, list[Timing]]:
    """`only` names the set-ups to time; without it, all are."""
    peers = [peer for peer in options.peers if only is None or only.get(peer)]
    peers = [p for p in peers if p != "flexattn" and runs_itself(p, name)]
    timings: dict[str, list[Timing]] = {}
    if not peers:
        return timings
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        path = Path(bench(options, "--export", folder, name))
        problem = load_problem(path)
        for peer, (setups, runner) in RUNNERS.get(problem.fields["kind"], {}).items():
            if peer not in peers:
                continue
            for setup in setups(problem):
                if only is not None and str(setup) not in only[peer]:
                    continue
                trial = Trial(
                    path=path,
                    setup=setup,
                    threads=options.threads,
                    seconds=options.seconds,
                    limit=options.limit,
                    rotation=ours["copies"] * ours["bytes"] if ours.get("copies", 1) > 1 else 0,
                    sparsity=ours.get("sparsity", 0.0),
                    compile_only=options.compile_only,
                    programs=options.programs,
                    screen=options.screen,
                )
                timing = run_trial(runner, trial)
                timing.screening = options.screen
                log(name, peer, timing)
                timings.setdefault(peer, []).append(timing)
    return timings


def choose_workloads(options: argparse.Namespace) -> list[dict[str, Any]]:
    """A paged form brings its plain form with it, since that is what most peers run."""
    named = json.loads(bench(options, "--list", "--json", *options.names))
    names = [name for w in named for name in (plain_form(w["name"]), w["name"])]
    workloads: list[dict[str, Any]] = json.loads(bench(options, "--list", "--json", *names))
    return workloads


def starting_results(json_path: Path, options: argparse.Namespace) -> Results:
    machine = describe_machine(options)
    if options.winners and not json_path.exists():
        sys.exit(f"--winners needs the results of an earlier run, but there is no {json_path}")
    if not (options.update or options.winners) or not json_path.exists():
        return Results(machine)
    results = Results.load(json_path)
    if any(machine.get(key, value) != value for key, value in results.machine.items()):
        sys.exit(f"{json_path} was measured with {results.machine}, not {machine}")
    results.machine |= machine
    return results


def time_winners(name: str, row: Row, ours: dict[str, Any], options: argparse.Namespace) -> None:
    timed = time_peers(name, ours, options, row.winners(options.within))
    for peer, timings in row.timings.items():
        if peer != "flexattn" and peer in options.peers and runs_itself(peer, name):
            again = {timing.setup: timing for timing in timed.get(peer, [])}
            timings[:] = [again.get(t.setup, replace(t, screening=True)) for t in timings]


def main() -> None:
    options = parse_arguments()
    workloads = choose_workloads(options)
    if options.compile_only:
        options.peers = ["flex"]
        for workload in workloads:
            if not workload["paged"]:
                time_peers(workload["name"], {}, options)
        return

    output = options.output or options.work / "peers"
    output.parent.mkdir(parents=True, exist_ok=True)
    json_path = Path(f"{output}.json")
    results = starting_results(json_path, options)

    for workload in workloads:
        name = workload["name"]
        if options.winners and name not in results.rows:
            print(f"peers: {json_path} has no {name}", file=sys.stderr)
            continue
        ours = time_flexattn(name, options)
        problem = ours["problem"]
        if problem["kind"] not in RUNNERS:
            print(f"peers: no peer runs {name}", file=sys.stderr)
            continue
        linear = problem["kind"] in ("linear", "layer")
        dtype = problem["storage"] if problem["kind"] == "linear" else problem.get("dtype", "")
        new = Row(workload["group"], dtype, paged=workload["paged"], linear=linear)
        row = results.rows.setdefault(name, new)
        if options.winners:
            time_winners(name, row, ours, options)
        else:
            row.timings |= time_peers(name, ours, options)
        if "flexattn" in options.peers:
            row.timings["flexattn"] = [Timing(dtype, dtype, ours["seconds"], error=ours["error"])]
            log(name, "flexattn", row.timings["flexattn"][0])
        results.share_peer_times()
        results.save(json_path)

    report.write_beside(json_path, results)
    print(report.markdown(results))
    print(f"wrote {output}.json, .md and .svg", file=sys.stderr)


if __name__ == "__main__":
    main()

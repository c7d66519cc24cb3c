"""Measures this machine, and stores the raw results in a folder of bench/results.

`make results MACHINE='Zen 5'` builds what this needs, runs it, and then runs tables.py. The
survey of all peers runs once, and every other figure is measured five times. Naming steps, such as
`workloads-3`, runs those alone. The step `hosts` stands for those that time whole models, in the
two servers and in transformers. They run only when named, as by `make results-hosts`.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from host_tables import DTYPES, LONG, SHORT
from recorded import RUNS
from tables import CHART, RESULTS, ROOT, WORKLOADS, close_workloads

BUILD = Path(os.environ.get("BUILD", ROOT / "build"))
PEERS = BUILD / "peers/run"
LLAMA = ROOT / "build-llama-cpp"
WIDE = LLAMA / "wide"
SIMULATED = ["decode-one", "decode-one-qwen", "chunk-64", "mixed", "bert", "llama"]


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def store(path: Path, value: object) -> None:
    """Each workload, or other entry, takes one line."""
    if isinstance(value, dict):
        entries, ends = [json.dumps({key: each})[1:-1] for key, each in value.items()], "{}"
    else:
        assert isinstance(value, list)
        entries, ends = [json.dumps(each) for each in value], "[]"
    path.write_text(f"{ends[0]}\n" + ",\n".join(entries) + f"\n{ends[1]}\n")


def machine(name: str) -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return {
        "name": name,
        "cpu": model[1] if model else platform.machine(),
        "version": output_of(BUILD / "flexattn", "--version").split()[-1],
        "commit": output_of("git", "-C", ROOT, "rev-parse", "--short", "HEAD").strip(),
    }


def bench(*arguments: object) -> object:
    return json.loads(output_of(BUILD / "flexattn", "bench", "--json", *arguments))


def script(name: str, *arguments: object, python: str = sys.executable) -> Any:
    return json.loads(output_of(python, ROOT / "bench" / name, "--json", *arguments))


def run_peers(*arguments: object) -> object:
    output_of(ROOT / "bench/peers/run.sh", "--output", PEERS, "--seconds", 0.2, *arguments)
    return json.loads(PEERS.with_suffix(".json").read_text())


def time_winners(survey: Path) -> object:
    """Times the chart's workloads and the close ones, in the survey's fastest set-ups."""
    found = json.loads(survey.read_text())
    close = close_workloads(survey)
    names = [*CHART, *close, *(name.removesuffix("-paged") for name in close)]
    found["rows"] = {name: found["rows"][name] for name in names}
    PEERS.with_suffix(".json").write_text(json.dumps(found))
    if close:
        run_peers(*close, "--winners", "--within", 1.6)
    return run_peers(*CHART, "--winners", "--within", 1000)


def steps(name: str, folder: Path) -> dict[str, Callable[[], object]]:
    """What a step returns is stored under its name."""
    found: dict[str, Callable[[], object]] = {
        "machine": lambda: machine(name),
        "survey": lambda: run_peers("--limit", 8),
    }
    for run in range(1, RUNS + 1):
        found[f"workloads-{run}"] = lambda: bench(*WORKLOADS, "--seconds", 0.4)
        found[f"peers-{run}"] = lambda: time_winners(folder / "survey.json")
        found[f"simulated-{run}"] = lambda: bench(*SIMULATED, "--simulate", 64, "--seconds", 0)
    # These scripts repeat their measurements themselves.
    found["mods"] = lambda: script("mod_costs.py")
    found["selections"] = lambda: script("natural_masks.py", "--runs", RUNS)
    found["selections-backward"] = lambda: script("natural_masks.py", "--runs", RUNS, "--backward")
    return found


def llama_cpp(*flags: object) -> object:
    """llama-bench times every prompt at every depth, so prefill and decode run apart."""
    run = partial(script, "hosts/llama_cpp_speed.py", "--runs", RUNS, "-r", 1, *flags)
    prefills = run("-n", 0, "-p", f"{SHORT},{LONG}")
    return prefills | run("-p", 0, "-n", 48, "-d", f"{SHORT},{LONG}")


def vllm(*arguments: object) -> object:
    options = ("--runs", RUNS, "--lengths", f"{SHORT},{LONG}", *arguments)
    return script("hosts/vllm_speed.py", *options, python=os.environ["VLLM_PYTHON"])


def host_steps() -> dict[str, Callable[[], object]]:
    models = partial(script, "transformers_speed.py", "--rounds", RUNS)
    ways = ("--ways", "flexattn", "frozen", "compiled")
    return {
        "llama-cpp": llama_cpp,
        "llama-cpp-q8_0": partial(llama_cpp, "-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"),
        "llama-cpp-wide": partial(llama_cpp, "--model", WIDE / "model.gguf"),
        "vllm": partial(vllm, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        "vllm-wide": partial(vllm, WIDE, "--load-format=dummy", "--skip-tokenizer-init"),
        **{f"transformers-{key}": partial(models, *ways, "--dtype", DTYPES[key]) for key in DTYPES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", help="what the tables call it, such as 'Zen 5'")
    parser.add_argument("steps", nargs="*", help="by default, all but the hosts")
    options = parser.parse_args()
    slug = "-".join(re.findall("[a-z0-9]+", options.machine.lower()))
    if not slug:
        parser.error("name the machine, as in: make results MACHINE='Zen 5'")
    usual, hosts = steps(options.machine, RESULTS / slug), host_steps()
    known = usual | hosts
    named = [each for step in options.steps for each in (hosts if step == "hosts" else [step])]
    if unknown := [step for step in named if step not in known]:
        parser.error(f"no step is named {unknown[0]!r}; choose from {', '.join(known)}")
    (RESULTS / slug).mkdir(parents=True, exist_ok=True)
    for step in named or usual:
        print(f"record: {step}", file=sys.stderr, flush=True)
        store(RESULTS / slug / f"{step}.json", known[step]())


if __name__ == "__main__":
    main()

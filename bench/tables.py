"""Makes the manual's measured tables, and its chart, from the raw results in bench/results.

It rewrites what stands between `<!--NAME-->` and `<!--/NAME-->` in README.md,
docs/performance.md and docs/cuda.md. Every figure is a median over the runs, and each machine that
record.py has measured gets columns of its own. The README and its chart show the machine named in
`HEADLINE`.
"""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).resolve().parent / "peers"))

import chart
from chart import figure
from gpu_tables import gpu_parts
from host_tables import model_table, server_table
from recorded import Cells, Machine, table
from results import PEERS, Results

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench/results"
PAGES = ("README.md", "docs/performance.md", "docs/cuda.md")
HEADLINE = "zen-5"
GPU = "h200"
CLOSE_LEAD = 1.3  # Workloads with a smaller lead in the survey are timed in every run.

CHART = {
    "llama": "A causal prompt, Llama's shape",
    "bert": "An encoder batch, BERT's shape",
    "window": "A sliding window",
    "document": "Packed documents",
    "softcap": "A soft cap, as in Gemma 2",
    "decode-gqa": "Decoding over 8K keys",
}
TABLES = {
    "prefill": {
        "llama": "Causal, 2,048 tokens, 32 heads of 128",
        "bert": "8 sequences of 384",
        "vit": "8 sequences of 197",
        "window": "A window of 512",
        "document": "Seven packed documents",
        "softcap": "A soft cap",
        "user-mod": "A custom mask and score mod",
        "causal-f32": "Causal, in f32",
        "llama-int8": "`llama` with int8 products",
        "alibi": "ALiBi, 2,048 tokens",
        "alibi-long": "ALiBi, 16,384 tokens",
        "chunk-bf16": "512 new tokens in a cache of 4,096",
        "chunk-q4_0": "The same, stored as q4_0",
        "llama-backward": "The backward pass of `llama`",
        "bert-backward": "The backward pass of `bert`",
    },
    "decode": {
        "decode-mha-paged": "One request, 32 KV heads, 8,192 keys",
        "decode-gqa-paged": "Eight requests, 8 KV heads",
        "decode-int8": "The same, stored as i8",
        "decode-fp8": "As fp8",
        "decode-q8_0": "As q8_0",
        "decode-q4_0": "As q4_0",
        "decode-mqa-paged": "One KV head, 131,072 keys",
        "decode-mla": "Latent attention",
        "verify-paged": "Trees of 8 drafted tokens",
        "mixed": "15 decodes and a prefill",
        "decode-short": "Only 128 keys",
    },
    "sparse": {
        "select-prefill": "8 blocks of 64 for each query",
        "select-grouped": "16 blocks, shared by 16 heads",
        "select-decode": "4,096 of 32,768 keys",
        "select-mla": "2,048 single keys, latent",
        "natten": "13 x 13 patches of an image",
    },
    "weights": {
        "linear-1": "One row by a 4096 x 4096 weight",
        "linear-int8": "The same, stored as i8",
        "linear-16": "16 rows",
        "linear-512": "512 rows",
        "linear-pruned": "512 rows, 75% of blocks zero",
        "layer-decode": "One token through a whole layer",
    },
    "masks": {
        "mask-document": "Packed documents, 4,096 tokens",
        "mask-million": "Documents and a window, a million tokens",
        "mask-shuffled": "The same, labelled in random order",
    },
}
WORKLOADS = [name for table in TABLES.values() for name in table]
MOD_SHAPES = {"prefill": "512 queries", "chunk": "48", "grouped": "12, grouped", "decode": "1"}


def compared(
    machines: list[Machine],
    header: Cells,
    columns: Cells,
    rows: dict[str, Cells],
    cells: Callable[[Machine, str], Cells],
) -> str:
    """A table in which each machine has the same `columns`."""
    titles = [f"{machine.name}: {column}" for machine in machines for column in columns]
    lines = (
        [*words, *(cell for machine in machines for cell in cells(machine, key))]
        for key, words in rows.items()
    )
    return table([*header, *titles], lines, len(header))


def machine_table(machines: list[Machine]) -> str:
    def row(machine: Machine) -> Cells:
        run, about = machine.runs("workloads", "llama")[0], machine.read("machine")
        return [
            *(machine.name, about["cpu"], f"`{run['isa']}`", str(run["threads"])),
            f"{machine.median('llama', 'ceiling_gflops'):.0f}",
            f"{machine.median('decode-gqa-paged', 'ceiling_gbps'):.0f}",
        ]

    header = ["Machine", "CPU", "Instruction set", "Threads", "Peak GFLOP/s", "Memory GB/s"]
    return table(header, map(row, machines), 3)


def workload_table(machines: list[Machine], name: str) -> str:
    def cells(machine: Machine, workload: str) -> Cells:
        time = figure(machine.median(workload, "seconds") * 1e3)
        if name == "masks":
            return [time, figure(machine.median(workload, "mask_bytes") / 1e6)]
        return [time, f"{machine.median(workload, 'ceiling_fraction'):.0%}"]

    rows = {workload: [f"`{workload}`", what] for workload, what in TABLES[name].items()}
    columns = ["ms", "MB" if name == "masks" else "of ceiling"]
    return compared(machines, ["Workload", "What it is"], columns, rows, cells)


def peer_table(machine: Machine) -> str:
    times = {workload: machine.peers(workload) for workload in CHART}
    timed = [peer for peer in PEERS.values() if any(peer in row for row in times.values())]
    rows = (
        [f"`{workload}`", *(figure(row[peer] * 1e3) if peer in row else "-" for peer in timed)]
        for workload, row in times.items()
    )
    about = machine.read("peers-1")["machine"]
    shown = {"PyTorch", *timed, *(["ggml"] if PEERS["ggml"] in timed else [])}
    versions = ", ".join(f"{name} {version}" for name, version in about.items() if name in shown)
    return table([f"{machine.name}: ms", *timed], rows) + f"The versions are {versions}.\n\n"


def survey_leads(survey: Path) -> dict[str, float]:
    """For each workload, the fastest peer's time over flexattn's."""
    leads = {}
    for name, row in Results.load(survey).rows.items():
        others = (row.ratio(row.best(peer)) for peer in row.timings if peer != "flexattn")
        leads[name] = min(ratio for ratio in others if ratio)
    return leads


def close_workloads(survey: Path) -> list[str]:
    return [name for name, lead in survey_leads(survey).items() if lead < CLOSE_LEAD]


def survey_table(machine: Machine) -> str:
    survey = machine.folder / "survey.json"
    surveyed = Results.load(survey).rows

    def row(name: str) -> Cells:
        leads = machine.leads(name)
        lead, key = min((leads[peer], key) for key, peer in PEERS.items() if peer in leads)
        best = surveyed[name].best(key)
        return [f"`{name}`", PEERS[key], best.setup if best else "", f"{lead:.2f}"]

    rows = sorted(map(row, close_workloads(survey)), key=lambda cells: cells[-1])
    header = [machine.name, "Fastest peer", "Its set-up", "Its time over flexattn's"]
    rest = [lead for lead in survey_leads(survey).values() if lead >= CLOSE_LEAD]
    return table(header, rows, 3) + (
        f"On the other {len(rest)}, in one run, the fastest peer took at least {min(rest):.1f} "
        f"times as long, and {median(rest):.1f} times as a median.\n\n"
    )


def mod_table(machines: list[Machine]) -> str:
    def cells(machine: Machine, mod: str) -> Cells:
        costs = machine.read("mods")[mod]
        return [f"{median(costs[shape]):.1f}" for shape in MOD_SHAPES]

    rows = {name: [name[0].upper() + name[1:]] for name in machines[0].read("mods")}
    return compared(machines, ["Mod or layout"], [*MOD_SHAPES.values()], rows, cells)


def selection_table(machines: list[Machine]) -> str:
    def cells(machine: Machine, mask: str) -> Cells:
        files = ("selections", "selections-backward")
        return [f"{median(machine.read(file)[mask]):.2f}" for file in files]

    rows = {name: [name] for name in machines[0].read("selections")}
    return compared(machines, ["Mask"], ["forward", "both passes"], rows, cells)


def simulated_table(machines: list[Machine]) -> str:
    names = [result["name"] for result in machines[0].read("simulated-1")]
    rows = (
        [machine.name, *(f"{machine.median(name, 'speedup', 'simulated'):.0f}" for name in names)]
        for machine in machines
    )
    return table(["Speed-up", *(f"`{name}`" for name in names)], rows)


def headlines(machine: Machine) -> dict[str, str]:
    def span(values: Iterable[float], form: str) -> str:
        ordered = sorted(values)
        return f"{ordered[0]:{form}} to {ordered[-1]:{form}}"

    def shares(*workloads: str) -> str:
        return span((machine.median(name, "ceiling_fraction") for name in workloads), ".0%")

    leads = [machine.leads(workload) for workload in CHART]
    quantized = ("decode-int8", "decode-fp8", "decode-q8_0", "decode-q4_0")
    return {
        "over-flex": span((lead[PEERS["flex"]] for lead in leads), ".1f"),
        "over-best": span((min(lead.values()) for lead in leads), ".1f"),
        "prefill-share": shares(*list(TABLES["prefill"])[:8]),
        "decode-share": shares("decode-mha-paged", "decode-gqa-paged"),
        "quantized-share": shares(*quantized),
    }


def outputs(results: Path = RESULTS) -> dict[Path, str]:
    """Each file that depends on the results, and what it should hold."""
    machines = [Machine(path.parent) for path in sorted(results.glob("*/machine.json"))]
    first = Machine(results / HEADLINE)
    parts = {
        "machines": machine_table(machines),
        "peers": "".join(map(peer_table, machines)),
        "survey": "".join(map(survey_table, machines)),
        "mods": mod_table(machines),
        "selections": selection_table(machines),
        "simulated": simulated_table(machines),
        "servers": "".join(map(server_table, machines)),
        "models": "".join(map(model_table, machines)),
        **{name: workload_table(machines, name) for name in TABLES},
        **headlines(first),
        **gpu_parts(RESULTS / GPU),
    }

    def fill(match: re.Match[str]) -> str:
        return f"<!--{match[1]}-->{parts[match[1]]}<!--/{match[1]}-->"

    marked = re.compile(r"<!--([\w-]+)-->.*?<!--/\1-->", re.S)
    files = {ROOT / page: marked.sub(fill, (ROOT / page).read_text("utf-8")) for page in PAGES}
    threads = first.runs("workloads", "llama")[0]["threads"]
    times = {title: first.peers(workload) for workload, title in CHART.items()}
    files[RESULTS / "speed.svg"] = chart.svg(f"{threads} cores of {first.name}", times)
    return files


if __name__ == "__main__":
    for path, text in outputs().items():
        path.write_text(text, "utf-8")

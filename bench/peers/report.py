"""The results of one run as Markdown tables and an SVG chart."""

from pathlib import Path
from statistics import geometric_mean

import chart
from chart import figure
from results import OWN_DTYPE_PEERS, PEERS, Results, Row, Timing

OTHERS = [peer for peer in PEERS if peer != "flexattn"]
ATTENTION_PEERS = [peer for peer in PEERS if peer != "eigen"]
LINEAR_PEERS = ["flexattn", "sdpa", "onednn", "openvino", "ggml", "eigen"]
# Rounding the weights and the output to bf16 stays below this.
NOTABLE_ERROR = 4e-3


def _mark(timing: Timing) -> str:
    return "> " if timing.stopped else "~" if timing.screening else ""


def _inexact(timing: Timing) -> bool:
    return (timing.error or 0) > NOTABLE_ERROR


def _milliseconds(timing: Timing | None) -> str:
    if timing is None or timing.seconds is None:
        return "-"
    return _mark(timing) + figure(timing.seconds * 1e3) + ("†" if _inexact(timing) else "")


def _ratio(row: Row, timing: Timing | None) -> str:
    ratio = row.ratio(timing)
    return _mark(timing) + figure(ratio) if timing and ratio else "-"


def _fastest(row: Row) -> tuple[str, Timing] | None:
    timed = [(PEERS[peer], timing) for peer in OTHERS if (timing := row.best(peer))]
    return min(timed, key=lambda pair: pair[1].seconds or 0, default=None)


def _mean(rows: list[Row], dtype: str | None) -> str:
    timed = [(r, t) for row in rows if (t := row.best("flex", dtype)) and (r := row.ratio(t))]
    if not timed:
        return "-"
    bound = "> " if any(timing.stopped for _, timing in timed) else ""
    count = "" if len(timed) == len(rows) else f" (over {len(timed)})"
    return f"{bound}{figure(geometric_mean(ratio for ratio, _ in timed))}{count}"


def _gaps(results: Results) -> list[str]:
    """Why cells are empty: one line for each peer and reason."""
    gaps: dict[tuple[str, str], list[str]] = {}
    for name, row in results.rows.items():
        for peer, timings in row.timings.items():
            if timings and row.best(peer) is None:
                gaps.setdefault((PEERS[peer], timings[0].note), []).append(name)
    return [f"- {who}, on {', '.join(names)}: {note}." for (who, note), names in gaps.items()]


def _errors(results: Results) -> list[list[str]]:
    lines = []
    for name, row in results.rows.items():
        ours = row.best("flexattn")
        shown = [(peer, row.best(peer)) for peer in OTHERS]
        shown += [(peer, row.best(peer, row.dtype)) for peer in OWN_DTYPE_PEERS]
        for peer, timing in shown:
            if timing and _inexact(timing):
                errors = [f"{t.error:.1e}" if t else "-" for t in (timing, ours)]
                line = [name, f"{PEERS[peer]} ({timing.setup})", *errors]
                lines += [] if line in lines else [line]
    return lines


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return ["| " + " | ".join(cells) + " |" for cells in [header, rule, *rows]]


def _times(rows: dict[str, Row], peers: list[str]) -> list[str]:
    def cells(row: Row) -> list[str]:
        who, timing = _fastest(row) or ("-", None)
        return [who, _ratio(row, timing), *(_milliseconds(row.best(peer)) for peer in peers)]

    return _table(
        ["Workload", "Fastest peer", "Its time / flexattn's", *(PEERS[peer] for peer in peers)],
        [[name, *cells(row)] for name, row in rows.items()],
    )


def _own_dtype_times(rows: dict[str, Row]) -> list[str]:
    peers = ["flexattn", *OWN_DTYPE_PEERS]
    return _table(
        ["Workload", "dtype", *(PEERS[peer] for peer in peers)],
        [
            [name, row.dtype, *(_milliseconds(row.best(peer, row.dtype)) for peer in peers)]
            for name, row in rows.items()
            if row.dtype in ("bf16", "f16") and not row.paged
        ],
    )


def _fastest_setups(results: Results) -> list[list[str]]:
    fastest = {name: _fastest(row) for name, row in results.rows.items()}
    return [[name, pair[0], pair[1].setup] for name, pair in fastest.items() if pair]


def _backward_times(rows: dict[str, Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        theirs = [row.best("sdpa", dtype) for dtype in (row.dtype, "f32")]
        ratios = [_ratio(row, timing) for timing in theirs]
        return [*map(_milliseconds, (row.best("flexattn"), *theirs)), *ratios]

    return _table(
        ["Workload", "flexattn", "SDPA", "SDPA in f32", "SDPA / flexattn", "In f32 / flexattn"],
        [[name, *cells(row)] for name, row in rows.items()],
    )


def markdown(results: Results) -> str:
    linear = {name: row for name, row in results.rows.items() if row.linear}
    backward = {name: row for name, row in results.rows.items() if row.group == "backward"}
    attention = {name: row for name, row in results.rows.items() if name not in linear | backward}
    bf16 = [row for row in attention.values() if row.dtype == "bf16" and not row.paged]
    groups = {row.group: [r for r in bf16 if r.group == row.group] for row in bf16}
    if len(groups) > 1:
        groups["all"] = bf16
    means = [
        [f"{group} ({len(rows)})", _mean(rows, "bf16"), _mean(rows, None)]
        for group, rows in groups.items()
    ]
    lines = [
        "# flexattn beside its peers",
        "",
        "; ".join(f"{key}: {value}" for key, value in results.machine.items()) + ".",
        "",
        "Milliseconds, in each peer's fastest set-up and dtype, on inputs converted beforehand.",
        "`>` marks a run that was stopped, and `~` a time from a screening run. `†` marks a less",
        "accurate result, listed below. On a mask workload, FlexAttention stands for",
        "`create_block_mask`. vLLM and OpenVINO read the pages of a `-paged` form; the other peers",
        "repeat their times on its plain form. On decode-int8 and decode-fp8, each peer has its",
        "own 8-bit format.",
        "",
        *_times(attention, ATTENTION_PEERS),
        "",
        "PyTorch on the workload's own 16-bit tensors:",
        "",
        *_own_dtype_times(attention),
        "",
        "FlexAttention's time over flexattn's, as a geometric mean without the paged workloads:",
        "",
        *_table(
            ["bf16 workloads", "FlexAttention in bf16", "In the faster of bf16 and f32"], means
        ),
    ]
    if backward:
        lines += [
            "",
            "The backward pass alone, with the gradient of the score mod's table if there is one.",
            "FlexAttention has no backward pass on the CPU.",
            "",
            *_backward_times(backward),
        ]
    if linear:
        lines += [
            "",
            "Frozen weights, beside the peers' matrix products, which multiply a pruned weight's",
            "zeros too. On layer-decode, SDPA stands for PyTorch's operations for the whole layer.",
            "",
            *_times(linear, LINEAR_PEERS),
        ]
    lines += ["", "The fastest peers' set-ups:", ""]
    lines += _table(["Workload", "Peer", "Set-up"], _fastest_setups(results))
    if errors := _errors(results):
        lines += [
            "",
            "† Relative L2 errors. On 8-bit workloads the reference has flexattn's stored values,",
            "so a peer's error includes what its own format loses, and flexattn's does not.",
            "",
        ]
        lines += _table(["Workload", "Peer", "Its error", "flexattn's"], errors)
    if gaps := _gaps(results):
        lines += ["", "Not timed:", "", *dict.fromkeys(gaps)]
    return "\n".join(lines) + "\n"


def write_beside(json_path: Path, results: Results) -> None:
    seconds = {
        name: {PEERS[peer]: t.seconds for peer in PEERS if (t := row.best(peer)) and t.seconds}
        for name, row in results.rows.items()
    }
    machine = f"{results.machine['CPU']}, {results.machine['threads']} threads"
    json_path.with_suffix(".md").write_text(markdown(results))
    json_path.with_suffix(".svg").write_text(chart.svg(machine, seconds))

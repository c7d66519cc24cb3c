"""The results as a Markdown table and an SVG chart."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from results import PEERS, Results, Row, Timing

OTHERS = [peer for peer in PEERS if peer != "flexattn"]
ATTENTION_PEERS = ["flexattn", "flex", "sdpa", "onednn"]
LINEAR_PEERS = ["flexattn", "onednn", "eigen"]
STYLES = {
    "flex": ("#0072b2", "o"),
    "sdpa": ("#e69f00", "s"),
    "onednn": ("#009e73", "D"),
    "eigen": ("#cc79a7", "^"),
}


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _milliseconds(timing: Timing | None) -> str:
    if timing is None or timing.seconds is None:
        return "-"
    return ("> " if timing.stopped else "") + _figure(timing.seconds * 1e3)


def _cell(row: Row, peer: str) -> str:
    native, best = row.best(peer, row.dtype), row.best(peer)
    if best is None or best.dtype == row.dtype or best.stopped:
        return _milliseconds(native or best)
    return f"{_milliseconds(native)} (f32: {_milliseconds(best)})"


def _closest(row: Row) -> str:
    ratios = [(r, t) for peer in OTHERS if (t := row.best(peer)) and (r := row.ratio(t))]
    if not ratios:
        return "-"
    ratio, timing = min(ratios, key=lambda pair: pair[0])
    return f"{'> ' if timing.stopped else ''}{_figure(ratio)}"


def _mean(rows: list[Row], dtype: str | None) -> str:
    timed = [(r, t) for row in rows if (t := row.best("flex", dtype)) and (r := row.ratio(t))]
    if not timed:
        return "-"
    bound = "> " if any(timing.stopped for _, timing in timed) else ""
    count = "" if len(timed) == len(rows) else f" (over {len(timed)})"
    return f"{bound}{_figure(geometric_mean(ratio for ratio, _ in timed))}{count}"


def _gaps(results: Results) -> list[str]:
    """Why cells are empty: one line for each peer and reason."""
    gaps: dict[tuple[str, str], list[str]] = {}
    for name, row in results.rows.items():
        for peer, timings in row.timings.items():
            native = [timing for timing in timings if timing.dtype == row.dtype]
            if native and row.best(peer, row.dtype) is None:
                timing = native[0] if row.best(peer) else timings[0]
                who = f"{PEERS[peer]} in {row.dtype}" if row.best(peer) else PEERS[peer]
                gaps.setdefault((who, timing.note), []).append(name)
    return [f"- {who}, on {', '.join(names)}: {note}." for (who, note), names in gaps.items()]


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return ["| " + " | ".join(cells) + " |" for cells in [header, rule, *rows]]


def _times(rows: dict[str, Row], peers: list[str]) -> list[str]:
    return _table(
        ["Workload", *(PEERS[peer] for peer in peers), "Fastest peer / flexattn"],
        [[name, *(_cell(row, p) for p in peers), _closest(row)] for name, row in rows.items()],
    )


def _backward_times(rows: dict[str, Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        theirs = [row.best("sdpa", dtype) for dtype in (row.dtype, "f32")]
        ratios = [_figure(ratio) if (ratio := row.ratio(t)) else "-" for t in theirs]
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
        "Milliseconds, in each peer's fastest set-up for the workload's dtype. In brackets is its",
        "time on inputs converted to f32 beforehand, where that is faster. `>` marks a run that",
        "was stopped. On a mask workload, FlexAttention stands for `create_block_mask`.",
        "The peers run on plain tensors: a `-paged` row repeats their times from its plain form,",
        "and the means leave out every workload that reads a paged cache.",
        "",
        *_times(attention, ATTENTION_PEERS),
        "",
        "FlexAttention's time over flexattn's, as a geometric mean:",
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
            "Frozen weights, beside oneDNN's matmul with prepacked weights and Eigen's product.",
            "The dtype is the weight's; x may be f32. The peers multiply a pruned weight's zeros.",
            "",
            *_times(linear, LINEAR_PEERS),
        ]
    if gaps := _gaps(results):
        lines += ["", "Not timed:", "", *dict.fromkeys(gaps)]
    return "\n".join(lines) + "\n"


def save_chart(results: Results, path: Path) -> None:
    """A dot for each peer's fastest set-up in any dtype."""
    figure = Figure(figsize=(8, 1.8 + 0.28 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1.5, label="flexattn")
    for peer in OTHERS:
        ratios = [row.ratio(row.best(peer)) for row in results.rows.values()]
        points = [(ratio, y) for y, ratio in enumerate(ratios) if ratio]
        if points:
            color, marker = STYLES[peer]
            xs, ys = zip(*points, strict=True)
            axes.scatter(xs, ys, color=color, marker=marker, label=PEERS[peer], zorder=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}x"))
    axes.set_yticks(range(len(results.rows)), list(results.rows))
    axes.set_ylim(len(results.rows) - 0.5, -0.5)
    axes.set_xlabel("Time relative to flexattn, in each peer's fastest set-up and dtype")
    axes.set_title(f"{results.machine['CPU']}, {results.machine['threads']} threads")
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=len(PEERS), frameon=False)
    # The same results give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flexattn"}):
        figure.savefig(path, metadata={"Date": None})

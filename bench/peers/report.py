"""The results as Markdown tables and an SVG chart.

`python bench/peers/report.py docs/peers.json` writes both beside that file, and times nothing.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from results import OWN_DTYPE_PEERS, PEERS, Results, Row, Timing

OTHERS = [peer for peer in PEERS if peer != "flexattn"]
ATTENTION_PEERS = [peer for peer in PEERS if peer != "eigen"]
LINEAR_PEERS = ["flexattn", "sdpa", "onednn", "openvino", "ggml", "eigen"]
# Rounding the weights and the output to bf16 stays below this.
NOTABLE_ERROR = 4e-3
CHART_LIMIT = 10  # Larger ratios are drawn here, to leave room for the close ones.
STYLES = {
    "flex": ("#0072b2", "o"),
    "sdpa": ("#e69f00", "s"),
    "onednn": ("#009e73", "D"),
    "vllm": ("#d55e00", "v"),
    "openvino": ("#7b3294", "P"),
    "onnxruntime": ("#56b4e9", "X"),
    "ggml": ("#555555", "*"),
    "eigen": ("#cc79a7", "^"),
}


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _mark(timing: Timing) -> str:
    return "> " if timing.stopped else "~" if timing.screening else ""


def _inexact(timing: Timing) -> bool:
    return (timing.error or 0) > NOTABLE_ERROR


def _milliseconds(timing: Timing | None) -> str:
    if timing is None or timing.seconds is None:
        return "-"
    return _mark(timing) + _figure(timing.seconds * 1e3) + ("†" if _inexact(timing) else "")


def _ratio(row: Row, timing: Timing | None) -> str:
    ratio = row.ratio(timing)
    return _mark(timing) + _figure(ratio) if timing and ratio else "-"


def _fastest(row: Row) -> tuple[str, Timing] | None:
    timed = [(PEERS[peer], timing) for peer in OTHERS if (timing := row.best(peer))]
    return min(timed, key=lambda pair: pair[1].seconds or 0, default=None)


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


def tick_label(ratio: float) -> str:
    return f"{ratio:g}x+" if ratio == CHART_LIMIT else f"{ratio:g}x"


def save_chart(results: Results, path: Path) -> None:
    """A dot for each peer's fastest set-up in any dtype."""
    # The tables need no package.
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    figure = Figure(figsize=(9, 2.0 + 0.28 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1.5, label="flexattn")
    for peer in OTHERS:
        ratios = [row.ratio(row.best(peer)) for row in results.rows.values()]
        points = [(min(ratio, CHART_LIMIT), y) for y, ratio in enumerate(ratios) if ratio]
        if points:
            color, marker = STYLES[peer]
            xs, ys = zip(*points, strict=True)
            axes.scatter(xs, ys, color=color, marker=marker, label=PEERS[peer], zorder=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: tick_label(x)))
    axes.set_yticks(range(len(results.rows)), list(results.rows))
    axes.set_ylim(len(results.rows) - 0.5, -0.5)
    fastest = [(row, _fastest(row)) for row in results.rows.values()]
    labels = [f"{pair[0]} {_ratio(row, pair[1])}x" if pair else "" for row, pair in fastest]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(labels)), labels)
    right.set_ylabel("Fastest peer")
    axes.set_xlabel("Time relative to flexattn, in each peer's fastest set-up and dtype")
    axes.set_title(f"{results.machine['CPU']}, {results.machine['threads']} threads")
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    # The same results give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flexattn"}):
        figure.savefig(path, metadata={"Date": None})


def write_beside(json_path: Path, results: Results) -> None:
    json_path.with_suffix(".md").write_text(markdown(results))
    save_chart(results, json_path.with_suffix(".svg"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="what compare.py wrote")
    source = parser.parse_args().json
    write_beside(source, Results.load(source))

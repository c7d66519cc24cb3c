"""Times a host without and with the plugin in turn, and reports the medians."""

import argparse
import json
from collections.abc import Callable
from statistics import median

Figures = dict[str, float]
# For each figure, stock's and the plugin's in every run.
Pairs = dict[str, list[tuple[float, float]]]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print every run")
    return parser


def in_turn(measure: Callable[[bool], Figures], runs: int) -> Pairs:
    """`measure(with_plugin)` gives one run's figures."""
    pairs: Pairs = {}
    for run in range(runs):
        order = (False, True) if run % 2 == 0 else (True, False)
        sides = {with_plugin: measure(with_plugin) for with_plugin in order}
        for name, stock in sides[False].items():
            pairs.setdefault(name, []).append((stock, sides[True][name]))
    return pairs


def report(pairs: Pairs, as_json: bool) -> None:
    if as_json:
        print(json.dumps(pairs))
        return
    for name, runs in pairs.items():
        stock, ours = map(median, zip(*runs, strict=True))
        ratios = [plugin / alone for alone, plugin in runs]
        print(
            f"{name:<28} stock {stock:8.1f}  plugin {ours:8.1f}  "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )

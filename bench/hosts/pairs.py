"""Times a host with and without the plugin in turn, and prints the medians."""

from collections.abc import Callable
from statistics import median

Figures = dict[str, float]


def compare(title: str, measure: Callable[[bool], Figures], runs: int) -> None:
    """`measure(with_plugin)` gives one run's figures. The ratio is the plugin's over stock's."""
    pairs = []
    for run in range(runs):
        order = (False, True) if run % 2 == 0 else (True, False)
        pairs.append({with_plugin: measure(with_plugin) for with_plugin in order})
    for name in pairs[0][False]:
        stock, ours = ([pair[side][name] for pair in pairs] for side in (False, True))
        ratios = [a / b for a, b in zip(ours, stock, strict=True)]
        print(
            f"{title:>16} {name:<18} stock {median(stock):8.1f}  plugin {median(ours):8.1f}  "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )

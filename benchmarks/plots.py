"""Draws the figures that ops.py and models.py wrote with --json. It needs no GPU."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator

COLOURS = {"ours": "C3", "ATen": "C7", "Liger": "C0", "Inductor": "C2"}
COLOURS |= {"patched": COLOURS["ours"], "graphs=True": "C1", "stock": COLOURS["ATen"]}
Rows = list[list[Any]]


def by_op(rows: Rows, kind: str, title: str, x_label: str, relative: bool) -> Any:
    """A panel for each op. `relative` draws speed over the best peer's, in place of time."""
    rows = [row[1:] for row in rows if row[0] == kind]
    names = list(dict.fromkeys(row[0] for row in rows))
    figure, panels = plt.subplots(3, 3, figsize=(11, 8), sharex=True, layout="constrained")
    for name, panel in zip(names, panels.flat, strict=False):
        times = {(peer, size): time for op, size, peer, time in rows if op == name}
        for peer in dict.fromkeys(peer for peer, _ in times):
            sizes = [size for other, size in times if other == peer]
            values = [times[peer, size] for size in sizes]
            if relative:
                best = [
                    min(t for (p, s), t in times.items() if s == size and p != "ours")
                    for size in sizes
                ]
                values = [theirs / value for theirs, value in zip(best, values, strict=True)]
            panel.plot(sizes, values, ".-", color=COLOURS[peer], label=peer)
        panel.set(title=name, xscale="log", yscale="linear" if relative else "log")
        panel.set_ylim(0 if relative else None)
        if not relative:
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter("")
        panel.grid(alpha=0.3)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right upper")
    figure.suptitle(title)
    figure.supxlabel(x_label)
    return figure


def by_task(rows: Rows) -> Any:
    """Generation is drawn at lengths that were seen before, where the stock model does best."""
    rows = [row for row in rows if row[2] == "eager"]
    seen = {tuple(row[:3]): row[4] for row in rows if row[3] == "ms at seen lengths"}
    rows = [[*row[:4], seen.get(tuple(row[:3]), row[4])] for row in rows if row[3] in ("ms", "GB")]
    tasks = list(dict.fromkeys((row[0], row[3]) for row in rows))
    figure, panels = plt.subplots(3, 2, figsize=(11, 6), layout="constrained")
    for (task, unit), panel in zip(tasks, panels.flat, strict=False):
        chosen = [row for row in rows if (row[0], row[3]) == (task, unit)][::-1]
        labels = [variant for _, variant, *_ in chosen]
        bars = panel.barh(
            labels, [row[4] for row in chosen], color=[COLOURS[row[1]] for row in chosen]
        )
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.margins(x=0.18)
        per_token = " a token" * ("generate" in task)
        panel.set(title=task, xlabel="peak GB" if unit == "GB" else f"ms{per_token}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", type=Path, help="the JSON of ops.py")
    parser.add_argument("models", type=Path, help="the JSON of models.py")
    parser.add_argument("folder", type=Path, help="where to write the plots")
    options = parser.parse_args()
    ops, models = (json.loads(path.read_text()) for path in (options.ops, options.models))
    rows_label, widths_title = "rows of 4096", "GPU throughput over the best peer's"
    figures = {
        "forward": by_op(ops, "forward", "Forward, µs a call", rows_label, False),
        "backward": by_op(
            ops, "forward and backward", "Forward and backward, µs a call", rows_label, False
        ),
        "widths": by_op(ops, "GPU", f"{widths_title}, forward and backward", "width", True),
        "models": by_task(models),
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(options.folder / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()

"""Turns results into Markdown tables and a plot."""

from pathlib import Path
from typing import Any

TITLES = {
    "reducers": "Forward + backward + sync, as a share of DDP's best",
    "loop": "The same for twenty steps in a row",
    "hosts": "Forward + backward + sync between two hosts on a 1 Gbit/s link",
    "host": "The host's own time for a step of 1,000 tensors, as a share of DDP's best",
    "mesh": "Forward + backward + sync with shards over two ranks, as a share of HSDP's best",
    "optimizers": "A whole step with AdamW, as a share of the best of DDP with and without ZeRO",
    "watch": "Six whole steps with SGD, with and without the drift watch",
    "caches": "Sync alone, with and without each cache or fast path",
    "growth": "Sync alone in ms, by tensors x elements",
    "memory": "Peak memory beyond the gradients in MiB, by their size",
}


def best_of_families(row: dict[str, Any]) -> dict[str, Any]:
    best: dict[str, Any] = {}
    for label, result in row.items():
        family = label.partition(":")[0]
        if family not in best or result["ms"] < best[family]["ms"]:
            best[family] = result
    if "DDP: default" in row:
        best["DDP default"] = row["DDP: default"]
    return best


def shares(row: dict[str, Any]) -> tuple[float | None, dict[str, float]]:
    """The best time of DDP, and each family's time as a share of it."""
    times = {family: result["ms"] for family, result in best_of_families(row).items()}
    peers = [times[name] for name in ("DDP", "DDP+ZeRO", "HSDP") if name in times]
    baseline = min(peers, default=None)
    return baseline, {family: ms / (baseline or 1) for family, ms in times.items()}


def _cells(suite: str, row: dict[str, Any]) -> dict[str, str]:
    if suite == "memory":
        return {name: f"{result['mib']:.0f}" for name, result in row.items()}
    if suite == "caches":
        return {f"{name}, ms": f"{result['ms']:.3g}" for name, result in row.items()}
    if suite == "watch":
        on, off = row["watched"]["ms"], row["unwatched"]["ms"]
        return {
            "without, ms": f"{off:.4g}",
            "with, ms": f"{on:.4g}",
            "cost": f"{on / off - 1:+.1%}",
        }
    baseline, relative = shares(row)
    if baseline is None:
        return {family: f"{ms:.1f} ms" for family, ms in relative.items()}
    peer = "HSDP" if suite == "mesh" else "DDP"
    cells = {f"best {peer}, ms": f"{baseline:.4g}"}
    cells.update({family: f"{share:.2f}" for family, share in relative.items()})
    if suite == "optimizers":
        states = [best_of_families(row)[name]["state_mib"] for name in ("DDP", "sharded")]
        cells["state, MiB"] = " → ".join(f"{mib:.0f}" for mib in states)
    else:
        del cells[peer]
    return cells


def tables(results: dict[str, Any]) -> str:
    lines = []
    for suite in [suite for suite in TITLES if results.get(suite)]:
        rows = {name: _cells(suite, row) for name, row in results[suite].items()}
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        grid = [["", *columns]]
        grid += [[name, *(cells.get(c, "") for c in columns)] for name, cells in rows.items()]
        widths = [max(map(len, column)) for column in zip(*grid)]
        grid.insert(1, ["-" * width for width in widths])
        lines += ["", TITLES[suite], ""]
        lines += ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in grid]
    return "\n".join(lines)


_PANELS = {
    "reducers": ("One host", {"lazyreduce": "sync", "collective": "sync, collectives only"}),
    "hosts": ("1 Gbit/s link", {"lazyreduce": "sync", "overlap": "overlap"}),
}
_COLOURS = {"lazyreduce": "#1f5fa8", "collective": "#9cc0e6", "overlap": "#e69f00"}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {}
    for suite in [suite for suite in _PANELS if results.get(suite)]:
        rows = {name: shares(row) for name, row in results[suite].items()}
        panels[suite] = {name: relative for name, (baseline, relative) in rows.items() if baseline}
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    widths = [max(1, len(rows)) for rows in panels.values()]
    all_axes = figure.subplots(1, len(panels), sharey=True, width_ratios=widths, squeeze=False)[0]
    legend = {}
    for axes, (suite, rows) in zip(all_axes, panels.items()):
        title, series = _PANELS[suite]
        for offset, (family, label) in zip((-0.2, 0.2), series.items()):
            positions = [index + offset for index in range(len(rows))]
            heights = [row[family] for row in rows.values()]
            legend[label] = bars = axes.bar(positions, heights, 0.4, color=_COLOURS[family])
            colour = "white" if family == "lazyreduce" else "black"
            axes.bar_label(bars, fmt="%.2f", fontsize=7, label_type="center", color=colour)
        line = axes.axhline(1, color="black", linewidth=1, linestyle="--")
        axes.set_xticks(range(len(rows)), list(rows), fontsize=9)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    legend["DDP's best configuration"] = line
    all_axes[0].set_ylabel("step time / DDP's")
    caption = "Lower is better ({ranks} ranks, {device}, torch {torch})"
    figure.suptitle(caption.format(**results["machine"]), fontsize=10)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)

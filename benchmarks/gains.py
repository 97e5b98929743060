"""The README's plot: how many times faster than stock JAX some whole jobs run."""

from __future__ import annotations

from pathlib import Path

from benchmarks.report import Table

# Each of these rows of the loops is shown under a plainer name, with its gradient.
_LOOPS = {
    "kalman, 16 states": "Kalman filter, 16 states",
    "mamba": "Mamba's selective scan",
    "lorenz": "256 paths of a differential equation",
    "gru": "GRU of width 32",
    "hmm, normalised": "Hidden Markov model, 32 states",
    "gated delta": "Gated delta rule",
    "kalman, 4 states": "Kalman filter, 4 states",
    "diffusion": "1,024 paths of a diffusion",
    "spiking": "8,192 spiking neurons",
    "egarch, 64 series": "64 series of a volatility model",
    "egarch": "One series of a volatility model",
}


def save_plot(path: Path, libraries: Table, loops: Table, caption: str) -> None:
    """Where stock JAX is faster on a rewritten model, the gain is over that.

    A job that gets no kernel is the same program on both sides, so any gain there is noise.
    """
    from matplotlib.figure import Figure

    gains = {x["work"]: min(x["gain"], x.get("rewritten gain", x["gain"])) for x in loops.rows}
    panels = {
        "Other libraries, unedited, under jaxscan.patch()": {
            x["work"]: x["gain"] if x["kernels"] else 1 for x in libraries.rows
        },
        "Your own loop on jaxscan.scan, with its gradient": {
            name: gains[key] for x, name in _LOOPS.items() if (key := f"{x}, gradient") in gains
        },
    }
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    all_axes = figure.subplots(2, sharex=True, height_ratios=[len(x) + 1 for x in panels.values()])
    for axes, (title, panel), colour in zip(all_axes, panels.items(), ("C0", "C2"), strict=True):
        names = sorted(panel, key=panel.__getitem__)
        bars = axes.barh(names, [panel[x] - 1 for x in names], left=1, color=colour)
        axes.bar_label(bars, [f"{panel[x]:.{int(panel[x] < 10)}f}x" for x in names], padding=4)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlim=(0.8, 130), xlabel="Times faster than JAX alone")
    figure.supxlabel(caption, fontsize=8)
    figure.savefig(path, dpi=110)

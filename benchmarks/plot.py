"""Draws the forward's efficiency against the peers, at each point that bandwidth limits."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks import report
from benchmarks.grid import DTYPES

_SERIES = {  # Each takes the fastest of its modes.
    report.OURS: ((report.OURS,), "o", "#0072B2"),
    "QuACK (inexact)": (("QuACK",), "s", "#E69F00"),
    "FlashInfer": (("FlashInfer", "FlashInfer unsorted"), "^", "#009E73"),
    "torch.topk": (("torch",), "x", "#CC79A7"),
    "lax.top_k": (("lax.top_k", "lax unstable"), "+", "#555555"),
}


def draw(results: report.Results, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, dtype in zip(figure.subplots(len(DTYPES), sharex=True), DTYPES, strict=True):
        points = [
            p for p in results["grid"] if p["dtype"] == dtype and p["family"] in report.STREAMING
        ]
        for label, (names, marker, color) in _SERIES.items():
            best = {
                i: max(report.efficiency(results, point, name) for name in present)
                for i, point in enumerate(points)
                if (present := [name for name in names if name in point["forward"]])
            }
            axes.scatter(list(best), list(best.values()), marker=marker, color=color, label=label)
        families = [point["family"] for point in points]
        for family in report.STREAMING:
            axes.axvline(families.index(family) - 0.5, color="#BBBBBB", linewidth=0.8)
            axes.text(families.index(family) - 0.4, 1.09, family, color="#555555")
        axes.set_xticks(range(len(points)), [f"{p['shape'][1]}, {p['shape'][2]}" for p in points])
        axes.tick_params(axis="x", labelrotation=60)
        axes.set(ylim=(0, 1.18), xlim=(-0.5, len(points) - 0.5), ylabel=dtype)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", color="#EEEEEE")
        axes.set_axisbelow(True)
    axes.set_xlabel("N, k")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_SERIES))
    figure.suptitle(f"Forward, as a share of copy bandwidth ({results['card']}, 2²⁶ elements)")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": report.OURS}):
        figure.savefig(path, metadata={"Date": None})

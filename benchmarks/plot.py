"""Draws the served and peer rates that benchmarks.serving saved, a panel for each file."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

CASES = ["1", "4", "16"]
BAR_WIDTH = 0.38


def draw(axes: Axes, file: str, title: str, our_label: str, peer_label: str) -> None:
    rates = json.loads(Path(file).read_text())
    sides = [("served", our_label, "#2563eb", -1), ("peer", peer_label, "#9ca3af", 1)]
    for side, label, colour, direction in sides:
        runs = [rates[side][case] for case in CASES]
        medians = [statistics.median(each) for each in runs]
        errors = [(m - min(each), max(each) - m) for m, each in zip(medians, runs, strict=True)]
        places = [index + direction * BAR_WIDTH / 2 for index in range(len(CASES))]
        yerr = list(zip(*errors, strict=True))
        bars = axes.bar(places, medians, BAR_WIDTH, yerr=yerr, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", padding=2)
    axes.set_xticks(range(len(CASES)), CASES)
    axes.set(title=title, xlabel="Clients")
    axes.margins(y=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", required=True)
    parser.add_argument(
        "--panel",
        nargs=4,
        action="append",
        required=True,
        metavar=("FILE", "TITLE", "OUR_LABEL", "PEER_LABEL"),
        help="each label should give its side's KL, from benchmarks.peer_quality",
    )
    args = parser.parse_args()
    figure = Figure(figsize=(4.6 * len(args.panel), 3.8), layout="constrained")
    [row] = figure.subplots(ncols=len(args.panel), sharey=True, squeeze=False)
    for axes, panel in zip(row, args.panel, strict=True):
        draw(axes, *panel)
    row[0].set_ylabel("Tokens a second (median and range)")
    figure.suptitle(args.title)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()

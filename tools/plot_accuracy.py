"""Draws docs/results/accuracy.png from accuracy.json, a list of `kvq verify --json` outputs."""

import json
from pathlib import Path

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent.parent / "docs" / "results"
BARS = {
    "stock": ("Stock FP8", "#d55e00", -0.28),
    "kvq": ("kvq, the flag alone", "#56b4e9", 0),
    "profile": ("kvq precise", "#0072b2", 0.28),
}


def main() -> None:
    runs = json.loads((RESULTS / "accuracy.json").read_text())
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="KL from the unquantised model (nats)")
    for variant, (label, colour, shift) in BARS.items():
        places = [row + shift for row in range(len(runs))]
        lengths = [run["kl"][variant] for run in runs]
        bars = axes.barh(places, lengths, height=0.27, color=colour, label=label)
        if variant != "stock":
            gains = [run["kl"]["stock"] / run["kl"][variant] for run in runs]
            labels = [f"{gain:,.{int(gain < 10)}f}\u00d7 less" for gain in gains]
            axes.bar_label(bars, labels, padding=4, fontsize=9)
    names = [f"{Path(run['model']).name}, {run['length']:,} tokens" for run in runs]
    axes.set_yticks(range(len(runs)), names)
    axes.set_xlim(left=3e-5)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(RESULTS / "accuracy.png", dpi=110)


if __name__ == "__main__":
    main()

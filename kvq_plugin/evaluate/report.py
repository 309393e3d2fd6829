"""A verification as a table, a summary and one self-contained HTML page."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

from kvq_plugin.evaluate import verdict
from kvq_plugin.evaluate.page import bullets, document, headline, table
from kvq_plugin.evaluate.verification import FP8, UNQUANTISED, Verification

HEADER = (
    "Cache",
    "KL (nats)",
    "Recall KL",
    "Codes recalled",
    "Top-1 agreement",
    "Perplexity",
    "Clipped values",
)
LABELS = {
    UNQUANTISED: "Unquantised",
    "stock": "Stock FP8",
    "kvq": "kvq, no profile",  # KVQ_PROFILE=none would be cut short in 80 columns.
    "default": "kvq, default",
    "profile": "With the profile",
    "kvq4": "kvq4",
}
COLOURS = {
    "stock": "#d55e00",
    "kvq": "#56b4e9",
    "default": "#0072b2",
    "profile": "#0072b2",
    "kvq4": "#009e73",
}
_FLOAT_NOISE = 1e-7  # A KL inside the window is 0 but for this, and would stretch the log axis.


def rows(result: Verification) -> Sequence[Sequence[str]]:
    recall = result.recall
    return [
        (
            LABELS[result.kind_of(name)],
            f"{result.kl.get(name, 0):.5f}",
            f"{recall.kl.get(name, 0):.5f}" if recall else "",
            f"{recall.recalled[name]:.1%}" if recall else "",
            f"{result.top1.get(name, 1):.2%}",
            f"{perplexity:.3f}",
            f"{result.clipped.get(name, 0):,}",
        )
        for name, perplexity in result.perplexity.items()
    ]


def summary(result: Verification) -> str:
    conditions = (f"- {one}" for one in verdict.conditions(result))
    return "\n".join(
        [verdict.headline(result), *verdict.findings(result), "\nWhat this holds for:", *conditions]
    )


def page(result: Verification) -> str:
    layers = list(result.error_by_layer["stock"])
    by_position = {result.kind_of(name): kl for name, kl in result.kl_by_position.items()}
    errors = {
        result.kind_of(name): list(by_layer.values())
        for name, by_layer in result.error_by_layer.items()
    }
    return document(
        f"What {'FP8' if result.cache == FP8 else result.cache} costs {result.model}",
        headline(verdict.headline(result)),
        bullets(verdict.findings(result)),
        table(HEADER, rows(result)),
        "<h2>What this holds for</h2>",
        bullets(verdict.conditions(result)),
        "<h2>By position</h2><p>The mean KL from the unquantised model, along the sequence.</p>",
        _plot(result.positions, by_position, "position", "KL (nats)"),
        "<h2>By layer</h2><p>The error that rounding adds to each layer's attention output.</p>",
        _plot(layers, errors, "layer", "relative error"),
    )


def _plot(x: Sequence[int], lines: Mapping[str, Sequence[float]], across: str, up: str) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up, yscale="log")
    for name, y in lines.items():
        shown = [one if one > _FLOAT_NOISE else math.nan for one in y]
        axes.plot(x, shown, ".-", label=LABELS[name], color=COLOURS[name])
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(lines), frameon=False, columnspacing=1)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    source = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{up} by {across}, on a log axis" src="data:image/svg+xml;base64,{source}">'

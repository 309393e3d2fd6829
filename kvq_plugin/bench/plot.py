"""A run's timings as one picture."""

import io
import math

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from kvq_plugin.bench.results import (
    COMPILED,
    FLASHINFER,
    KVQ,
    KVQ_STATS,
    SGLANG,
    VLLM,
    VLLM_TRITON,
    VLLM_UNSCALED,
    Results,
)

COLOURS = {
    KVQ: "#0072b2",
    KVQ_STATS: "#56b4e9",
    VLLM: "#d55e00",
    VLLM_TRITON: "#e69f00",
    VLLM_UNSCALED: "#e69f00",
    SGLANG: "#009e73",
    FLASHINFER: "#cc79a7",
    COMPILED: "#cc79a7",
}
OTHER_COLOURS = ["#e69f00", "#009e73", "#cc79a7", "#d55e00"]


def png(results: Results) -> bytes:
    tables = results.tables()
    columns = min(len(tables), 3)
    rows = math.ceil(len(tables) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    figure.suptitle(f"{results.card}: time a call, lower is better")
    for index, ((suite, shape), measurements) in enumerate(tables.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_prop_cycle(color=OTHER_COLOURS)
        sizes = [measurement.rows for measurement in measurements]
        for name in reversed(measurements[0].timings):
            times = [measurement.timings[name].microseconds for measurement in measurements]
            style = "o" if measurements[0].name else ".-"  # Named cases are not joined by a line.
            axes.loglog(sizes, times, style, label=name, color=COLOURS.get(name))
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 10), high)  # Less than a decade could show no label.
        limits = [results.limit_microseconds(measurement) for measurement in measurements]
        axes.loglog(sizes, limits, ":", label="bandwidth limit", color="grey")
        axes.set(title=f"{suite[0].upper()}{suite[1:]}, {shape}", xlabel="rows", ylabel="µs")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axis.set_minor_formatter(NullFormatter())
        axes.legend(fontsize="small", frameon=False, reverse=True)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()

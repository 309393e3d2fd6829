"""A verification as a table, a sentence and one self-contained HTML page."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence

from kvq_plugin.evaluate.page import document, paragraph, table
from kvq_plugin.evaluate.verify import FP8, UNQUANTISED, Verification

HEADER = ("Cache", "KL (nats)", "Recall KL", "Top-1 agreement", "Perplexity", "Clipped values")
LABELS = {
    "stock": "Stock FP8",
    "kvq": "kvq, flag alone",
    "profile": "With the profile",
    "kvq4": "kvq4",
}
COLOURS = {"stock": "#d55e00", "kvq": "#56b4e9", "profile": "#0072b2", "kvq4": "#009e73"}
_NAMES = {
    "stock": "stock FP8",
    "kvq": "the flag alone",
    "profile": "the profile",
    "kvq4": "the kvq4 cache",
}
_VERDICTS = {
    "better": "{} is better than {}.",
    "same": "{} and {} are the same within the noise.",
    "worse": "{} is worse than {}.",
}


def rows(result: Verification) -> Sequence[Sequence[str]]:
    recall = result.recall
    return [
        (
            "Unquantised",
            "0",
            "0" if recall else "",
            "100%",
            f"{result.perplexity[UNQUANTISED]:.3f}",
            "0",
        )
    ] + [
        (
            LABELS[_variant(result, name)],
            f"{result.kl[name]:.5f}",
            f"{recall.kl[name]:.5f}" if recall else "",
            f"{result.top1[name]:.2%}",
            f"{result.perplexity[name]:.3f}",
            f"{result.clipped[name]:,}",
        )
        for name in result.kl
    ]


def summary(result: Verification) -> str:
    *_, baseline, judged = (_NAMES[_variant(result, name)] for name in result.kl)
    sentences = [
        _VERDICTS[result.verdict].format(judged.capitalize(), baseline),
        *_advice(result),
        f"KL gaps under {result.noise:.5f} are noise.",
        f"{result.tokens:,} tokens in sequences of up to {result.length:,}.",
        f"Stock attention has Q {'in FP8' if result.fp8_query else 'unquantised'}.",
    ]
    if result.attention == "kvq":
        how = "unrounded" if result.cache == FP8 else "in 8 bits"
        sentences.append(f"kvq's reads each token's last {result.recent_tokens} {how}.")
    if recall := result.recall:
        sentences.append(
            f"Recall is copying codes within {recall.tokens:,} tokens; "
            f"the unquantised model gets {recall.correct[UNQUANTISED]:.0%} of their digits right."
        )
    rounding = "" if result.dtype == "float32" else ", whose own rounding adds to every figure"
    return " ".join([*sentences, f"KL is against the model in {result.dtype}{rounding}."])


def page(result: Verification) -> str:
    layers = list(result.error_by_layer["stock"])
    by_position = {_variant(result, name): kl for name, kl in result.kl_by_position.items()}
    errors = {
        _variant(result, name): list(by_layer.values())
        for name, by_layer in result.error_by_layer.items()
    }
    return document(
        f"What {'FP8' if result.cache == FP8 else result.cache} costs {result.model}",
        paragraph(summary(result)),
        table(HEADER, rows(result)),
        "<h2>By position</h2><p>The mean KL from the unquantised model, along the sequence.</p>",
        _plot(result.positions, by_position, "position", "KL (nats)"),
        "<h2>By layer</h2><p>The error that rounding adds to each layer's attention output.</p>",
        _plot(layers, errors, "layer", "relative error"),
    )


def _advice(result: Verification) -> Iterator[str]:
    if result.flag_is_enough is None:
        return
    if not result.flag_is_enough:
        yield f"The flag alone is not enough: its KL is above {result.max_kl:g}."
        if "profile" not in result.kl:
            yield "This model needs precise: serve it with --profile auto."
        return
    yield f"The flag alone is enough: its KL is within {result.max_kl:g}."
    if result.recall and result.recall.kl["kvq"] > result.max_kl:
        yield "Its recall KL is not, so use precise if answers copy from far back."


def _variant(result: Verification, name: str) -> str:
    return result.cache if name == "profile" and result.cache != FP8 else name


def _plot(x: Sequence[int], lines: Mapping[str, Sequence[float]], across: str, up: str) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    for name, y in lines.items():
        axes.plot(x, y, ".-", label=LABELS[name], color=COLOURS[name])
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    source = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{up} by {across}" src="data:image/svg+xml;base64,{source}">'

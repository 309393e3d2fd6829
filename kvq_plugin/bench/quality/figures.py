"""From the raw runs at one length to each cache's figures, with their standard errors."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.bench.quality.plan import Plan
from kvq_plugin.bench.quality.runs import Measured, Run, Settings, TopTokens
from kvq_plugin.evaluate.compare.divergence import kl_divergence
from kvq_plugin.evaluate.compare.figures import Figure, mean_of, share_of
from kvq_plugin.evaluate.compare.recording import Position
from kvq_plugin.evaluate.recall import DIGITS


class Estimate(BaseModel):
    value: float
    standard_error: float | None


class Row(BaseModel):
    """A figure is None where the cache, or the one that it is compared with, has no result."""

    cache: Cache
    failure: str | None = None
    served_by: str | None = None
    warnings: list[str] = []
    kl_from_fp16: Estimate | None = None  # in nats
    kl_from_bf16: Estimate | None = None
    recall: Estimate | None = None
    unlike_bf16: Estimate | None = None
    capacity: int | None = None


class Quality(BaseModel):
    format_version: int = 1
    settings: Settings
    texts: int
    spans: int
    scored_tokens: int
    codes: int
    rows: list[Row]


def summarise(plan: Plan, runs: Mapping[Cache, Run]) -> Quality:
    spans = [span for text in plan.prompts.texts for span in text.spans]
    return Quality(
        settings=plan.settings,
        texts=len(plan.prompts.texts),
        spans=len(spans),
        scored_tokens=sum(len(span) - 1 for span in spans),
        codes=len(plan.prompts.codes),
        rows=[_row(cache, runs, plan.prompts.codes) for cache in Cache],
    )


def _row(cache: Cache, runs: Mapping[Cache, Run], codes: Sequence[str]) -> Row:
    if (run := runs.get(cache)) is None or (ours := run.measured) is None:
        return Row(cache=cache, failure=run.failure if run else None)
    others = {name: one.measured for name, one in runs.items() if name is not cache}
    fp16, bf16 = others.get(Cache.FP16), others.get(Cache.BF16)
    return Row(
        cache=cache,
        served_by=ours.served_by,
        warnings=ours.warnings,
        kl_from_fp16=_kl(fp16, ours) if fp16 else None,
        kl_from_bf16=_kl(bf16, ours) if bf16 else None,
        recall=_answers(ours.answers, codes, are_equal=True),
        unlike_bf16=_answers(ours.answers, bf16.answers, are_equal=False) if bf16 else None,
        capacity=ours.capacity,
    )


def _kl(reference: Measured, ours: Measured) -> Estimate | None:
    spans = zip(reference.top_tokens, ours.top_tokens, strict=True)
    groups = [
        [kl_divergence(_position(p), _position(q)) for p, q in zip(*both, strict=True)]
        for both in spans
    ]
    return _estimate(mean_of(groups))


def _position(top: TopTokens) -> Position:
    return Position(token="", log_probs=[(str(token), value) for token, value in top])


def _answers(ours: Sequence[str], theirs: Sequence[str], *, are_equal: bool) -> Estimate | None:
    pairs = zip(ours, theirs, strict=True)
    return _estimate(share_of([[(a[:DIGITS] == b[:DIGITS]) == are_equal] for a, b in pairs]))


def _estimate(figure: Figure | None) -> Estimate | None:
    """A `Figure`'s noise is two standard errors."""
    if figure is None:
        return None
    return Estimate(value=figure.value, standard_error=figure.noise and figure.noise / 2)

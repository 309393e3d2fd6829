"""From two recordings to the differences between their servers, each with its noise."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from pydantic import BaseModel

from kvq_plugin.evaluate.compare.recording import Position, Recording

_LEAST_REST = 1e-6  # fp32 log-probabilities do not resolve a smaller remainder


class Figure(BaseModel):
    value: float
    noise: float | None  # two standard errors; None with one prompt or round


class Server(BaseModel):
    url: str
    model: str
    setup: str | None
    replies: int
    is_complete: bool
    errors: dict[str, int]
    recall: Figure | None  # the share of codes that were copied whole
    prompt_tokens_per_second: Figure | None
    output_tokens_per_second: Figure | None


class Comparison(BaseModel):
    """A figure is None where no request gave it."""

    format_version: int = 1
    requests: int  # to each server, apart from the timed ones
    length: int
    concurrency: int
    tokens: int  # that both servers decoded after the same text
    kl: Figure | None
    agreement: Figure | None
    recall_kl: Figure | None
    baseline: Server
    candidate: Server


def compare(baseline: Recording, candidate: Recording) -> Comparison:
    workload = baseline.workload
    both = [
        (case, ours, theirs)
        for case, ours, theirs in zip(
            workload.cases, baseline.replies, candidate.replies, strict=True
        )
        if ours and theirs
    ]
    text = [list(_shared(*replies)) for case, *replies in both if not case.code]
    recall = [list(_shared(*replies)) for case, *replies in both if case.code]
    # Only the codes that both were asked for, so that the two shares are of the same.
    copied = [
        [
            [float(_digits(replies[side]).startswith(case.code))]
            for case, *replies in both
            if case.code
        ]
        for side in range(2)
    ]
    return Comparison(
        requests=len(workload.cases),
        length=workload.length,
        concurrency=workload.concurrency,
        tokens=sum(map(len, text)),
        kl=_mean([[kl_divergence(*pair) for pair in one] for one in text]),
        agreement=_share([[float(a.token == b.token) for a, b in one] for one in text]),
        recall_kl=_mean([[kl_divergence(*pair) for pair in one] for one in recall]),
        baseline=_server(baseline, _share(copied[0])),
        candidate=_server(candidate, _share(copied[1])),
    )


def kl_divergence(baseline: Position, candidate: Position) -> float:
    """Over the tokens that both list, and all others as one. That can only understate it."""
    ours, theirs = dict(baseline.log_probs), dict(candidate.log_probs)
    shared = [one for one in ours if one in theirs and _is_whole(one)]
    p, q = ([min(side[token], 0) for token in shared] for side in (ours, theirs))
    for side in (p, q):
        side.append(math.log(max(1 - sum(map(math.exp, side)), _LEAST_REST)))
    return max(sum(math.exp(a) * (a - b) for a, b in zip(p, q, strict=True)), 0)


def _shared(ours: list[Position], theirs: list[Position]) -> Iterator[tuple[Position, Position]]:
    """Up to the first token that differs, and that one. A reply's first comes from the prefill."""
    for index, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if index:
            yield one, other
        if one.token != other.token or not _is_whole(one.token):
            return


def _is_whole(token: str) -> bool:
    """Different pieces of a character can have one spelling, and then cannot be told apart."""
    return bool(token.strip("\N{REPLACEMENT CHARACTER}"))


def _digits(reply: list[Position]) -> str:
    return "".join(char for position in reply for char in position.token if char.isdigit())


def _server(recording: Recording, recall: Figure | None) -> Server:
    return Server(
        **recording.model_dump(include={"url", "model", "setup", "errors"}),
        replies=sum(reply is not None for reply in recording.replies),
        is_complete=recording.is_complete,
        recall=recall,
        prompt_tokens_per_second=_mean([[rate] for rate in recording.prompt_rates]),
        output_tokens_per_second=_mean([[rate] for rate in recording.output_rates]),
    )


def _mean(groups: Sequence[Sequence[float]]) -> Figure | None:
    """Of all values. Those of one prompt are not independent, so the noise is between groups."""
    groups = [group for group in groups if group]
    if not groups:
        return None
    mean, count = fmean(value for group in groups for value in group), len(groups)
    if count == 1:
        return Figure(value=mean, noise=None)
    squares = sum((sum(group) - mean * len(group)) ** 2 for group in groups)
    noise = 2 * math.sqrt(squares * count / (count - 1)) / sum(map(len, groups))
    return Figure(value=mean, noise=noise)


def _share(groups: Sequence[Sequence[float]]) -> Figure | None:
    """Even where every outcome was the same, up to 3 in n might differ."""
    share = _mean(groups)
    if share and share.noise == 0:
        share.noise = min(3 / sum(map(len, groups)), 1)
    return share

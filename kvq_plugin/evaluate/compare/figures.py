"""From two recordings to the differences between their servers, each with its noise."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, computed_field

from kvq_plugin.evaluate.compare import tokens
from kvq_plugin.evaluate.compare.divergence import kl_divergence
from kvq_plugin.evaluate.compare.pairing import agrees, is_cut_short, paired
from kvq_plugin.evaluate.compare.recording import Case, Position, Recording

CLOSE_KL, CLOSE_AGREEMENT = 0.01, 0.9
DEFAULT_MAX_KL = 0.25  # A sound cache of any format stays far below it.
MAX_RECALL_KL = 1.0

Verdict = Literal["close", "degraded", "bad", "unknown"]
_Answered = tuple[Case, list[Position], list[Position]]


class Figure(BaseModel):
    value: float
    noise: float | None  # two standard errors; None with one prompt or round


class Server(BaseModel):
    url: str
    model: str
    setup: str | None
    is_quantised: bool  # False too where the server does not tell
    has_ids: bool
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
    short_replies: int  # that lack tokens which were asked for
    lacks_spellings: bool  # of a server's ids, where a figure needs them
    kl: Figure | None
    agreement: Figure | None
    recall_kl: Figure | None
    max_kl: float
    baseline: Server
    candidate: Server

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        kl, recall_kl = (one.value if one else 0 for one in (self.kl, self.recall_kl))
        if kl > self.max_kl or recall_kl > max(self.max_kl, MAX_RECALL_KL):
            return "bad"
        is_whole = self.baseline.is_complete and self.candidate.is_complete
        if not (self.agreement and is_whole) or self.short_replies:
            return "unknown"
        chooses_alike = self.agreement.value >= CLOSE_AGREEMENT
        return "close" if chooses_alike and max(kl, recall_kl) <= CLOSE_KL else "degraded"


def compare(
    baseline: Recording, candidate: Recording, max_kl: float = DEFAULT_MAX_KL
) -> Comparison:
    workload, spellings = baseline.workload, baseline.spellings | candidate.spellings
    replies = zip(workload.cases, baseline.replies, candidate.replies, strict=True)
    # Only the cases that both answered, so that the two shares of codes are of the same.
    answered = [(case, ours, theirs) for case, ours, theirs in replies if ours and theirs]
    has_ids = [tokens.has_ids(baseline), tokens.has_ids(candidate)]
    recall = [
        None if has_ids[side] and not spellings else _recall(answered, side, spellings)
        for side in range(2)
    ]
    is_mixed, has_codes = has_ids[0] != has_ids[1], any(case.code for case, *_ in answered)
    lacks_spellings = bool(answered) and any(has_ids) and not spellings and (is_mixed or has_codes)
    if is_mixed:
        answered = [
            (case, tokens.spelt(ours, spellings), tokens.spelt(theirs, spellings))
            for case, ours, theirs in answered
            if spellings
        ]
    text = [one for one in answered if not one[0].code]
    agreed = [[float(agrees(pair)) for pair in paired(*both)] for _, *both in text]
    return Comparison(
        requests=len(workload.cases),
        length=workload.length,
        concurrency=workload.concurrency,
        tokens=sum(map(len, agreed)),
        short_replies=sum(is_cut_short(*both) for _, *both in answered),
        lacks_spellings=lacks_spellings,
        kl=_kl(text),
        agreement=share_of(agreed),
        recall_kl=_kl([one for one in answered if one[0].code]),
        max_kl=max_kl,
        baseline=_server(baseline, recall[0]),
        candidate=_server(candidate, recall[1]),
    )


def _kl(answered: Sequence[_Answered]) -> Figure | None:
    """Every reply has the same weight: after the two diverge, the last KL is repeated."""
    groups = []
    for _, ours, theirs in answered:
        seen = [kl_divergence(*pair) for pair in paired(ours, theirs)]
        groups.append(seen + seen[-1:] * (len(ours) - 1 - len(seen)))
    return mean_of(groups)


def _recall(
    answered: Sequence[_Answered], side: int, spellings: Mapping[str, str]
) -> Figure | None:
    def digits(reply: list[Position]) -> str:
        spelt = (spellings.get(position.token, position.token) for position in reply)
        text = "".join(token for token in spelt if not tokens.is_id(token))
        return "".join(filter(str.isdigit, text))

    asked = ((case.code, replies[side]) for case, *replies in answered if case.code)
    return share_of([[float(digits(reply).startswith(code))] for code, reply in asked])


def _server(recording: Recording, recall: Figure | None) -> Server:
    return Server(
        **recording.model_dump(include={"url", "model", "setup", "errors"}),
        is_quantised=recording.is_quantised,
        has_ids=tokens.has_ids(recording),
        replies=sum(map(bool, recording.replies)),
        is_complete=recording.is_complete,
        recall=recall,
        prompt_tokens_per_second=mean_of([[rate] for rate in recording.prompt_rates]),
        output_tokens_per_second=mean_of([[rate] for rate in recording.output_rates]),
    )


def mean_of(groups: Sequence[Sequence[float]]) -> Figure | None:
    """The mean of all values. One prompt's are correlated, so the error is clustered by group."""
    groups = [group for group in groups if group]
    if not groups:
        return None
    mean, count = fmean(value for group in groups for value in group), len(groups)
    if count == 1:
        return Figure(value=mean, noise=None)
    squares = sum((sum(group) - mean * len(group)) ** 2 for group in groups)
    noise = 2 * math.sqrt(squares * count / (count - 1)) / sum(map(len, groups))
    return Figure(value=mean, noise=noise)


def share_of(groups: Sequence[Sequence[float]]) -> Figure | None:
    """A proportion. If all n outcomes are equal, its error is 3 / n (the rule of three)."""
    share = mean_of(groups)
    if share and share.noise == 0:
        share.noise = min(3 / sum(map(len, groups)), 1)
    return share

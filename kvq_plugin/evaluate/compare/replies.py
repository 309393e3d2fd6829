"""Reads the positions of a reply, from the OpenAI-compatible route or from SGLang's own."""

import math
from collections.abc import Mapping, Sized
from typing import Any

from pydantic import BaseModel, Field

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.compare.recording import Position
from kvq_plugin.evaluate.compare.tokens import name_of
from kvq_plugin.text_formats import Model, validated

_LIKELIEST_RANGE = (-20, 0.01)  # No vocabulary has e^20 tokens.

_Entry = tuple[float | None, int, Any]  # a log-probability, an id and perhaps a spelling


class _LogProbs(BaseModel):
    tokens: list[str] = []
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] = []


class _Choice(BaseModel):
    logprobs: _LogProbs | None = None
    token_ids: list[int] | None = None


class _Usage(BaseModel):
    completion_tokens: int = Field(gt=0, lt=2**32)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage


class _MetaInfo(_Usage):
    output_token_logprobs: list[_Entry]
    output_top_logprobs: list[list[_Entry] | None]


class _Generation(BaseModel):
    meta_info: _MetaInfo


def count_tokens(reply: Any) -> int:
    return _parsed(_Completion, reply).usage.completion_tokens


def from_completion(reply: Any) -> list[Position]:
    completion = _parsed(_Completion, reply)
    choice = completion.choices[0]
    found = choice.logprobs or _LogProbs()
    _require_all(completion.usage, found.tokens, found.top_logprobs)
    ids = dict(enumerate(choice.token_ids or ()))
    chosen = dict(enumerate(found.token_logprobs or ()))
    # A token of the same spelling may have overwritten the chosen one's entry.
    return [
        _position(token, ids.get(at), top and top | {token: chosen.get(at, top.get(token))})
        for at, (token, top) in enumerate(zip(found.tokens, found.top_logprobs, strict=True))
    ]


def from_generation(reply: Any) -> list[Position]:
    found = _parsed(_Generation, reply).meta_info
    chosen, tops = found.output_token_logprobs, found.output_top_logprobs
    _require_all(found, chosen, tops)
    return [
        _position(name_of(token_id), token_id, {name_of(one): x for x, one, _ in top or ()})
        for (_, token_id, _), top in zip(chosen, tops, strict=True)
    ]


def _parsed(model: type[Model], reply: Any) -> Model:
    try:
        return validated(model, reply)
    except InputError as error:
        raise InputError(f"the reply is no completion ({error})") from None


def _require_all(usage: _Usage, tokens: Sized, tops: Sized) -> None:
    count = max(usage.completion_tokens, len(tokens), len(tops))
    scored = min(len(tokens), len(tops))
    if scored < count:
        raise InputError(
            f"the reply has log-probabilities for only {scored} of its {count} tokens; "
            "speculative decoding or a proxy may drop them"
        )
    if count == 1:
        raise InputError("the reply ends at its first token; the server must take ignore_eos")


def _position(token: str, token_id: int | None, top: Mapping[str, float | None] | None) -> Position:
    finite = {one: x for one, x in (top or {}).items() if x is not None and math.isfinite(x)}
    if not finite:
        raise InputError("the reply's log-probabilities are missing or not finite")
    least, most = _LIKELIEST_RANGE
    if not least < max(finite.values()) < most:
        raise InputError("the reply's log-probabilities are out of range; are they logits?")
    return Position(token=token, id=token_id, log_probs=list(finite.items()))

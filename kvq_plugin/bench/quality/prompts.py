"""The tokens that every engine gets: texts for the KL, and a list of codes for recall."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.errors import FileError, InputError
from kvq_plugin.evaluate.recall import filled_recall_text
from kvq_plugin.sources import text

_SPAN_TOKENS = 128
_SCORED_PART = 4  # Spans lie in the last quarter of a text.


class Passage(NamedTuple):
    """Each span is one request, whose prompt is all the tokens before it.

    A span's first token comes from the prefill, so it is never scored.
    """

    tokens: list[int]
    spans: list[range]


class Prompts(NamedTuple):
    texts: list[Passage]
    recall: Passage
    codes: list[str]  # the right answer for each of recall's spans


def make_prompts(tokenizer: Any, path: Path, length: int, scored_tokens: int) -> Prompts:
    if (recall := filled_recall_text(tokenizer, length)) is None:
        raise InputError(f"no list of codes fits in {length:,} tokens; give a longer --length")
    spans, codes = zip(*recall.asked, strict=True)
    texts = _texts(tokenizer, path, length, scored_tokens)
    return Prompts(texts, Passage(recall.tokens, list(spans)), list(codes))


def _texts(tokenizer: Any, path: Path, length: int, scored_tokens: int) -> list[Passage]:
    """As few as hold the spans, since a long prefill takes more time than the decoding."""
    part = length // _SCORED_PART
    size = min(_SPAN_TOKENS, part, math.ceil(scored_tokens / 2))  # Noise needs two spans.
    spans = math.ceil(scored_tokens / size)
    count = math.ceil(spans / (part // size))
    texts = list(islice(_filled(tokenizer, path, length), count))
    if len(texts) < count:
        raise FileError(f"{path}: has under the {count * length:,} tokens that this run needs")
    each = math.ceil(spans / count)
    ends = [length - part * index // each for index in reversed(range(each))]
    return [Passage(tokens, [range(end - size - 1, end) for end in ends]) for tokens in texts]


def _filled(tokenizer: Any, path: Path, length: int) -> Iterator[list[int]]:
    """Records are joined until they fill the context."""
    tokens: list[int] = []
    for sequence in text.sequences(path, tokenizer, length):
        tokens += sequence
        if len(tokens) >= length:
            yield tokens[:length]
            tokens = []

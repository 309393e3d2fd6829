"""The prompts that both servers get, as tokens, so that neither's template or tokenizer matters."""

import math
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from kvq_plugin.evaluate.compare.recording import Case
from kvq_plugin.evaluate.recall import recall_text
from kvq_plugin.sources import text

_SHORTEST_CUT = 64  # tokens; twice the default recent window


def text_cases(path: Path, tokenizer: Any, count: int, length: int, new_tokens: int) -> list[Case]:
    """A file with too few sequences gives more prompts, cut from their starts."""
    sequences = list(islice(text.sequences(path, tokenizer, length), count))
    cuts = math.ceil(count / len(sequences))
    ends = ((one, len(one) * cut // cuts) for cut in range(cuts, 0, -1) for one in sequences)
    prompts = (one[:end] for one, end in ends if end == len(one) or end >= _SHORTEST_CUT)
    return [Case(prompt=prompt, new_tokens=new_tokens) for prompt in islice(prompts, count)]


def recall_cases(tokenizer: Any, count: int, length: int) -> Iterator[Case]:
    """A list of codes, other text up to `length`, and the list's repeat up to one code.

    A prompt stops before the colon, so that every digit is decoded.
    """
    if (codes := recall_text(tokenizer, length)) is None:
        return
    prose = text.VERIFICATION_TEXT.read_text(encoding="utf-8")
    others = tokenizer(f"\n\n{prose}", add_special_tokens=False, verbose=False).input_ids
    listed = codes.tokens[: codes.repeat_start]
    listed += islice(cycle(others), length - len(codes.tokens))
    for places, code in codes.asked[:count]:
        repeat = codes.tokens[codes.repeat_start : places.start]
        yield Case(prompt=listed + repeat, new_tokens=len(places), code=code)

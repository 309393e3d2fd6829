"""Texts in which the model must copy codes from far back, where no recent window can help."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MOST_CODES, FEWEST_CODES, DIGITS = 60, 8, 6
MOST_ASKED = 256
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "grey")
_ANIMALS = ("fox", "owl", "bear", "wolf", "horse", "crab", "swan", "tiger")
_SYLLABLES = ["".join(pair) for pair in itertools.product("bdfgklmnprstvz", "aeiou")]
_LEAST_LINE_TOKENS = 4
_LISTED_FOR_EACH_ASKED = 2


@dataclass(frozen=True)
class RecallText:
    tokens: list[int]
    copied: list[int]  # the positions of the digits that repeat an earlier code
    repeat_start: int
    asked: list[tuple[range, str]]  # each repeated code's positions from its colon, and digits


def recall_text(tokenizer: Any, most_tokens: int) -> RecallText | None:
    """A short list of codes, and the same list in another order. None if too few fit.

    Recordings of `kvq compare` hold these prompts, so they must not change.
    """
    names = [" ".join(pair) for pair in itertools.product(_COLOURS, _ANIMALS)]
    counts = range(MOST_CODES, FEWEST_CODES - 1, -4)
    texts = (_text(tokenizer, names, listed=count, asked=count) for count in counts)
    return next((text for text in texts if len(text.tokens) <= most_tokens and text.copied), None)


def filled_recall_text(tokenizer: Any, length: int) -> RecallText | None:
    """As many codes as fit in `length`, then some of them again. None if none can be asked."""
    words = ["".join(parts) for parts in itertools.product(_SYLLABLES, repeat=3)]
    listed = min(length // _LEAST_LINE_TOKENS, len(words))
    while asked := min(listed // _LISTED_FOR_EACH_ASKED, MOST_ASKED):
        text = _text(tokenizer, words, listed=listed, asked=asked)
        if len(text.tokens) <= length:
            return text if text.copied else None
        listed = listed * length // len(text.tokens)
    return None


def _text(tokenizer: Any, all_names: Sequence[str], *, listed: int, asked: int) -> RecallText:
    generator = random.Random(0)
    names = generator.sample(all_names, listed)
    codes = {name: generator.randrange(10 ** (DIGITS - 1), 10**DIGITS) for name in names}
    repeated = generator.sample(names, asked)

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    # In one batch, since a long context has tens of thousands.
    parts = [part for name in names for part in (f"\n{name}:", f" {codes[name]}")]
    encoded = dict(zip(parts, tokenizer(parts, add_special_tokens=False).input_ids, strict=True))

    tokens, copied = list(tokenizer("The codes:").input_ids), []
    answers, repeat_start = [], 0
    for is_repeat, order in enumerate((codes, repeated)):
        repeat_start = len(tokens)
        tokens += encode("\n\nThe same codes in another order:") if is_repeat else []
        for name in order:
            tokens += encoded[f"\n{name}:"]
            colon = len(tokens) - 1
            for token in encoded[f" {codes[name]}"]:
                spelt = tokenizer.decode(token, clean_up_tokenization_spaces=False)
                if is_repeat and spelt.strip().isdigit():
                    copied.append(len(tokens))
                tokens.append(token)
            answers += [(range(colon, len(tokens)), str(codes[name]))] * is_repeat
    return RecallText([*tokens, *encode("\n")], copied, repeat_start, answers)

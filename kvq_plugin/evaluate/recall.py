"""A text in which the model must copy codes from far back, where no recent window can help."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

MOST_CODES, FEWEST_CODES, DIGITS = 60, 8, 6
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "grey")
_ANIMALS = ("fox", "owl", "bear", "wolf", "horse", "crab", "swan", "tiger")


@dataclass(frozen=True)
class RecallText:
    tokens: list[int]
    copied: list[int]  # the places of the digits that repeat an earlier code
    repeat_start: int
    asked: list[tuple[range, str]]  # each repeated code's places, from the colon on, and its digits


def recall_text(tokenizer: Any, most_tokens: int) -> RecallText | None:
    """A list of codes, and the same list in another order. None if too few fit."""
    texts = (_text(tokenizer, codes) for codes in range(MOST_CODES, FEWEST_CODES - 1, -4))
    return next((text for text in texts if len(text.tokens) <= most_tokens and text.copied), None)


def _text(tokenizer: Any, count: int) -> RecallText:
    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    generator = random.Random(0)
    names = generator.sample(list(itertools.product(_COLOURS, _ANIMALS)), count)
    codes = {name: generator.randrange(10 ** (DIGITS - 1), 10**DIGITS) for name in names}
    tokens, copied = list(tokenizer("The codes:").input_ids), []
    asked, repeat_start = [], 0
    for is_repeat, order in enumerate((names, generator.sample(names, count))):
        repeat_start = len(tokens)
        tokens += encode("\n\nThe same codes in another order:") if is_repeat else []
        for name in order:
            tokens += encode(f"\n{' '.join(name)}:")
            colon = len(tokens) - 1
            for token in encode(f" {codes[name]}"):
                if is_repeat and tokenizer.decode(token).strip().isdigit():
                    copied.append(len(tokens))
                tokens.append(token)
            asked += [(range(colon, len(tokens)), str(codes[name]))] * is_repeat
    return RecallText([*tokens, *encode("\n")], copied, repeat_start, asked)

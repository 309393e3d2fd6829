"""Which positions of two replies follow the same text."""

import math

from kvq_plugin.evaluate.compare.recording import Position
from kvq_plugin.evaluate.compare.tokens import is_whole

Pair = tuple[Position, Position]


def paired(ours: list[Position], theirs: list[Position]) -> list[Pair]:
    """Up to the first token that differs, and that one.

    The first token comes from the prefill, so it counts only where nothing else can.
    """
    pairs = list(zip(ours, theirs, strict=False))
    last = next((at for at, pair in enumerate(pairs) if not agrees(pair)), None)
    if last is None:
        return pairs[1:]
    while last and _may_differ(pairs[last - 1]):
        last -= 1
    return pairs[min(last, 1) : last + 1]


def is_cut_short(ours: list[Position], theirs: list[Position]) -> bool:
    """Whether a reply ends with no token that would explain it."""
    lacks_tokens = len(ours) != len(theirs) or len(ours) == 1
    return lacks_tokens and all(map(agrees, zip(ours, theirs, strict=False)))


def agrees(pair: Pair) -> bool:
    one, other = pair
    return one.token == other.token if None in (one.id, other.id) else one.id == other.id


def _may_differ(pair: Pair) -> bool:
    """Without ids, partial UTF-8 tokens look equal. Similar servers diverge only near a tie."""
    is_sure = all(any(x > math.log(0.5) for _, x in one.log_probs) for one in pair)
    return not (is_sure or is_whole(pair[0].token) or all(one.id is not None for one in pair))

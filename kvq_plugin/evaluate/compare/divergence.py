"""The KL divergence of two next-token distributions, from the likeliest tokens of each."""

import math
from collections.abc import Collection

from kvq_plugin.evaluate.compare.recording import TOP_TOKENS, Position
from kvq_plugin.evaluate.compare.tokens import is_whole

_LEAST_LOG_PROB = -100  # Servers write minus infinity as any huge number.
_LEAST_REST = 1e-6  # fp32 log-probabilities do not resolve a smaller remainder
_LEAST_VOCABULARY = 32_000
_ROUNDS = 8

_Distribution = dict[str | None, float]  # None stands for all the other tokens.


def kl_divergence(baseline: Position, candidate: Position) -> float:
    """About the lowest KL that both top-k lists allow. Tokens in neither share one bucket."""
    ours, theirs = _probabilities(baseline), _probabilities(candidate)
    unclear = {token for token in ours.keys() ^ theirs.keys() if not is_whole(token)}
    unclear |= _overwritten(ours) | _overwritten(theirs)
    is_unrelated = len(ours) + len(theirs) > TOP_TOKENS and ours.keys().isdisjoint(theirs)
    our_list, their_list = (_TopK(one, unclear, is_unrelated) for one in (ours, theirs))
    p = our_list.known
    for _ in range(_ROUNDS):
        q = their_list.nearest_to(p)
        p = our_list.nearest_to(q)
    # The last two terms cancel in the sum, except for the servers' rounding.
    return max(sum(a * math.log(a / q[token]) - a + q[token] for token, a in p.items()), 0)


class _TopK:
    """What one server's top-k log-probabilities say of its whole distribution."""

    def __init__(
        self, listed: dict[str, float], unclear: Collection[str], is_unrelated: bool
    ) -> None:
        self.known: _Distribution = {one: x for one, x in listed.items() if one not in unclear}
        self.known[None] = max(1 - sum(self.known.values()), _LEAST_REST)
        # An unlisted token is no likelier than the last listed one, or than all the rest.
        self._cap = min([*listed.values(), max(1 - sum(listed.values()), _LEAST_REST)])
        if is_unrelated:
            # The other list's tokens are then typical ones. In a tail that falls steeply, those
            # lie below its mean: on real models, by over half the way from the last to the mean.
            mean = self.known[None] / _LEAST_VOCABULARY
            self._cap = min(self._cap, mean * math.sqrt(mean / self._cap))
        # What one engine leaves without a spelling, another spells in characters beyond ASCII.
        self._unspelt = max((x for one, x in listed.items() if not is_whole(one)), default=0)

    def nearest_to(self, other: _Distribution) -> _Distribution:
        """The unlisted probability is shared out as in `other`, but no token passes its ceiling."""
        missing = {one: x for one, x in other.items() if one is not None and one not in self.known}
        share = self.known[None] / (sum(missing.values()) + other[None])
        guessed = {one: min(x * share, self._ceiling(one)) for one, x in missing.items()}
        rest = max(self.known[None] - sum(guessed.values()), other[None] * share)
        return self.known | guessed | {None: rest}

    def _ceiling(self, token: str) -> float:
        return self._cap if token.isascii() else max(self._cap, self._unspelt)


def _probabilities(position: Position) -> dict[str, float]:
    return {one: math.exp(min(max(x, _LEAST_LOG_PROB), 0)) for one, x in position.log_probs}


def _overwritten(listed: dict[str, float]) -> set[str]:
    """Where tokens share a spelling, a server may put the last one's value in the first's place.

    The list is then short and out of order, and lacks the first one's probability.
    """
    if len(listed) >= TOP_TOKENS:
        return set()
    values, unlisted = list(listed.values()), 1 - sum(listed.values())
    return {one for at, one in enumerate(listed) if values[at] < max(values[at:]) <= unlisted}

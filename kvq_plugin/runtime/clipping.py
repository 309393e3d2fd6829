"""Notices when a layer clips much of what it writes, while the worker serves."""

import time
from collections.abc import Callable, Mapping

from kvq_plugin.ops.cache.stats import WriteCounts
from kvq_plugin.runtime.facts import LayerFacts

# A few outlier channels stay well under this, and the metrics show those.
HEAVY_SHARE = 0.1
_INTERVAL_SECONDS = 5


class ClippingWatch:
    """It judges each layer by what it wrote since the last look, so that no history dilutes it."""

    def __init__(self, read: Callable[[], Mapping[str, tuple[LayerFacts, WriteCounts]]]) -> None:
        """It starts from the present counts, which `read` gives by layer."""
        self._read = read
        self._seen = {name: _totals(counts) for name, (_, counts) in read().items()}
        self._heavy: dict[str, bool] = {}
        self._steps, self._next_at = 0, 0.0

    def is_due(self) -> bool:
        """Before each step. A look takes about a millisecond, so only the first ones come often."""
        self._steps += 1
        return self._steps.bit_count() == 1 or time.monotonic() >= self._next_at

    def warning(self) -> str | None:
        self._next_at = time.monotonic() + _INTERVAL_SECONDS
        for name, (facts, counts) in self._read().items():
            now, before = _totals(counts), self._seen[name]
            self._seen[name] = now
            tokens, *clipped = (new - old for new, old in zip(now, before, strict=True))
            if tokens > 0:
                values = tokens * facts.heads.count * facts.head_size
                self._heavy[name] = max(clipped) > HEAVY_SHARE * values
        if not (heavy := [name for name, is_heavy in self._heavy.items() if is_heavy]):
            return None
        others = f" and {len(heavy) - 1} more layers" if len(heavy) > 1 else ""
        return (
            f"Over {HEAVY_SHARE:.0%} of K or V is clipped in {heavy[0]}{others}, so replies may be "
            "wrong. The scales do not suit these weights: restart with a profile fitted to them, "
            "such as KVQ_PROFILE=auto's."
        )


def _totals(counts: WriteCounts) -> tuple[int, int, int]:
    return counts.tokens, sum(counts.key.clipped), sum(counts.value.clipped)

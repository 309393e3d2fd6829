"""Merges the workers' samples of one layer's error, and compares them with the fit's."""

import math
from collections.abc import Sequence
from statistics import fmean

from kvq_plugin.runtime.snapshot import LiveError
from kvq_plugin.runtime.worker_report import LayerState

# Below this, an error is lost in the rounding of the model's own 16 bits.
_NEGLIGIBLE = 0.002


def merge(parts: Sequence[LayerState]) -> LiveError | None:
    """Every rank has as many query heads, so all count the same."""
    sampled = [part.sampled_error for part in parts if part.sampled_error]
    if not sampled:
        return None
    squares = [one.squares for one in sampled if one.squares]
    live = [math.sqrt(fmean(side)) for side in zip(*squares, strict=True)]
    expected = list(parts[0].expected_error or ())
    ratios = [one / max(fitted, _NEGLIGIBLE) for one, fitted in zip(live, expected, strict=False)]
    (key, value), (expected_key, expected_value) = (
        [_coarse(one) for one in pair] or [None, None] for pair in (live, expected)
    )
    return LiveError(
        samples=sum(one.samples for one in sampled),
        key=key,
        value=value,
        expected_key=expected_key,
        expected_value=expected_value,
        drift=_coarse(max(ratios)) if ratios else None,
    )


def _coarse(figure: float) -> float | None:
    """More digits would be noise, and could tell one prompt from another."""
    return float(f"{figure:.2g}")

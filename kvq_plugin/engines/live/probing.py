"""Checks that the live model is one that the profile suits: at start-up, and after each update."""

from statistics import median_high
from typing import NamedTuple

from torch import Tensor

from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.errors import InputError
from kvq_plugin.fit import harm
from kvq_plugin.fit.probe import run_probe
from kvq_plugin.profile.probe import MAX_TOKENS, Probe, distance, is_reordered
from kvq_plugin.profile.profile import Profile
from kvq_plugin.runtime.announcement import warn_while
from kvq_plugin.runtime.worker import WorkerRuntime

# docs/reference/figures.md has the distances of rounding and of a fine-tune.
MAX_DISTANCE = 0.08
SUBJECT = "probe"
_ANY_TOKENS = range(64, 128)


class Finding(NamedTuple):
    distance: float | None  # None where the profile has no probe
    reordered_layer: int | None
    harm: str | None


def probe(profile: Profile, model: LiveModel) -> Finding:
    with model.running(MAX_TOKENS + 1):
        far, reordered = _compare(profile.probe, profile, model) if profile.probe else (None, None)
        is_same = far is not None and far <= MAX_DISTANCE
        if is_same or model.context < harm.RUN_TOKENS:
            return Finding(far, reordered, None)
        tokens = profile.probe.tokens if profile.probe else _ANY_TOKENS
        excess = harm.error_over_stock(model, profile, tokens)
    cause = (
        "the profile was fitted to other weights, and gives these more error than stock FP8; "
        "calibrate this checkpoint, or start it with KVQ_PROFILE=auto"
    )
    return Finding(far, reordered, None if excess <= 1 else cause)


def record(finding: Finding, runtime: WorkerRuntime) -> None:
    runtime.harm, runtime.state.probe_distance = finding.harm, finding.distance
    warning = None
    if finding.harm:
        warning = f"Requests are refused until other weights are loaded: {finding.harm}."
    elif finding.distance is None:
        runtime.logger.info("kvq probed the model, and the profile does it no harm.")
    elif finding.distance > MAX_DISTANCE:
        warning = (
            f"The profile was fitted to other weights: on a few tokens, this model's keys and "
            f"values differ from theirs by {finding.distance:.0%}. It serves, but may gain "
            "less or clip. Calibrate this checkpoint, or use KVQ_PROFILE=auto."
        )
    else:
        line = "kvq probed the model, and it matches the profile to %.1f%%."
        runtime.logger.info(line, 100 * finding.distance)
    warn_while(runtime.state, runtime.logger, SUBJECT, warning)


def _compare(stored: Probe, profile: Profile, model: LiveModel) -> tuple[float, int | None]:
    """The distance, and the first shaped layer whose channels are in another order."""
    live = run_probe(model, stored.tokens, profile)

    def own_heads(stored: dict[int, Tensor], seen: dict[int, Tensor]) -> dict[int, list[Tensor]]:
        pairs = {}
        for index in stored.keys() & seen.keys():
            heads = stored[index][:, model.ranks.first_head(index) :][:, : seen[index].shape[1]]
            if heads.shape != seen[index].shape:
                raise InputError(f"the profile was fitted for other heads than layer {index} has")
            pairs[index] = [seen[index], heads.float()]
        return pairs

    keys, values = own_heads(stored.keys, live.keys), own_heads(stored.values, live.values)
    reordered = [one for one in keys.keys() & profile.shaping.keys() if is_reordered(*keys[one])]
    distances = [
        (index, distance(*pair)) for side in (keys, values) for index, pair in side.items()
    ]
    parts = model.ranks.gather((reordered, distances))
    # Differences build up with depth, and a fine-tune may have left the early layers alone.
    by_depth = [one for _, one in sorted(pair for _, found in parts for pair in found)]
    return (
        median_high(by_depth[-max(len(by_depth) // 4, 1) :] or [0.0]),
        min((index for indices, _ in parts for index in indices), default=None),
    )

"""Checks at start-up that the live model is the one that the profile was fitted to."""

from logging import Logger
from statistics import median_high

from torch import Tensor

from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.errors import InputError
from kvq_plugin.fit.probe import run_probe
from kvq_plugin.profile.probe import distance, is_reordered
from kvq_plugin.profile.profile import Profile
from kvq_plugin.runtime.announcement import warn
from kvq_plugin.runtime.obstacles import SCALES_ONLY
from kvq_plugin.runtime.worker_report import WorkerState

# docs/engine-fit.md has the distances of rounding and of a fine-tune.
MAX_DISTANCE = 0.08


def check(profile: Profile, model: LiveModel, state: WorkerState, logger: Logger) -> None:
    assert profile.probe is not None
    try:
        with model.running():
            live = run_probe(model, profile.probe.tokens, profile)
    except Exception as error:  # A model can fail in any way.
        raise RuntimeError(
            f"kvq could not probe the model against the profile ({error}); KVQ_PROBE=0 skips that"
        ) from error

    def own_heads(stored: dict[int, Tensor], seen: dict[int, Tensor]) -> dict[int, list[Tensor]]:
        pairs = {}
        for index in stored.keys() & seen.keys():
            heads = stored[index][:, model.ranks.first_head(index) :][:, : seen[index].shape[1]]
            if heads.shape != seen[index].shape:
                raise InputError(f"the profile was fitted for other heads than layer {index} has")
            pairs[index] = [seen[index], heads.float()]
        return pairs

    keys = own_heads(profile.probe.keys, live.keys)
    values = own_heads(profile.probe.values, live.values)
    reordered = [one for one in keys.keys() & profile.shaping.keys() if is_reordered(*keys[one])]
    distances = [
        (index, distance(*pair)) for side in (keys, values) for index, pair in side.items()
    ]
    parts = model.ranks.gather((reordered, distances))

    if reordered := sorted(index for indices, _ in parts for index in indices):
        raise InputError(
            f"KVQ_PROFILE: layer {reordered[0]} has its keys' channels in another order than the "
            "profile was fitted for, so its shaping would add error; calibrate this checkpoint "
            f"with --engine, or use KVQ_PROFILE=auto; {SCALES_ONLY}"
        )
    # Differences build up with depth, and a fine-tune may have left the early layers alone.
    by_depth = [one for _, one in sorted(pair for _, found in parts for pair in found)]
    state.probe_distance = median_high(by_depth[-max(len(by_depth) // 4, 1) :] or [0.0])
    if state.probe_distance > MAX_DISTANCE:
        warn(
            state,
            logger,
            f"The profile was fitted to other weights: on a few tokens, this model's keys and "
            f"values differ from theirs by {state.probe_distance:.0%}. It serves, but may gain "
            "less or clip. Calibrate this checkpoint, or use KVQ_PROFILE=auto.",
        )
    else:
        line = "kvq probed the model, and it matches the profile to %.1f%%."
        logger.info(line, 100 * state.probe_distance)

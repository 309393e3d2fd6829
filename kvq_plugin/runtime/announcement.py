"""What a worker logs at start-up."""

from collections import Counter
from collections.abc import Iterator, Sequence
from logging import Logger
from pathlib import Path

from kvq_plugin.profile.locate import BUNDLED, bundled_in
from kvq_plugin.runtime.model_names import is_same_model
from kvq_plugin.runtime.plan import STOCK_MODE
from kvq_plugin.runtime.worker_report import WorkerState
from kvq_plugin.version import is_among

UNUSED_PROFILE = "KVQ_PROFILE is not used, because the KV cache is not FP8."
NO_DRAFT = "KVQ_DRAFT_PROFILE is not used, because no draft model has an FP8 cache of its own."


def fits_nothing(cause: str) -> str:
    return f"kvq fits nothing, and serves without a profile: {cause}."


def announce(
    state: WorkerState,
    logger: Logger,
    *,
    has_quantized_cache: bool,
    tested: Sequence[str],
    is_probed: bool = False,
) -> None:
    """Where the model `is_probed`, or found by its fingerprint, its name says nothing."""
    for warning in _profile_warnings(
        state, has_quantized_cache=has_quantized_cache, is_probed=is_probed
    ):
        warn(state, logger, warning)
    if not has_quantized_cache:
        return
    logger.info("%s", _takeover_line(state))
    if not state.profile and state.model.name and (found := bundled_in(Path(state.model.name))):
        logger.info("%s is not in use; set KVQ_PROFILE=%s to use it.", found, BUNDLED)
    if any(layer.attention_fallback_reason != STOCK_MODE for layer in state.layers):
        logger.info("%s", _attention_line(state))
    if not is_among(version := state.versions[state.engine or ""], tested):
        warn(
            state,
            logger,
            f"kvq was tested with {state.engine} {' and '.join(tested)}, not {version}. It "
            "checks what it relies on, and reports what it turns off. KVQ_DISABLE=1 turns off all.",
        )


def announce_window(state: WorkerState, logger: Logger) -> None:
    window = state.recent_window
    if not (window and window.tokens):
        return
    if window.requests:
        line = "kvq reads the last %d tokens of up to %d requests %s, in %.1f MiB."
        how = "unrounded" if window.bits == 16 else f"at {window.bits} bits"
        logger.info(line, window.tokens, window.requests, how, window.bytes / 2**20)
    else:
        warn(
            state,
            logger,
            f"No request gets a recent window: one of {window.tokens} tokens would take too much "
            "of the KV cache's memory. Enlarge the cache, or lower KVQ_RECENT_TOKENS.",
        )


def announce_kernels(state: WorkerState, logger: Logger) -> None:
    choices = Counter((one.joined_from, one.kernel_reason) for one in state.layers)
    for (joined_from, reason), layers in choices.items():
        way = "kvq's kernel reads the cache"
        if joined_from:
            way = (
                f"{state.engine}'s kernel is joined with the window from {joined_from} requests on"
            )
        if reason:
            logger.info("In %d layers, %s: %s.", layers, way, reason)


def announce_draft(state: WorkerState, logger: Logger) -> None:
    if state.draft_profile:
        layers = [layer for layer in state.layers if layer.index is None]
        line = "kvq gives %d layers of the draft model the scales of %s, and shapes Q and K in %d."
        scaled = sum(layer.source == "profile" for layer in layers)
        logger.info(
            line, scaled, state.draft_profile.path, sum(bool(one.transforms) for one in layers)
        )


def warn(state: WorkerState, logger: Logger, warning: str) -> None:
    """In the log, and in the status, once."""
    if warning not in state.warnings:
        logger.warning("%s", warning)
        state.warnings.append(warning)


def warn_while(state: WorkerState, logger: Logger, subject: str, warning: str | None) -> None:
    """The status keeps this until the next call about the subject. None ends it."""
    before = state.conditions.pop(subject, None)
    if warning:
        state.conditions[subject] = warning
    if warning and warning != before:
        logger.warning("%s", warning)


def _takeover_line(state: WorkerState) -> str:
    taken = [layer for layer in state.layers if layer.reason is None]
    kind = " and ".join(sorted({layer.format.label for layer in taken})) or "FP8"
    line = (
        f"kvq {state.versions['kvq']} writes the {kind} KV cache of "
        f"{len(taken)} of {len(state.layers)} layers"
    )
    if taken:
        kinds = sorted({f"{layer.backend}, {layer.cache_format}" for layer in taken})
        line += f" ({'; '.join(kinds)})"
    if state.profile:
        line += f", with the scales of {state.profile.path}"
    if shaped := sum(bool(layer.transforms) for layer in state.layers):
        line += f", and shapes Q and K in {shaped}"
    left = Counter(layer.reason for layer in state.layers if layer.reason)
    parts = [f"{count} left to {state.engine}: {reason}" for reason, count in left.items()]
    notes = dict.fromkeys(note for layer in state.layers for note in layer.notes)
    return "; ".join([line, *parts, *notes]) + "."


def _attention_line(state: WorkerState) -> str:
    left = Counter(layer.attention_fallback_reason for layer in state.layers)
    line = f"kvq attends in {left.pop(None, 0)} of {len(state.layers)} layers"
    parts = [f"{count} keep {state.engine}'s kernel: {reason}" for reason, count in left.items()]
    return "; ".join([line, *parts]) + "."


def _profile_warnings(
    state: WorkerState, *, has_quantized_cache: bool, is_probed: bool
) -> Iterator[str]:
    if state.profile is None:
        return
    if not has_quantized_cache:
        yield UNUSED_PROFILE
        return
    fitted, served = state.profile.model.name, state.model.name
    if not is_probed and fitted and served and not is_same_model(fitted, served):
        yield f"The profile was made for {fitted}. {served} has the same shapes, so kvq uses it."

"""What a worker logs at start-up."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from kvq_plugin.runtime.worker_report import WorkerState


def takeover_line(state: WorkerState) -> str:
    taken = [layer for layer in state.layers if layer.reason is None]
    line = (
        f"kvq {state.versions['kvq']} writes the FP8 KV cache of "
        f"{len(taken)} of {len(state.layers)} layers"
    )
    if taken:
        kinds = sorted({f"{layer.backend}, {layer.fp8_dtype}" for layer in taken})
        line += f" ({'; '.join(kinds)})"
    if state.profile:
        line += f", with the scales of {state.profile.path}"
    left = Counter(layer.reason for layer in state.layers if layer.reason)
    parts = [f"{count} left to {state.engine}: {reason}" for reason, count in left.items()]
    notes = dict.fromkeys(note for layer in state.layers for note in layer.notes)
    return "; ".join([line, *parts, *notes]) + "."


def profile_warnings(state: WorkerState) -> Iterator[str]:
    if state.profile is None:
        return
    if not any(layer.fp8_dtype for layer in state.layers):
        yield "KVQ_PROFILE is not used, because the KV cache is not FP8."
        return
    fitted, served = state.profile.model.name, state.model.name
    if fitted and served and PurePath(fitted).name.lower() not in served.lower():
        yield f"The profile was made for {fitted}. {served} has the same shapes, so kvq uses it."

"""How many recent windows a worker has, and how long they are."""

from collections.abc import Sequence
from typing import NamedTuple

from kvq_plugin.ops.attention.window import WindowShape
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts

# Under 2%, because an engine may end up with a slightly smaller cache than it first estimates.
_SHARE = 0.019

# Where a format needs the window, every running request has one.
_MOST_SHARE = 0.5
_TYPICAL_REQUEST_TOKENS = 1280  # Windows for as many as fit leave kvq4 1.8 times FP8's tokens.
_FEWEST_REQUESTS = 32
_LONGER_WINDOWS, _LONGER_SHARE = (128, 64), 0.045


class WindowSize(NamedTuple):
    rows: int
    tokens: int

    def bytes_in(self, layers: Sequence[LayerFacts]) -> int:
        per_token = sum(window_shape(one).bytes_per_token for one in writers(layers))
        return self.rows * self.tokens * per_token


def window_size(worker: WorkerFacts, layers: Sequence[LayerFacts], budget: int) -> WindowSize:
    """`budget` is the bytes for the cache and the windows together."""
    tokens, budget = worker.recent_tokens, max(budget, 0)
    if not (row_bytes := WindowSize(1, tokens).bytes_in(layers)):
        return WindowSize(0, tokens)
    share = _MOST_SHARE if needs_windows(layers) else _SHARE
    rows = min(int(budget * share) // row_bytes, worker.max_requests)
    if not (rows and needs_windows(layers)):
        return WindowSize(rows, tokens)
    if worker.may_limit_requests:
        fitting = budget // (row_bytes + _typical_request_bytes(worker, layers))
        rows = min(rows, max(fitting, _FEWEST_REQUESTS))
    longer = (WindowSize(rows, one) for one in _LONGER_WINDOWS if worker.may_lengthen_window)
    affordable = (one for one in longer if one.bytes_in(layers) <= budget * _LONGER_SHARE)
    return next(affordable, WindowSize(rows, tokens))


def needs_windows(layers: Sequence[LayerFacts]) -> bool:
    return any(layer.format and layer.format.needs_window for layer in layers)


def writers(layers: Sequence[LayerFacts]) -> list[LayerFacts]:
    return [layer for layer in layers if layer.shares_with is None]


def window_shape(layer: LayerFacts) -> WindowShape:
    assert layer.format
    return WindowShape(layer.format, layer.heads.count, max(layer.head_sizes), layer.is_mla)


def _typical_request_bytes(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    tokens = min(_TYPICAL_REQUEST_TOKENS, worker.max_model_len // 2)
    return sum(
        min(tokens, one.sliding_window or tokens)
        * one.heads.count
        * sum(map(window_shape(one).format.bytes_per_head, one.head_sizes))
        for one in writers(layers)
    )

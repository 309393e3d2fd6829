"""Merges the workers' reports into one snapshot."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.ops.cache.stats import HeadCounts, WriteCounts
from kvq_plugin.runtime import live_error
from kvq_plugin.runtime.counters import counts_from_bytes
from kvq_plugin.runtime.snapshot import (
    Head,
    LayerScalesReport,
    LayerStatus,
    Scales,
    Snapshot,
    Status,
)
from kvq_plugin.runtime.worker_report import LayerState, WindowState, WorkerState


@dataclass(frozen=True)
class _Part:
    """One worker's share of one layer."""

    replica: str
    layer: LayerState
    counts: WriteCounts | None


def merge_reports(reports: Iterable[Sequence[Any]]) -> Snapshot:
    """From what each worker's `WorkerRuntime.report` returned."""
    return merge(
        [(WorkerState.model_validate_json(state), counters) for state, counters in reports]
    )


def merge(reports: Sequence[tuple[WorkerState, bytes]]) -> Snapshot:
    parts: dict[str, list[_Part]] = defaultdict(list)
    for worker, counters in reports:
        heads = [layer.heads.count for layer in worker.layers if layer.has_counters]
        counts = iter(counts_from_bytes(counters, heads))
        for layer in worker.layers:
            parts[layer.name].append(
                _Part(worker.replica, layer, next(counts) if layer.has_counters else None)
            )
    layers = sorted(
        parts.values(), key=lambda one: (one[0].layer.index is None, one[0].layer.index or 0)
    )
    first = reports[0][0]
    status = Status(
        engine=first.engine,
        versions=first.versions,
        kernels=first.kernels,
        model=first.model,
        profile=first.profile,
        # Under pipeline parallelism, only the last stage has the draft model.
        draft_profile=next(filter(None, (worker.draft_profile for worker, _ in reports)), None),
        probe_distance=first.probe_distance,
        refits=first.refits,
        refit_waiting=any(worker.refit_waiting for worker, _ in reports),
        workers=len(reports),
        recent_window=_window([worker for worker, _ in reports]),
        warnings=list(_warnings([worker for worker, _ in reports])),
        layers=[_status(layer) for layer in layers],
    )
    scales = [_scales(layer) for layer in layers if layer[0].layer.cache_format]
    return Snapshot(status=status, scales=Scales(layers=scales))


def _window(workers: list[WorkerState]) -> WindowState | None:
    """A replica counts as its worker with the fewest windows. Replicas add up."""
    by_replica: dict[str, WindowState] = {}
    for worker in workers:
        if window := worker.recent_window:
            known = by_replica.get(worker.replica, window)
            by_replica[worker.replica] = min(known, window, key=lambda one: one.requests)
    windows = list(by_replica.values())
    totals = {
        name: sum(getattr(one, name) for one in windows)
        for name in ("request_steps", "steps_with_window")
    }
    return windows[0].model_copy(update=totals) if windows else None


def _warnings(workers: list[WorkerState]) -> Iterable[str]:
    yield from dict.fromkeys(
        warning for one in workers for warning in (*one.warnings, *one.conditions.values())
    )
    if len(workers) < workers[0].workers:
        yield f"this server reaches {len(workers)} of {workers[0].workers} workers"
    if len({worker.profile and worker.profile.sha256 for worker in workers}) > 1:
        yield "the workers do not all use the same profile; set KVQ_PROFILE on every node"


def _status(parts: list[_Part]) -> LayerStatus:
    layer = parts[0].layer
    reason = next((part.layer.reason for part in parts if part.layer.reason), None)
    stock = next(filter(None, (part.layer.attention_fallback_reason for part in parts)), None)
    return LayerStatus(
        name=layer.name,
        index=layer.index,
        backend=layer.backend,
        cache_format=layer.cache_format,
        written_by_kvq=reason is None,
        reason=reason,
        attended_by_kvq=stock is None,
        attention_reason=stock,
        joined_from=layer.joined_from,
        prefill_joined_from=layer.prefill_joined_from,
        kernel_reason=layer.kernel_reason,
        steps=layer.transforms,
        notes=layer.notes,
        live_error=live_error.merge([part.layer for part in parts]),
    )


def _scales(parts: list[_Part]) -> LayerScalesReport:
    layer = parts[0].layer
    counted = [(part.replica, part.counts) for part in parts if part.counts and not layer.reason]
    return LayerScalesReport(
        name=layer.name,
        index=layer.index,
        fp8_dtype=dtype_name(layer.format.range_dtype),
        source=layer.source,
        shares_with=layer.shares_with,
        tokens=_total((replica, counts.tokens) for replica, counts in counted),
        out_of_range=_total((replica, counts.out_of_range) for replica, counts in counted),
        q_scale=layer.q_scale,
        q_clipped=_clipped_query(parts),
        k=_heads(parts, is_key=True),
        v=_heads(parts, is_key=False),
    )


def _clipped_query(parts: list[_Part]) -> int | None:
    """Even ranks with copies of one KV head have different query heads, so all ranks add up."""
    counts = [
        sum(part.counts.query_clipped) for part in parts if part.counts and part.layer.transforms
    ]
    return sum(counts) if counts else None


def _heads(parts: list[_Part], *, is_key: bool) -> list[Head]:
    largest = parts[0].layer.format.max
    scales: dict[int, float] = {}
    seen: dict[int, list[tuple[str, HeadCounts, int]]] = defaultdict(list)
    for part in parts:
        shard, values = part.layer.heads, part.layer.k_scale if is_key else part.layer.v_scale
        for local in range(shard.count):
            scales.setdefault(shard.first + local, values[local % len(values)])
            if part.counts and not part.layer.reason:
                counts = part.counts.key if is_key else part.counts.value
                seen[shard.first + local].append((part.replica, counts, local))

    heads = []
    for head, scale in sorted(scales.items()):
        amax = max((counts.amax[local] for _, counts, local in seen[head]), default=None)
        heads.append(
            Head(
                head=head,
                scale=scale,
                amax=amax,
                headroom=scale * largest / amax if amax else None,
                clipped=_total((name, counts.clipped[at]) for name, counts, at in seen[head]),
                non_finite=_total((name, counts.non_finite[at]) for name, counts, at in seen[head]),
            )
        )
    return heads


def _total(counts: Iterable[tuple[str, int]]) -> int | None:
    """Ranks of one replica count the same events, so only replicas add up."""
    by_replica: dict[str, int] = {}
    for replica, count in counts:
        by_replica[replica] = max(count, by_replica.get(replica, 0))
    return sum(by_replica.values()) if by_replica else None

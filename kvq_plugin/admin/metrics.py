"""A snapshot in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvq_plugin.runtime.snapshot import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Family(NamedTuple):
    name: str
    description: str
    kind: Any = GaugeMetricFamily
    over_layers: Callable[[list[float]], float] = max  # aggregates layers if per_layer is off


def _counter(name: str, description: str, over_layers: Any = sum) -> _Family:
    return _Family(name, description, CounterMetricFamily, over_layers)


# Each field of a snapshot, and the metric that carries it.
_BY_HEAD = {
    "scale": _Family("kvq_scale", "The scale in force."),
    "amax": _Family("kvq_amax", "The largest finite magnitude since start-up."),
    "headroom": _Family("kvq_headroom", "The scale's range over kvq_amax.", over_layers=min),
    "clipped": _counter("kvq_clipped_values", "Values beyond the scale's range."),
    "non_finite": _counter("kvq_non_finite_values", "NaN and infinite values."),
}
_BY_LAYER = {
    "tokens": _counter("kvq_tokens", "Tokens written.", max),
    "out_of_range": _counter("kvq_out_of_range_slots", "Slots outside the cache."),
    "q_scale": _Family("kvq_q_scale", "The query's scale."),
    "q_clipped": _counter("kvq_q_clipped_values", "Values of shaped Q beyond range."),
}
_LIVE_ERROR = {
    "samples": _counter("kvq_error_samples", "Samples of the live error."),
    "key": _Family("kvq_key_error", "What rounding K does to the logits, in nats."),
    "value": _Family("kvq_value_error", "What rounding V does to the output, relative to it."),
    "expected_key": _Family("kvq_expected_key_error", "kvq_key_error in the profile's fit."),
    "expected_value": _Family("kvq_expected_value_error", "kvq_value_error in the profile's fit."),
}
_WRITTEN = _Family("kvq_layer_written", "1 if kvq writes the layer's cache.")
_ATTENDED = _Family("kvq_layer_attended", "1 if the layer uses kvq's attention kernel.")
_SOURCE = _Family("kvq_scale_source", "Where the layer's scales come from.")
_WINDOW = {
    "requests": (GaugeMetricFamily, "kvq_window_requests", "Requests that can have a window."),
    "request_steps": (CounterMetricFamily, "kvq_request_steps", "Steps, once for each request."),
    "steps_with_window": (CounterMetricFamily, "kvq_window_steps", "Those with a recent window."),
}


def render(snapshot: Snapshot, *, per_layer: bool = True) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(snapshot, per_layer=per_layer))
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot, *, per_layer: bool) -> None:
        self._status, self._layers = snapshot.status, snapshot.scales.layers
        self._dropped_labels = () if per_layer else ("layer", "head")

    def collect(self) -> Iterator[Metric]:
        yield from self._replica_metrics()
        statuses, layers = self._status.layers, self._layers
        written = ((one.name, one.reason or "", one.written_by_kvq) for one in statuses)
        yield self._metric(_WRITTEN, ["layer", "reason"], written)
        attended = ((one.name, one.attention_reason or "", one.attended_by_kvq) for one in statuses)
        yield self._metric(_ATTENDED, ["layer", "reason"], attended)
        yield self._metric(_SOURCE, ["layer", "source"], ((x.name, x.source, 1) for x in layers))
        for field, family in _LIVE_ERROR.items():
            errors = ((one.name, getattr(one.live_error, field, None)) for one in statuses)
            yield self._metric(family, ["layer"], errors)
        for field, family in _BY_LAYER.items():
            yield self._metric(family, ["layer"], ((x.name, getattr(x, field)) for x in layers))
        for field, family in _BY_HEAD.items():
            by_head = (
                (layer.name, tensor, str(head.head), getattr(head, field))
                for layer in layers
                for tensor, heads in (("k", layer.k), ("v", layer.v))
                for head in heads
            )
            yield self._metric(family, ["layer", "tensor", "head"], by_head)

    def _metric(self, family: _Family, labels: list[str], rows: Iterable[tuple[Any, ...]]) -> Any:
        """A row is its labels' values, and then the value or None."""
        kept = [at for at, label in enumerate(labels) if label not in self._dropped_labels]
        series: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for row in rows:
            if row[-1] is not None:
                series[tuple(row[at] for at in kept)].append(row[-1])
        metric = family.kind(family.name, family.description, labels=[labels[at] for at in kept])
        for values, figures in series.items():
            metric.add_metric(values, family.over_layers(figures))
        return metric

    def _replica_metrics(self) -> Iterator[Metric]:
        status, window = self._status, self._status.recent_window
        facts = {
            "version": status.versions["kvq"],
            "engine": status.engine or "",
            "model": status.model.name or "",
            "profile_sha256": status.profile.sha256 if status.profile else "",
            "recipe": status.profile.recipe.name if status.profile else "",
            "mode": status.mode,
            "recent_tokens": str(window.tokens if window else 0),
        }
        info = GaugeMetricFamily("kvq_info", "What is running.", labels=list(facts))
        info.add_metric(list(facts.values()), 1)
        yield info
        yield CounterMetricFamily("kvq_refits", "Profiles fitted to new weights.", status.refits)
        yield GaugeMetricFamily("kvq_refit_waiting", "1 if a refit is due.", status.refit_waiting)
        if (drift := status.error_drift) is not None:
            yield GaugeMetricFamily("kvq_error_drift", "The live error over the fit's.", drift)
        if window:
            for field, (kind, name, description) in _WINDOW.items():
                yield kind(name, description, value=getattr(window, field))

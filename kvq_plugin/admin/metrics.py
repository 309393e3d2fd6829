"""A snapshot in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvq_plugin.runtime.snapshot import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each field of a snapshot, and the metric that carries it.
_BY_HEAD = {
    "scale": (GaugeMetricFamily, "kvq_scale", "The scale in force."),
    "amax": (GaugeMetricFamily, "kvq_amax", "The largest finite magnitude since start-up."),
    "headroom": (GaugeMetricFamily, "kvq_headroom", "The scale's range over kvq_amax."),
    "clipped": (CounterMetricFamily, "kvq_clipped_values", "Values beyond the scale's range."),
    "non_finite": (CounterMetricFamily, "kvq_non_finite_values", "NaN and infinite values."),
}
_BY_LAYER = {
    "tokens": (CounterMetricFamily, "kvq_tokens", "Tokens written."),
    "out_of_range": (CounterMetricFamily, "kvq_out_of_range_slots", "Slots outside the cache."),
    "q_scale": (GaugeMetricFamily, "kvq_q_scale", "The query's scale."),
    "q_clipped": (CounterMetricFamily, "kvq_q_clipped_values", "Values of shaped Q beyond range."),
}
_OF_WINDOW = {
    "requests": (GaugeMetricFamily, "kvq_window_requests", "Requests that can have a window."),
    "request_steps": (CounterMetricFamily, "kvq_request_steps", "Steps, once for each request."),
    "steps_with_window": (CounterMetricFamily, "kvq_window_steps", "Those with a recent window."),
}


def render(snapshot: Snapshot) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(snapshot))
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._status = snapshot.status
        self._layers = snapshot.scales.layers

    def collect(self) -> Iterator[Metric]:
        yield from self._status_metrics()
        for field, (kind, name, description) in _BY_LAYER.items():
            family = kind(name, description, labels=["layer"])
            for layer in self._layers:
                if (value := getattr(layer, field)) is not None:
                    family.add_metric([layer.name], value)
            yield family
        for field, (kind, name, description) in _BY_HEAD.items():
            family = kind(name, description, labels=["layer", "tensor", "head"])
            for layer in self._layers:
                for tensor, heads in (("k", layer.k), ("v", layer.v)):
                    for head in heads:
                        if (value := getattr(head, field)) is not None:
                            family.add_metric([layer.name, tensor, str(head.head)], value)
            yield family

    def _status_metrics(self) -> Iterator[Metric]:
        status = self._status
        facts = {
            "version": status.versions["kvq"],
            "engine": status.engine or "",
            "model": status.model.name or "",
            "profile_sha256": status.profile.sha256 if status.profile else "",
        }
        info = GaugeMetricFamily("kvq_info", "What is running.", labels=list(facts))
        info.add_metric(list(facts.values()), 1)
        yield info

        written = GaugeMetricFamily(
            "kvq_layer_written", "1 if kvq writes the layer's cache.", labels=["layer", "reason"]
        )
        for layer in status.layers:
            written.add_metric([layer.name, layer.reason or ""], layer.written_by_kvq)
        yield written

        attended = GaugeMetricFamily(
            "kvq_layer_attended", "1 if kvq attends in the layer.", labels=["layer", "reason"]
        )
        for layer in status.layers:
            attended.add_metric([layer.name, layer.attention_reason or ""], layer.attended_by_kvq)
        yield attended

        if window := status.recent_window:
            for field, (kind, name, description) in _OF_WINDOW.items():
                yield kind(name, description, value=getattr(window, field))

        source = GaugeMetricFamily(
            "kvq_scale_source", "Where the layer's scales come from.", labels=["layer", "source"]
        )
        for scales in self._layers:
            source.add_metric([scales.name, scales.source], 1)
        yield source

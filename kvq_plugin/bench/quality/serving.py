"""Asks an engine what really serves its cache, so that no figure goes under the wrong name."""

from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.bench.quality.caches import SETUPS, Cache
from kvq_plugin.engines.vllm import REPORT_METHOD
from kvq_plugin.profile.checkpoint_scales import read_folder
from kvq_plugin.runtime.merge import merge_reports
from kvq_plugin.runtime.snapshot import Status


class _Layer(NamedTuple):
    backend: str
    cache_dtype: str
    scales: tuple[float, float]  # of K and V


def confirm_serving(llm: Any, cache: Cache, model: str) -> tuple[str, list[str]]:
    """A description, and any warnings. Raises if the cache is not the one that was asked for."""
    setup = SETUPS[cache]
    layers: list[_Layer] = [one for found in llm.collective_rpc(_layers) for one in found]
    if setup.cache_dtype not in (dtypes := {one.cache_dtype for one in layers}):
        raise RuntimeError(f"the engine chose another cache dtype: {', '.join(sorted(dtypes))}")
    has_kvq = llm.collective_rpc(lambda worker: hasattr(worker, REPORT_METHOD))[0]
    if has_kvq != setup.uses_kvq:
        raise RuntimeError(f"kvq is {'on' if has_kvq else 'off'} in this engine")
    if cache is Cache.FP8_CALIBRATED:
        stored = read_folder(Path(model)).layers.values()
        wanted = {(float(one.k_scale), float(one.v_scale)) for one in stored}
        if not wanted <= {one.scales for one in layers}:
            raise RuntimeError("the engine did not load the calibrated scales")
    backends = " and ".join(sorted({one.backend for one in layers}))
    if not has_kvq:
        return backends, []
    description, warnings = _describe(merge_reports(llm.collective_rpc(REPORT_METHOD)).status)
    return f"{backends}, {description}", warnings


def _layers(worker: Any) -> list[_Layer]:
    modules = worker.vllm_config.compilation_config.static_forward_context.values()
    return [
        _Layer(
            one.attn_backend.get_name(),
            one.kv_cache_dtype,
            (float(one._k_scale.max()), float(one._v_scale.max())),
        )
        for one in modules
        if hasattr(one, "_k_scale")
    ]


def _describe(status: Status) -> tuple[str, list[str]]:
    layers = status.layers
    reasons = sorted({text for one in layers if (text := one.reason or one.attention_reason)})
    if status.mode == "inactive":
        raise RuntimeError(f"kvq serves no layer: {'; '.join(reasons)}")
    parts = [
        f"kvq in mode {status.mode}",
        f"the {status.profile.recipe.name} profile" if status.profile else "no profile",
        f"kvq's attention in {sum(one.attended_by_kvq for one in layers)} of {len(layers)} layers",
    ]
    if (window := status.recent_window) and window.share is not None:
        parts.append(f"a window of {window.tokens} tokens in {window.share:.1%} of steps")
    return ", ".join(parts), status.warnings + reasons

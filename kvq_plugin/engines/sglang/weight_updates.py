"""Probes the profile after SGLang's weight updates. Each hook takes the stock method first."""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from sglang.srt.runtime_context import get_parallel

from kvq_plugin.engines.sglang import worker
from kvq_plugin.engines.weight_updates import probe_update

_is_probe_due = False


def update(stock: Callable[[Any, Any], Any], updater: Any, recv_req: Any) -> Any:
    """Even one that fails may have changed the weights."""
    global _is_probe_due
    reply, _is_probe_due = stock(updater, recv_req), True
    return _probe_if_awake(updater, reply)


def resume(stock: Callable[[Any, Any], Any], updater: Any, recv_req: Any) -> Any:
    return _probe_if_awake(updater, stock(updater, recv_req))


def admit(
    stock: Callable[..., Any], scheduler: Any, recv_req: Any, *, mm_input_error: str | None = None
) -> Any:
    """SGLang ends a request that has such an error with status 500 and its text."""
    harm = worker.runtime and worker.runtime.harm
    return stock(scheduler, recv_req, mm_input_error=f"kvq: {harm}" if harm else mm_input_error)


def _probe_if_awake(updater: Any, reply: Any) -> Any:
    global _is_probe_due
    runtime, runner = worker.runtime, updater.tp_worker.model_runner
    if not (_is_probe_due and runtime) or updater.offload_tags:
        return reply
    _is_probe_due = False
    live = functools.partial(
        resolve_name(f"{__package__}.live:SglangModel"), runner, updater.scheduler.tree_cache
    )
    updater.scheduler.wait_for_launched_forward()
    probe_update(runtime, live, functools.partial(_probe_unsupported_reason, runner))
    if runtime.harm and getattr(reply, "success", False):
        reply.success = False
        reply.message = f"The weights were loaded, but kvq refuses requests: {runtime.harm}."
    return reply


def _probe_unsupported_reason(runner: Any) -> str | None:
    from kvq_plugin.engines.sglang import modes

    if get_parallel().pp_size > 1 or get_parallel().attn_dp_size > 1:
        return "pipeline stages and data-parallel attention ranks are not updated together"
    return modes.fit_unsupported_reason(runner)

"""Follows SGLang's weight updates. Each hook takes the stock method first.

Every rank's scheduler gets the same requests in the same order, so all decide alike.
"""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

from kvq_plugin.engines.refit import Need, Refitter
from kvq_plugin.engines.sglang import worker
from kvq_plugin.engines.weight_updates import probe_update

_is_probe_due = False
_refitter: Refitter | None = None


def update(stock: Callable[[Any, Any], Any], updater: Any, recv_req: Any) -> Any:
    """Even one that fails may have changed the weights."""
    global _is_probe_due
    _is_probe_due = True
    return _probe_if_awake(updater, stock(updater, recv_req))


def resume(stock: Callable[[Any, Any], Any], updater: Any, recv_req: Any) -> Any:
    return _probe_if_awake(updater, stock(updater, recv_req))


def flush(stock: Callable[..., bool], scheduler: Any, *args: Any, **options: Any) -> bool:
    if is_flushed := stock(scheduler, *args, **options):
        worker.has_run_since_flush = False
        _refit_if_empty(scheduler)
    return is_flushed


def admit(
    stock: Callable[..., Any], scheduler: Any, recv_req: Any, *, mm_input_error: str | None = None
) -> Any:
    """SGLang ends a request that has such an error with status 500 and its text."""
    _refit_if_empty(scheduler)
    harm = worker.runtime and worker.runtime.harm
    return stock(scheduler, recv_req, mm_input_error=f"kvq: {harm}" if harm else mm_input_error)


def _probe_if_awake(updater: Any, reply: Any) -> Any:
    from kvq_plugin.engines.sglang import modes

    global _is_probe_due, _refitter
    runtime, runner, scheduler = worker.runtime, updater.tp_worker.model_runner, updater.scheduler
    if not (_is_probe_due and runtime) or updater.offload_tags:
        return reply
    _is_probe_due, had_run = False, worker.has_run_since_flush
    live = functools.partial(
        resolve_name(f"{__package__}.live:SglangModel"), runner, scheduler.tree_cache
    )
    scheduler.wait_for_launched_forward()
    unsupported = modes.refit_unsupported_reason(runner)
    if runtime.may_refit:
        _refitter = Refitter(runtime, live, unsupported)
        _refitter.probe()
        worker.has_run_since_flush = had_run  # The probe leaves nothing in the cache.
        _refit_if_empty(scheduler)
        # Ranks that are not updated together would not retract the same requests.
        if _refitter.need is Need.NOW and not unsupported:
            _retract_and_flush(scheduler)
    else:
        probe_update(runtime, live, lambda: unsupported)
    if runtime.harm and getattr(reply, "success", False):
        reply.success = False
        reply.message = f"The weights were loaded, but kvq refuses requests: {runtime.harm}."
    return reply


def _refit_if_empty(scheduler: Any) -> None:
    if not (_refitter and _refitter.need) or _is_probe_due or scheduler.weight_updater.offload_tags:
        return
    keeps_prefixes = worker.has_run_since_flush and not scheduler.tree_cache.disable
    if not keeps_prefixes and scheduler.is_fully_idle(ignore_waiting=scheduler.pause_state.paused):
        _refitter.refit()


def _retract_and_flush(scheduler: Any) -> None:
    """The requests go on afterwards, from a new prefill."""
    was_paused = scheduler.pause_state.paused
    scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
    scheduler.flush_cache()
    if not was_paused:
        scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))

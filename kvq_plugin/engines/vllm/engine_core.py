"""Decides when a vLLM engine's workers refit. Only its scheduler knows what the cache holds."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kvq_plugin.engines.refit import Need
from kvq_plugin.engines.settings import fits_own_profile
from kvq_plugin.engines.vllm import NEED_METHOD, PROBE_METHOD, REFIT_METHOD, REPORT_METHOD, patches
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES

_UPDATES = ("reload_weights", "finish_weight_update")


@functools.cache
def install_hooks() -> None:
    if patches.problem(patches.REFITS, None):
        return  # Each worker finds that too, and reports it.
    patches.after(None, f"{patches.CORE}.collective_rpc", _after_call)
    for name in ("wake_up", "reset_prefix_cache"):
        patches.after(None, f"{patches.CORE}.{name}", lambda core, *_, **__: _look_again(core))
    for name in ("step", "step_with_batch_queue"):
        patches.around(None, f"{patches.CORE}.{name}", _step)


def _after_call(core: Any, method: object, *_: Any, **__: Any) -> None:
    """A trainer may write the weights in many calls of its own, so those wait for the next step."""
    if method != REPORT_METHOD:
        _look_again(core, at_once=method in _UPDATES)


def _look_again(core: Any, *, at_once: bool = True) -> None:
    if fits_own_profile() and core.vllm_config.cache_config.cache_dtype in CACHE_DTYPES:
        core.kvq_need = None  # not known
        if at_once and not core.batch_queue:
            _follow_weights(core)


def _step(stock: Callable[[Any], Any], core: Any) -> Any:
    need, scheduler = getattr(core, "kvq_need", Need.NONE), core.scheduler
    if need is Need.NONE or (need is Need.WHEN_EMPTY and not _is_empty(scheduler)):
        return stock(core)
    if not core.batch_queue:
        _follow_weights(core)
        return stock(core)
    # A step in flight must end first, and no other may start.
    state = scheduler.pause_state
    scheduler.set_pause_state(type(state).PAUSED_ALL)
    try:
        return stock(core)
    finally:
        scheduler.set_pause_state(state)


def _follow_weights(core: Any) -> None:
    call, scheduler = core.model_executor.collective_rpc, core.scheduler
    if None in (answers := call(NEED_METHOD)):
        return  # The workers are asleep, or in the middle of an update.
    has_changed = any(changed for changed, _ in answers)
    need = Need(max(call(PROBE_METHOD) if has_changed else [own for _, own in answers]))
    if need is Need.NOW:
        with suppress(RuntimeError):  # Blocks that a paused stream holds cannot be freed.
            scheduler.reset_prefix_cache(reset_running_requests=True)
    if need and _is_empty(scheduler) and scheduler.reset_connector_cache():
        call(REFIT_METHOD)
        need = Need.NONE
    core.kvq_need = min(need, Need.WHEN_EMPTY)


def _is_empty(scheduler: Any) -> bool:
    pool = scheduler.kv_cache_manager.block_pool
    return not (scheduler.running or pool.get_usage() or len(pool.cached_block_hash_to_block))

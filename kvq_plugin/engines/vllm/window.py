"""Ties the recent window to vLLM's sizing of its cache, and to the life of its requests."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvq_plugin.engines.vllm.patches import after, around
from kvq_plugin.runtime.announcement import announce_window
from kvq_plugin.runtime.worker import WorkerRuntime


def follow(worker: Any, runtime: WorkerRuntime) -> None:
    """Once the model is loaded. The runtime loses its attention if the self-test fails."""

    def leave_room(measure: Callable[..., int], *args: Any, **options: Any) -> int:
        available = measure(*args, **options)
        return int(available - (runtime.attention.reserve(available) if runtime.attention else 0))

    def allocate(kv_cache_config: Any, *_: Any, **__: Any) -> None:
        if not (memory := runtime.attention):
            return
        # Each entry states the size of the one allocation. A block override can make that smaller.
        sizes = [tensor.size for tensor in kv_cache_config.kv_cache_tensors]
        pool = partial(worker._maybe_get_memory_pool_context, tag="kv_cache")
        memory.allocate_windows(max(sizes, default=0), pool)
        runtime.state.recent_window = memory.state()
        announce_window(runtime.state, runtime.logger)

    def release(req_id: str, *_: Any, **__: Any) -> None:
        if runtime.attention:
            runtime.attention.leases.release(req_id)

    def lease(input_batch: Any, *_: Any, **__: Any) -> None:
        if runtime.attention:
            runtime.attention.leases.assign(input_batch.req_ids)

    def clear(*_: Any, **__: Any) -> None:
        if runtime.attention:
            runtime.attention.clear_windows()

    around(worker, "worker.determine_available_memory", leave_room)
    after(worker, "worker.initialize_from_config", allocate)
    after(worker, "worker.wake_up", clear)
    after(worker, "worker.model_runner.req_states.add_request", release)
    after(worker, "worker.model_runner.req_states.remove_request", release)
    # A dummy step skips this. All its slots are padding, so it empties the last batch's windows.
    after(worker, "worker.model_runner.prepare_attn", lease)

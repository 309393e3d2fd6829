"""Ties the recent window to vLLM's sizing of its cache, and to the life of its requests."""

import functools
from typing import Any

from kvq_plugin.engines.vllm.hooks import after
from kvq_plugin.runtime.announcement import announce_window
from kvq_plugin.runtime.worker import WorkerRuntime


def follow(worker: Any, runtime: WorkerRuntime) -> None:
    """Once the model is loaded. The runtime loses its readers if their self-test fails."""
    measure, runner = worker.determine_available_memory, worker.model_runner
    available = []

    @functools.wraps(measure)
    def leave_room(*args: Any, **options: Any) -> int:
        available.append(measure(*args, **options))
        windows = runtime.readers.window_bytes(available[-1]) if runtime.readers else 0
        return int(available[-1] - windows)

    def allocate(kv_cache_config: Any, *_: Any, **__: Any) -> None:
        if not (readers := runtime.readers):
            return
        # Each entry states the size of the one allocation. A block override can make that smaller.
        sizes = [tensor.size for tensor in kv_cache_config.kv_cache_tensors]
        pool = worker._maybe_get_memory_pool_context(tag="kv_cache")
        readers.allocate_windows(max(sizes, default=0), pool, available[-1] if available else None)
        runtime.state.recent_window = readers.state()
        announce_window(runtime.state, runtime.logger)

    def release(req_id: str, *_: Any, **__: Any) -> None:
        if runtime.readers:
            runtime.readers.leases.release(req_id)

    def lease(input_batch: Any, *_: Any, **__: Any) -> None:
        if runtime.readers:
            runtime.readers.leases.assign(input_batch.req_ids)

    def forget(*_: Any, **__: Any) -> None:
        if runtime.readers:
            runtime.readers.forget()

    worker.determine_available_memory = leave_room
    after(worker, "initialize_from_config", allocate)
    after(worker, "wake_up", forget)
    after(runner.req_states, "add_request", release)
    after(runner.req_states, "remove_request", release)
    # A dummy step skips this. All its slots are padding, so it empties the last batch's windows.
    after(runner, "prepare_attn", lease)

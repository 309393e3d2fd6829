"""Ties the recent window to vLLM's sizing of its cache, and to the life of its requests."""

import functools
from typing import Any

from kvq_plugin.engines.vllm.hooks import after
from kvq_plugin.engines.vllm.writer import logger
from kvq_plugin.runtime.announcement import announce_window
from kvq_plugin.runtime.readers import Readers
from kvq_plugin.runtime.worker_report import WorkerState


def follow(worker: Any, readers: Readers, state: WorkerState) -> None:
    """Once the model is loaded."""
    measure, runner = worker.determine_available_memory, worker.model_runner
    available = []

    @functools.wraps(measure)
    def leave_room() -> int:
        available.append(measure())
        return int(available[-1] - readers.window_bytes(available[-1]))

    def allocate(kv_cache_config: Any) -> None:
        # Each entry states the size of the one allocation. A block override can make that smaller.
        sizes = [tensor.size for tensor in kv_cache_config.kv_cache_tensors]
        pool = worker._maybe_get_memory_pool_context(tag="kv_cache")
        readers.allocate_windows(max(sizes, default=0), pool, available[-1] if available else None)
        state.recent_window = readers.state()
        announce_window(state, logger)

    def release(req_id: str, *_: Any, **__: Any) -> None:
        readers.leases.release(req_id)

    worker.determine_available_memory = leave_room
    after(worker, "initialize_from_config", allocate)
    after(worker, "wake_up", lambda *_, **__: readers.forget())
    after(runner.req_states, "add_request", release)
    after(runner.req_states, "remove_request", release)
    # A dummy step skips this. All its slots are padding, so it touches no window.
    after(runner, "prepare_attn", lambda input_batch: readers.leases.assign(input_batch.req_ids))

"""Ties the recent window to SGLang's sizing of its cache, and to the life of its requests."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_parallel, get_schedule

from kvq_plugin.engines.live.ranks import gather
from kvq_plugin.engines.sglang import hooks, kvq4, limits
from kvq_plugin.engines.startup import require_profile_for_kvq4
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.runtime.announcement import announce_window
from kvq_plugin.runtime.plan import stock_attention
from kvq_plugin.runtime.readers import Readers, window_bytes, window_rows, workspace_bytes
from kvq_plugin.runtime.worker_report import WorkerState

_budget: int | None = None
_kvq4_rows: int | None = None

# A request, its row of SGLang's table, and how often that row has been given out. After a
# retraction it has another. Each step makes one a request, and a NamedTuple takes thrice as long.
_Tenancy = tuple[Any, int, int]


def leave_room(stock: Callable[[Any, int], int], sizer: Any, pre_model_load_memory: int) -> int:
    """SGLang sizes its cache before it has a pool or a backend, so the layers are forecast."""
    global _budget, _kvq4_rows
    available = stock(sizer, pre_model_load_memory)
    if sizer.is_draft_worker or sizer.kv_cache_dtype not in FORMATS or hooks.problem(hooks.WRITE):
        return available
    from kvq_plugin.engines.sglang import survey  # It needs all that the hooks have confirmed.

    if is_kvq4 := kvq4.is_used(sizer):
        require_profile_for_kvq4()
    default = limits.MOST_KVQ4_REQUESTS if is_kvq4 else limits.MOST_REQUESTS
    requests = get_schedule().max_running_requests or default
    worker = survey.worker_facts(sizer, requests)
    layers = [one for one in survey.expected_layers(sizer) if not stock_attention(worker, one)]
    if not layers:
        return available
    _budget = available - workspace_bytes(worker, layers)
    _kvq4_rows = (window_rows(worker, layers, _budget) or requests) if is_kvq4 else None
    return _budget - window_bytes(worker, layers, _budget)


def limit_requests(stock: Callable[[Any, int], int], sizer: Any, token_capacity: int) -> int:
    """Under kvq4, no more requests run than there are windows. Every rank must agree on that."""
    most = stock(sizer, token_capacity)
    if not kvq4.is_used(sizer) or get_schedule().max_running_requests:
        return most
    return min(most, *gather(get_parallel().world_group, _kvq4_rows or most))


def follow(runner: Any, readers: Readers, state: WorkerState) -> Callable[[Any], None]:
    """Once the cache is allocated. Returns what leases the windows before a step is run."""
    # Where the cache is sized again after capture, its size here is only an upper bound.
    cache_bytes = int(runner.token_to_kv_pool.mem_usage * 2**30)
    pool = runner.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE)
    readers.allocate_windows(cache_bytes, pool, _budget)
    state.recent_window = readers.state()
    announce_window(state, hooks.logger)

    generations = memoryview(runner.req_to_token_pool.req_generation.numpy())
    describe = ForwardBatch.init_new.__func__

    def tenancy(request: Any) -> _Tenancy | None:
        # Beam search swaps the histories of its rows.
        if request.beam_group is not None or (row := request.kv.req_pool_idx) is None:
            return None
        return request, row, generations[row]

    @functools.wraps(describe)
    def with_requests(cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
        step = describe(cls, batch, *args, **kwargs)
        step.kvq_requests = batch.reqs
        return step

    # Here, and not above, because SGLang may describe a step on another stream than it runs it on.
    def lease(forward_batch: Any) -> None:
        requests = [tenancy(one) for one in getattr(forward_batch, "kvq_requests", ())]
        requests += [None] * (forward_batch.batch_size - len(requests))
        readers.leases.assign(requests, has_ended=lambda held: tenancy(held[0]) != held)

    ForwardBatch.init_new = classmethod(with_requests)
    return lease

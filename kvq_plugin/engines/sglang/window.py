"""Ties the recent window to SGLang's sizing of its cache, and to the life of its requests."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.runtime_context import get_parallel, get_schedule

from kvq_plugin.engines.live.ranks import gather
from kvq_plugin.engines.sglang import formats, patches
from kvq_plugin.engines.startup import require_profile_for
from kvq_plugin.runtime.announcement import announce_window
from kvq_plugin.runtime.attention.memory import AttentionMemory, workspace_bytes
from kvq_plugin.runtime.attention.window_size import WindowSize, needs_windows, window_size
from kvq_plugin.runtime.plan import attention_fallback_reason
from kvq_plugin.runtime.worker_report import WorkerState

_MOST_REQUESTS = 4096  # that SGLang chooses by itself, once it has sized the cache
_MOST_WINDOWS = 1024  # where each request needs one, unless the user chooses

_reserved: WindowSize | None = None
_needed_rows: int | None = None  # where the format needs a window for every request

# A request, its row of SGLang's table, and how often that row has been given out. After a
# retraction it has another. Each step makes one a request, and a NamedTuple takes thrice as long.
_Tenancy = tuple[Any, int, int]


def leave_room(stock: Callable[[Any, int], int], sizer: Any, pre_model_load_memory: int) -> int:
    """SGLang sizes its cache before it has a pool or a backend, so the layers are forecast."""
    global _reserved, _needed_rows
    available = stock(sizer, pre_model_load_memory)
    format = formats.format_of(sizer)
    if sizer.is_draft_worker or format is None or patches.problem(patches.WRITE):
        return available
    from kvq_plugin.engines.sglang import survey  # It needs all that the hooks have confirmed.

    require_profile_for(format)
    default = _MOST_WINDOWS if format.needs_window else _MOST_REQUESTS
    requests = get_schedule().max_running_requests or default
    worker = survey.worker_facts(sizer, requests)
    layers = [
        one for one in survey.expected_layers(sizer) if not attention_fallback_reason(worker, one)
    ]
    if not layers:
        return available
    budget = available - workspace_bytes(worker, layers)
    _reserved = window_size(worker, layers, budget)
    _needed_rows = (_reserved.rows or requests) if needs_windows(layers) else None
    return budget - _reserved.bytes_in(layers)


def limit_requests(stock: Callable[[Any, int], int], sizer: Any, token_capacity: int) -> int:
    """Where each needs a window, no more requests run than that. Every rank must agree."""
    most = stock(sizer, token_capacity)
    format = formats.format_of(sizer)
    if not (format and format.needs_window) or get_schedule().max_running_requests:
        return most
    return min(most, *gather(get_parallel().world_group, _needed_rows or most))


def name_requests(stock: Callable[..., Any], cls: type, batch: Any, *args: Any, **kw: Any) -> Any:
    step = stock(cls, batch, *args, **kw)
    step.kvq_requests = batch.reqs
    return step


def follow(runner: Any, memory: AttentionMemory, state: WorkerState) -> Callable[[Any], None]:
    """Once the cache is allocated. Returns what leases the windows before a step is run."""
    # Where the cache is sized again after capture, its size here is only an upper bound.
    cache_bytes = int(runner.token_to_kv_pool.mem_usage * 2**30)
    pool = partial(runner.memory_saver_adapter.region, GPU_MEMORY_TYPE_KV_CACHE)
    memory.allocate_windows(cache_bytes, pool, _reserved)
    state.recent_window = memory.state()
    announce_window(state, patches.logger)

    generations = memoryview(runner.req_to_token_pool.req_generation.numpy())

    def tenancy(request: Any) -> _Tenancy | None:
        # Beam search swaps the histories of its rows.
        if request.beam_group is not None or (row := request.kv.req_pool_idx) is None:
            return None
        return request, row, generations[row]

    # Not as the step is described, because SGLang may do that on another stream than it runs it on.
    def lease(forward_batch: Any) -> None:
        requests = [tenancy(one) for one in getattr(forward_batch, "kvq_requests", ())]
        requests += [None] * (forward_batch.batch_size - len(requests))
        memory.leases.assign(requests, has_ended=lambda held: tenancy(held[0]) != held)

    return lease

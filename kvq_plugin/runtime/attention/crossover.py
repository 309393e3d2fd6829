"""Times the two ways to read an FP8 cache on this card, and finds where the joined one wins.

Each time is of all of a layer's launches, since the joined way also has to round Q.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import K, V
from kvq_plugin.ops.attention.prefill_plan import LongPrefix
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.runtime.facts import WorkerFacts

_CONTEXT = 4096  # A captured graph serves every length, so only its batch size can choose.
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CACHE_BYTES = 2**28  # several times any card's L2
_LAUNCHES, _REPLAYS = 4, 3
_MARGIN = 0.98  # The joined way is the less accurate, so it must win by more than noise.


class Choice(NamedTuple):
    joined_from: int | None  # the fewest decoded requests for which it is used
    reason: str
    long_prefix: LongPrefix | None = None  # for which prefill uses it


class _Timing(NamedTuple):
    requests: int
    own: float
    joined: float


def measure(
    worker: WorkerFacts,
    query: Tensor,
    cache: PagedCache,
    softmax: Softmax,
    layer: LayerAttention,
    kernels: EngineKernels,
) -> Choice:
    """On random codes. `query` and `cache` are a layer's, and give only their shapes."""
    context = min(_CONTEXT, worker.max_model_len)
    batches = sorted({min(one, worker.max_requests) for one in _BATCHES}, reverse=True)
    with torch.random.fork_rng([query.device]):  # An engine has seeded it.
        shared = (worker, context, query, _random_like(cache), softmax, layer, kernels)
        timings = map(functools.partial(_time, *shared), batches)
        largest = next(timings)
        wins = [largest, *takewhile(_is_win, timings)] if _is_win(largest) else []
    return Choice(
        wins[-1].requests if wins else None,
        f"for {largest.requests} requests of {context} tokens, kvq's kernel took "
        f"{largest.own:.0f} µs and the joined one {largest.joined:.0f} µs",
    )


def _is_win(timing: _Timing) -> bool:
    return timing.joined < _MARGIN * timing.own


def _random_like(cache: PagedCache) -> PagedCache:
    (heads, key_size), (_, value_size) = cache.head_shape(K), cache.head_shape(V)
    page = (cache.page_size, heads, key_size + (0 if cache.is_latent else value_size))
    pages = _CACHE_BYTES // (page[0] * page[1] * page[2])
    below_four = 0x48
    codes = torch.randint(below_four, (pages, *page), dtype=torch.uint8, device=cache.key.device)
    key, value = codes.view(cache.format.dtype).tensor_split([key_size], dim=-1)
    return cache._replace(key=key, value=key[..., :value_size] if cache.is_latent else value)


def _time(
    worker: WorkerFacts,
    context: int,
    like: Tensor,
    cache: PagedCache,
    softmax: Softmax,
    layer: LayerAttention,
    kernels: EngineKernels,
    requests: int,
) -> _Timing:
    tokens, device = worker.decode_tokens, like.device
    query = like.new_empty(requests * tokens, *like.shape[1:]).normal_()
    key, value = (like.new_empty(len(query), *cache.head_shape(side)).normal_() for side in (K, V))
    output = query.new_empty(*query.shape[:2], value.shape[-1])
    shape = (_LAUNCHES, requests, -(-context // cache.page_size))
    tables = torch.empty(shape, dtype=torch.int32, device=device).random_(len(cache.key))
    lengths = tables.new_full((requests,), context)
    starts = torch.arange(requests + 1, dtype=torch.int32, device=device) * tokens
    slots = torch.arange(len(query), device=device)
    steps = [
        Batch(
            block_table=table,
            seq_lens=lengths,
            query_starts=starts,
            slots=slots,
            query_tokens=tokens,
            decodes=range(requests),
            decode_tokens=tokens,
        )
        for table in tables
    ]
    entry = WindowShape(cache.format, key.shape[1], key.shape[2], cache.is_latent)
    window = RecentWindow.random(1, lengths, worker.recent_tokens, entry)[0]
    leases = lengths.new_tensor([(row, 1) for row in range(requests)])

    def launches(joined_from: int | None) -> None:
        copy = replace(layer, stats=None, window=window, leases=leases, joined_from=joined_from)
        for step in steps:
            copy.forward(query, key, value, output, cache, softmax, step, kernels)

    own, joined = (_microseconds(functools.partial(launches, one)) for one in (None, 1))
    return _Timing(requests, own, joined)


def _microseconds(launches: Callable[[], None]) -> float:
    """Of one, in a graph, as an engine decodes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    launches()  # A kernel may be compiled now.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    times = []
    for _ in range(_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(1000 * min(times) / _LAUNCHES)

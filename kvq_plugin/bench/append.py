"""The quantising append, against quantising in torch and then calling FlashInfer's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.bench.results import FLASHINFER, KVQ, Measurement
from kvq_plugin.bench.timing import SMALL_ROWS, time_calls
from kvq_plugin.bench.write import BLOCK_SIZE, TOKENS, WriteCase
from kvq_plugin.ops.cache.paged_append import append_paged_kv_cache

HEADS, HEAD_SIZE = 8, 128
SUITE = "FlashInfer append"


def measure() -> Iterator[Measurement]:
    return (_measure_case(tokens) for tokens in TOKENS)


def _measure_case(tokens: int) -> Measurement:
    import flashinfer

    case = WriteCase(HEADS, HEAD_SIZE, tokens)
    cache = tuple(half.view(-1, BLOCK_SIZE, HEADS, HEAD_SIZE) for half in case.apart)
    tables = [_page_table(slots) for slots in case.slots]
    k_scale, v_scale = (scale.reshape(()) for scale in case.scales)

    def arguments(index: int) -> tuple[Any, ...]:
        return (*tables[index][:2], cache, *tables[index][2:])

    def ours(index: int) -> None:
        rows = (case.keys[index], case.values[index])
        append_paged_kv_cache(*rows, *arguments(index), k_scale=k_scale, v_scale=v_scale)

    def theirs(index: int) -> None:
        key = (case.keys[index] / k_scale).to(torch.float8_e4m3fn)
        value = (case.values[index] / v_scale).to(torch.float8_e4m3fn)
        flashinfer.append_paged_kv_cache(key, value, *arguments(index))

    timings = time_calls({KVQ: ours, FLASHINFER: theirs}, sets=case.sets, rows=tokens)
    return Measurement(SUITE, f"{HEADS}x{HEAD_SIZE}", tokens, case.bytes_moved, timings)


def _page_table(slots: Tensor) -> list[Tensor]:
    """Leads to these slots: a sequence for each token when decoding, and only one in a prefill."""
    tokens = torch.arange(len(slots), device=slots.device)
    if len(slots) <= SMALL_ROWS:
        sequences, positions, pages = tokens, slots % BLOCK_SIZE, slots // BLOCK_SIZE
        starts, last_page = torch.arange(len(slots) + 1, device=slots.device), positions + 1
    else:
        sequences, positions, pages = tokens * 0, tokens, slots[::BLOCK_SIZE] // BLOCK_SIZE
        starts, last_page = slots.new_tensor([0, len(pages)]), slots.new_tensor([BLOCK_SIZE])
    return [column.int() for column in (sequences, positions, pages, starts, last_page)]

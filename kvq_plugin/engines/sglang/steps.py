"""Describes each of SGLang's steps to kvq's attention, from the step itself and no backend."""

from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from typing import Any

import torch
from sglang.kernels.ops.attention import trtllm_mha_page_table
from sglang.srt.layers.attention.base_attn_backend import SharedReadEnds, resolve_window_kv_pool
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

from kvq_plugin.engines.sglang import trees
from kvq_plugin.engines.sglang.writer import PADDING_SLOT
from kvq_plugin.ops.attention.prefill_plan import on_device
from kvq_plugin.runtime.attention.batch import SHORT_CHUNK, Batch, chunks_of, is_decodable


class Steps:
    """Of the served model. A step is described once, for all of its layers."""

    def __init__(self, runner: Any, drafts: trees.DraftTrees | None) -> None:
        self._runner, self.drafts = runner, drafts
        self._sliding_pool = resolve_window_kv_pool(runner)
        self._requests: Sequence[Any] = ()
        self._batches: list[Batch] = []  # for the full pool, and for any sliding one
        self._served: set[Any] = set()

    def begin(self, step: Any) -> None:
        """Before each step, whether a graph runs it or not."""
        self._requests, self._batches = getattr(step, "kvq_requests", ()), []
        if self.drafts:
            self.drafts.begin(step)

    def batch_for(self, layer: Any, step: Any, *, has_images: bool) -> Batch:
        # A warm-up does not say that it begins, but then a layer comes again.
        if not self._batches or layer in self._served:
            self.describe(step, has_images=has_images)
        self._served.add(layer)
        router = self._runner.token_to_kv_pool.layer_router
        is_sliding = self._sliding_pool and router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        return self._batches[bool(is_sliding)]

    def describe(self, step: Any, *, has_images: bool = False) -> None:
        self._batches, self._served = [], set()
        is_uniform = step.forward_mode.is_decode() or step.forward_mode.is_target_verify()
        fields = self._decode(step) if is_uniform else self._prefill(step, has_images=has_images)
        longest = None if is_uniform else max(_lengths(step))
        slots = [step.out_cache_loc]
        if self._sliding_pool:
            slots.append(self._runner.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots[0]))
        tables = self._page_tables(step, fields["seq_lens"], longest)
        self._batches = [
            Batch(block_table=table, slots=own.long(), padding_slot=PADDING_SLOT, **fields)
            for table, own in zip(tables, slots, strict=True)
        ]

    def _decode(self, step: Any) -> dict[str, Any]:
        """A step that verifies leaves its drafts out of the lengths."""
        count, is_verifying = len(step.seq_lens), step.forward_mode.is_target_verify()
        tokens = step.spec_info.draft_token_num if is_verifying else 1
        lengths = step.seq_lens.int()
        starts = torch.arange(
            0, count * tokens + 1, tokens, dtype=torch.int32, device=lengths.device
        )
        ancestors = self.drafts.ancestors if self.drafts and is_verifying else None
        return {
            "seq_lens": lengths + tokens if is_verifying else lengths,
            "query_starts": starts,
            "query_tokens": tokens,
            "decodes": range(count),
            "decode_tokens": tokens,
            "ancestors": None if ancestors is None else ancestors[: len(step.out_cache_loc)],
        }

    def _prefill(self, step: Any, *, has_images: bool) -> dict[str, Any]:
        """A mixed batch has its decodes last."""
        starts = list(accumulate(step.extend_seq_lens_cpu, initial=0))
        images = dict(enumerate(map(_images, self._requests))) if has_images else {}
        chunks = chunks_of(starts, _lengths(step), images)
        short = list(takewhile(lambda one: is_decodable(one, SHORT_CHUNK), reversed(chunks)))
        prefills = len(chunks) - len(short)
        return {
            "seq_lens": step.seq_lens[: len(chunks)].int(),
            "query_starts": on_device(step.seq_lens.device, starts)[0],
            "query_tokens": max([1, *step.extend_seq_lens_cpu]),
            "decodes": range(prefills, len(chunks)),
            "decode_tokens": max([1, *(one.tokens for one in short)]),
            "chunks": [one for one in chunks[:prefills] if one.tokens],
        }

    def _page_tables(self, step: Any, lengths: Tensor, longest: int | None) -> list[Tensor]:
        """Copies, since SGLang's scheduler may rewrite its table while the step runs."""
        slots, page_size = self._runner.req_to_token_pool.req_to_token, self._runner.page_size
        pages = -(-(longest or slots.shape[1]) // page_size)
        full, *sliding = lengths.new_empty(1 + bool(self._sliding_pool), len(lengths), pages)
        if sliding:
            sliding.append(self._sliding_pool.full_to_swa_index_mapping)
        trtllm_mha_page_table.build_trtllm_mha_page_table(
            slots, step.req_pool_indices, lengths, full, page_size, *sliding
        )
        return [full, *sliding[:1]]


current: Steps | None = None  # while kvq's attention serves


def describe_in_graph(stock: Callable[..., None], runner: Any, backend: Any, step: Any) -> None:
    if current and not runner.model_runner.is_draft_worker:
        current.describe(step)
    stock(runner, backend, step)


def read_until_the_end(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A prefill's first layer reads the scheduler's table."""
    return SharedReadEnds.UNKNOWN if current else stock(*args, **options)


def keep_accepted(
    stock: Callable[..., None], batch: Any, accept_index: Tensor, *args: Any, **options: Any
) -> None:
    stock(batch, accept_index, *args, **options)
    if current and current.drafts:
        current.drafts.keep(accept_index)


def _lengths(step: Any) -> list[int]:
    pairs = zip(step.extend_prefix_lens_cpu, step.extend_seq_lens_cpu, strict=True)
    return [context + tokens for context, tokens in pairs]


def _images(request: Any) -> list[range]:
    items = request.multimodal_inputs.mm_items if request.multimodal_inputs else ()
    return [
        range(first, last + 1) for one in items if one.is_image() for first, last in one.offsets
    ]

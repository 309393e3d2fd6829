"""What the attention ops compute. These loop over the batch on the host."""

import torch
from torch import Tensor

from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.rounding import narrow, quotient
from kvq_plugin.ops.attention.offset_channels import NEIGHBOURS, keep_offsets_rounded
from kvq_plugin.ops.cache import kvq4 as kvq4_cache

_HALF_MAX = torch.finfo(torch.float16).max
_ONE = torch.ones(())


def decode_attention(
    query: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    query_tokens: int,
    softmax_scale: float,
    sliding_window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    recent: Tensor | None,
    recent_spans: Tensor | None,
    steps: Tensor | None = None,
    recent_steps: Tensor | None = None,
) -> None:
    batch = len(seq_lens)
    starts = (
        range(0, len(query) + 1, query_tokens) if query_starts is None else query_starts.tolist()
    )
    spans = [(-1, 0)] * batch if recent_spans is None else recent_spans.tolist()
    results = []
    for index, (length, (row, recent_start)) in enumerate(
        zip(seq_lens.tolist(), spans, strict=True)
    ):
        if length < 0:
            raise IndexError(f"seq_lens holds {length}")
        pages = block_table[index]
        rows = slice(starts[index], starts[index + 1])
        own_positions = torch.arange(length - len(query[rows]), length, device=query.device)
        first = max(length - len(own_positions) + 1 - sliding_window, 0) if sliding_window else 0
        positions = _positions(first, length, key_cache, pages)
        sides = []
        for side, (cache, scale) in enumerate(((key_cache, k_scale), (value_cache, v_scale))):
            values = read_cached(cache, steps, side, pages, positions, scale, torch.float32)
            if recent is not None and row >= 0:
                is_recent = positions >= max(recent_start, length - recent.shape[2])
                found = _recent(recent, recent_steps, row, side, positions[is_recent], scale)
                values[is_recent] = found[..., : values.shape[-1]]
            sides.append(values)
        distance = own_positions[:, None] - positions
        is_seen = (distance >= 0) & (distance < (sliding_window or length))
        scaled = query[rows].float() * softmax_scale
        results.append(
            (rows, masked_attention(scaled, sides[0], sides[1], is_seen, softcap, sinks))
        )
    for rows, result in results:
        output[rows] = result


def write_recent(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slots: Tensor,
    skip_slot: int,
    query_starts: Tensor,
    seq_lens: Tensor,
    query_tokens: int,
    leases: Tensor,
    recent: Tensor,
    contents: Tensor,
    recent_spans: Tensor,
    steps: Tensor | None = None,
    recent_steps: Tensor | None = None,
    has_feedback: Tensor | None = None,
) -> None:
    starts, window = query_starts.tolist(), recent.shape[2]
    recent_spans.copy_(torch.tensor([-1, 0]))
    for index, (length, (row, ticket)) in enumerate(
        zip(seq_lens.tolist(), leases.tolist(), strict=True)
    ):
        count, end = starts[index + 1] - starts[index], starts[index + 1]
        fits = 0 < count <= min(length, query_tokens) and end <= min(len(key), len(slots))
        if not 0 <= row < len(recent):
            continue
        if not (fits and 0 <= slots[end - 1] != skip_slot):
            contents[row] = 0  # It may have entries that the cache no longer has.
            continue
        kept = min(count, window)
        entries = torch.arange(length - kept, length, device=key.device) % window
        for side, (rows, scale) in enumerate(((key, k_scale), (value, v_scale))):
            new = rows[end - kept : end]
            if recent_steps is None:
                scaled = quotient(new, scale.reshape(-1, 1))
                if side == kvq4_cache.K:
                    pages = block_table[index]
                    scaled = keys_beside_cache(scaled, key_cache, pages, length, _ONE, has_feedback)
                planes = _byte_planes(scaled)
            else:
                *planes, step = kvq4.encode_finely(kvq4_cache.prepared(new, scale, side))
                recent_steps[row, :, :, side].index_copy_(1, entries, step[..., 0].T)
            for part, plane in enumerate(planes):
                own = recent[row, :, :, part, side, : plane.shape[-1]]
                own.index_copy_(1, entries, plane.transpose(0, 1))

        # Older entries stay valid only if the same request wrote them, and no gap follows them.
        context, (old_ticket, start, old_end) = length - count, contents[row].tolist()
        continues = old_ticket == ticket and start <= context <= old_end
        start = max(start if continues else context, length - window)
        contents[row] = torch.tensor([ticket, start, length])
        recent_spans[index] = torch.tensor([row, start])


def gather_context(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    pieces: Tensor,
    starts: Tensor,
    key_out: Tensor,
    value_out: Tensor,
    steps: Tensor | None = None,
    has_feedback: Tensor | None = None,
) -> None:
    sides = ((key, key_cache, k_scale, key_out), (value, value_cache, v_scale, value_out))
    for index, (sequence, first, cached, first_new) in enumerate(pieces.tolist()):
        start, end = starts[index : index + 2].tolist()
        pages = block_table[sequence]
        positions = _positions(first, first + cached, key_cache, pages)
        for side, (fresh, cache, scale, output) in enumerate(sides):
            old = read_cached(cache, steps, side, pages, positions, scale, key.dtype)
            new = fresh[first_new:][: end - start - cached]
            if side == kvq4_cache.K and steps is None and first + cached and len(new):
                length = first + cached + len(new)
                new = keys_beside_cache(new, cache, pages, length, scale, has_feedback)
            output[start:end] = torch.cat([old, new])


def masked_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    is_seen: Tensor,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Of [tokens, heads, head_size] in fp32. Q is scaled, and `is_seen` is [queries, keys]."""
    logits = torch.einsum("qhgc,khc->hgqk", query.unflatten(1, (keys.shape[1], -1)), keys)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill_(~is_seen, -torch.inf)
    if sinks is not None:
        extra = sinks.float().view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)
        logits = torch.cat([logits, extra], dim=-1)
    # A query that sees no key gives zeros.
    weights = logits.softmax(-1)[..., : len(keys)].masked_fill_(~is_seen, 0)
    return torch.einsum("hgqk,khc->qhgc", weights, values).flatten(1, 2)


def _positions(first: int, end: int, cache: Tensor, pages: Tensor) -> Tensor:
    capacity = len(pages) * (cache.shape[1] if cache.dim() == 4 else 1)
    if end > capacity:
        raise IndexError(f"a sequence has {end} tokens, but block_table holds {capacity}")
    return torch.arange(first, end, device=cache.device)


def keys_beside_cache(
    keys: Tensor,
    cache: Tensor,
    pages: Tensor,
    length: int,
    scale: Tensor,
    has_feedback: Tensor | None,
) -> Tensor:
    """A sequence's last keys, as they are read beside its FP8 cache."""
    first = max(length - len(keys) - NEIGHBOURS + 1, 0)
    codes = _at(cache.view(torch.uint8), pages, _positions(first, length, cache, pages))
    cached = format_of(cache.dtype).decode(codes[-len(keys) :], scale.reshape(-1, 1), keys.dtype)
    return keep_offsets_rounded(keys, cached, codes, has_feedback)


def _at(cache: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
    """[positions, heads, ...]."""
    paged = cache if cache.dim() == 4 else cache[:, None]
    used = pages[positions // paged.shape[1]].long()
    if (outside := used[(used < 0) | (used >= len(paged))]).numel():
        raise IndexError(
            f"page {int(outside[0])} is outside the cache, which has {len(paged)} pages"
        )
    return paged[used, positions % paged.shape[1]]


def read_cached(
    cache: Tensor,
    steps: Tensor | None,
    side: int,
    pages: Tensor,
    positions: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """[positions, heads, head_size]."""
    codes = _at(cache.view(torch.uint8), pages, positions)
    if steps is None:
        return format_of(cache.dtype).decode(codes, scale.reshape(-1, 1), dtype)
    return kvq4_cache.decoded(codes, _at(steps, pages, positions), scale, side, dtype)


def _byte_planes(x: Tensor) -> list[Tensor]:
    """The low and the high bytes of fp16."""
    halves = narrow(x.clamp(-_HALF_MAX, _HALF_MAX), torch.float16).contiguous()
    return list(halves[..., None].view(torch.uint8).unbind(-1))


def _recent(
    ring: Tensor, steps: Tensor | None, row: int, side: int, positions: Tensor, scale: Tensor
) -> Tensor:
    entries = positions % ring.shape[2]
    low, high = ring[row, :, :, :, side][:, entries].permute(2, 1, 0, 3)
    if steps is None:
        halves: Tensor = (low.int() | high.int() << 8).short().view(torch.float16)
        return halves.float() * scale.reshape(-1, 1)
    x = kvq4.decode_finely(low, high, steps[row, :, :, side][:, entries].T[..., None])
    return kvq4_cache.restored(x, scale, side, torch.float32)

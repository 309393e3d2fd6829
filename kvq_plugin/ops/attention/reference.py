"""What the attention ops compute. These loop over the batch on the host."""

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import K, V
from kvq_plugin.ops.attention.offset_channels import NEIGHBOURS, keep_offsets_rounded
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache

_ONE = torch.ones(())


def decode_attention(
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    query_tokens: int,
    softmax: Softmax,
    recent: Tensor | None,
    recent_scales: Tensor | None,
    recent_spans: Tensor | None,
) -> None:
    softmax_scale, sliding_window, softcap, sinks = softmax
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
        rows = slice(starts[index], starts[index + 1])
        own_positions = torch.arange(length - len(query[rows]), length, device=query.device)
        first = max(length - len(own_positions) + 1 - sliding_window, 0) if sliding_window else 0
        slots, sides = slots_of(cache, block_table[index], first, length), []
        positions = torch.arange(first, first + len(slots), device=query.device)
        for side in (K, V):
            values = cache.read(side, slots)
            if recent is not None and row >= 0:
                is_recent = positions >= max(recent_start, length - recent.shape[2])
                found = _recent(cache, recent, recent_scales, row, side, positions[is_recent])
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
    cache: PagedCache,
    recent: Tensor,
    contents: Tensor,
    recent_scales: Tensor | None,
    recent_spans: Tensor,
    leases: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    query_tokens: int,
    slots: Tensor,
    skip_slot: int,
    has_feedback: Tensor | None,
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
        for side, rows in enumerate((key, value)):
            x = cache.format.normalize(rows[end - kept : end], cache.scale(side), side)
            if side == K:
                unscaled = cache._replace(k_scale=_ONE)
                x = keys_beside_cache(x, unscaled, block_table[index], length, has_feedback)
            low, high, vector_scale = cache.format.encode_recent(x)
            if recent_scales is not None and vector_scale is not None:
                recent_scales[row, :, :, side].index_copy_(1, entries, vector_scale[..., 0].T)
            for part, plane in enumerate((low, high)):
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
    cache: PagedCache,
    block_table: Tensor,
    pieces: Tensor,
    starts: Tensor,
    key_out: Tensor,
    value_out: Tensor,
    has_feedback: Tensor | None,
) -> None:
    for index, (sequence, first, cached, first_new) in enumerate(pieces.tolist()):
        start, end = starts[index : index + 2].tolist()
        pages = block_table[sequence]
        slots = slots_of(cache, pages, first, first + cached)
        for side, (fresh, output) in enumerate(((key, key_out), (value, value_out))):
            old, new = cache.read(side, slots, key.dtype), fresh[first_new:][: end - start - cached]
            if side == K and first + cached and len(new):
                new = keys_beside_cache(new, cache, pages, first + cached + len(new), has_feedback)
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


def slots_of(cache: PagedCache, pages: Tensor, first: int, end: int) -> Tensor:
    """Of a sequence's positions from `first` up to `end`."""
    if end > (capacity := len(pages) * cache.page_size):
        raise IndexError(f"a sequence has {end} tokens, but block_table holds {capacity}")
    positions = torch.arange(first, end, device=pages.device)
    used = pages[positions // cache.page_size].long()
    if (outside := used[(used < 0) | (used >= len(cache.key))]).numel():
        raise IndexError(
            f"page {int(outside[0])} is outside the cache, which has {len(cache.key)} pages"
        )
    return used * cache.page_size + positions % cache.page_size


def keys_beside_cache(
    keys: Tensor, cache: PagedCache, pages: Tensor, length: int, has_feedback: Tensor | None
) -> Tensor:
    """A sequence's last keys, as they are read beside its cache."""
    first = max(length - len(keys) - NEIGHBOURS + 1, 0)
    return keep_offsets_rounded(keys, cache, slots_of(cache, pages, first, length), has_feedback)


def _recent(
    cache: PagedCache, ring: Tensor, scales: Tensor | None, row: int, side: int, positions: Tensor
) -> Tensor:
    entries = positions % ring.shape[2]
    low, high = ring[row, :, :, :, side][:, entries].permute(2, 1, 0, 3)
    vector_scale = None if scales is None else scales[row, :, :, side][:, entries].T[..., None]
    return cache.format.read_recent(low, high, vector_scale, cache.scale(side), side)

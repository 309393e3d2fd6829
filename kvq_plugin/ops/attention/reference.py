"""What the attention ops compute. These loop over the batch on the host."""

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.rounding import narrow, quotient

_HALF_MAX = torch.finfo(torch.float16).max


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
        rows = slice(starts[index], starts[index + 1])
        own_positions = torch.arange(length - len(query[rows]), length, device=query.device)
        first = max(length - len(own_positions) + 1 - sliding_window, 0) if sliding_window else 0
        positions = torch.arange(first, length, device=query.device)
        sides = []
        for side, (cache, scale) in enumerate(((key_cache, k_scale), (value_cache, v_scale))):
            values = _cached(cache, block_table[index], positions, scale, torch.float32)
            if recent is not None and row >= 0:
                is_recent = positions >= max(recent_start, length - recent.shape[2])
                unrounded = _recent(recent[row], side, positions[is_recent])[..., : cache.shape[-1]]
                values[is_recent] = unrounded * scale.reshape(-1, 1)
            sides.append(values)
        distance = own_positions[:, None] - positions
        is_seen = (distance >= 0) & (distance < (sliding_window or length))
        scaled = query[rows].float() * softmax_scale
        results.append((rows, _attend(scaled, sides[0], sides[1], is_seen, softcap, sinks)))
    for rows, result in results:
        output[rows] = result


def write_recent(
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    skip_slot: int,
    k_scale: Tensor,
    v_scale: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    query_tokens: int,
    leases: Tensor,
    recent: Tensor,
    contents: Tensor,
    recent_spans: Tensor,
) -> None:
    starts, window = query_starts.tolist(), recent.shape[2]
    recent_spans.copy_(torch.tensor([-1, 0]))
    for index, (length, (row, ticket)) in enumerate(
        zip(seq_lens.tolist(), leases.tolist(), strict=True)
    ):
        count, end = starts[index + 1] - starts[index], starts[index + 1]
        fits = 0 < count <= min(length, query_tokens) and end <= min(len(key), len(slots))
        if not (fits and 0 <= row < len(recent) and 0 <= slots[end - 1] != skip_slot):
            continue
        kept = min(count, window)
        entries = torch.arange(length - kept, length, device=key.device) % window
        for side, (rows, scale) in enumerate(((key, k_scale), (value, v_scale))):
            scaled = quotient(rows[end - kept : end], scale.reshape(-1, 1))
            halves = narrow(scaled.clamp(-_HALF_MAX, _HALF_MAX), torch.float16).contiguous()
            # [tokens, heads, channels, byte] -> [heads, tokens, byte, channels]
            planes = halves[..., None].view(torch.uint8).permute(1, 0, 3, 2)
            recent[row, :, :, :, side, : rows.shape[-1]].index_copy_(1, entries, planes)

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
) -> None:
    sides = ((key, key_cache, k_scale, key_out), (value, value_cache, v_scale, value_out))
    for index, (sequence, first, cached, first_new) in enumerate(pieces.tolist()):
        start, end = starts[index : index + 2].tolist()
        positions = torch.arange(first, first + cached, device=key.device)
        for fresh, cache, scale, output in sides:
            old = _cached(cache, block_table[sequence], positions, scale, key.dtype)
            output[start:end] = torch.cat([old, fresh[first_new:][: end - start - cached]])


def _cached(
    cache: Tensor, pages: Tensor, positions: Tensor, scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """[positions, heads, head_size]."""
    codes = (cache if cache.dim() == 4 else cache[:, None]).view(torch.uint8)
    page_size = codes.shape[1]
    if len(positions) and (length := int(positions[-1]) + 1) > len(pages) * page_size:
        raise IndexError(
            f"a sequence has {length} tokens, but block_table holds {len(pages) * page_size}"
        )
    used = pages[positions // page_size].long()
    if (outside := used[(used < 0) | (used >= len(codes))]).numel():
        raise IndexError(
            f"page {int(outside[0])} is outside the cache, which has {len(codes)} pages"
        )
    return format_of(cache.dtype).decode(
        codes[used, positions % page_size], scale.reshape(-1, 1), dtype
    )


def _recent(ring_row: Tensor, side: int, positions: Tensor) -> Tensor:
    planes = ring_row[:, positions % ring_row.shape[1], :, side].permute(1, 0, 3, 2).int()
    return (planes[..., 0] | planes[..., 1] << 8).short().view(torch.float16).float()


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    is_seen: Tensor,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    logits = torch.einsum("qhgc,khc->hgqk", query.unflatten(1, (keys.shape[1], -1)), keys)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~is_seen, -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(*logits.shape[:2], 1, 1))
    # A query that sees no key gives zeros.
    weights = (logits - total).exp().masked_fill(~is_seen, 0)
    return torch.einsum("hgqk,khc->qhgc", weights, values).flatten(1, 2)

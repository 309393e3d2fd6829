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
    ancestors: Tensor | None,
    older_lse: Tensor | None,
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
        context = length - len(query[rows])
        own_positions = torch.arange(context, length, device=query.device)
        first = softmax.first_seen(max(context, 0))
        slots, sides = slots_of(cache, block_table[index], first, length), []
        positions = torch.arange(first, first + len(slots), device=query.device)
        for side in (K, V):
            values = cache.read(side, slots)
            if recent is not None and row >= 0:
                is_recent = positions >= max(recent_start, length - recent.shape[2])
                held = K if cache.is_latent else side
                found = _recent(cache, recent, recent_scales, row, held, positions[is_recent])
                values[is_recent] = found[..., : values.shape[-1]]
            sides.append(values)
        if ancestors is None:
            is_seen = softmax.mask(own_positions, positions)
        else:
            is_seen = _tree_mask(ancestors[rows], context, positions, softmax)
        result, lse = masked_attention(query[rows].float(), sides[0], sides[1], is_seen, softmax)
        if older_lse is not None:
            has_older = own_positions >= (softmax.sliding_window or 0)
            share = torch.sigmoid(older_lse[:, rows] - lse).T[..., None]
            result[has_older] = result.lerp(output[rows].float(), share)[has_older]
        results.append((rows, result))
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
    older_lens: Tensor | None = None,
) -> None:
    starts, window = query_starts.tolist(), recent.shape[2]
    if older_lens is not None:
        older_lens.copy_((seq_lens - window).maximum(seq_lens.clamp(0, 1)))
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
        for side, rows in enumerate((key,) if cache.is_latent else (key, value)):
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
    query: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """Of [tokens, heads, head_size] in fp32, and its log-sum-exps, [heads, tokens].

    `is_seen` is [queries, keys], and stands for the masks of `softmax`.
    """
    grouped = (query * softmax.scale).unflatten(1, (keys.shape[1], -1))
    logits = torch.einsum("qhgc,khc->hgqk", grouped, keys)
    if softmax.cap:
        logits = softmax.cap * torch.tanh(logits / softmax.cap)
    logits = logits.masked_fill_(~is_seen, -torch.inf)
    if softmax.sinks is not None:
        extra = softmax.sinks.float().view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)
        logits = torch.cat([logits, extra], dim=-1)
    # A query that sees no key gives zeros.
    weights = logits.softmax(-1)[..., : len(keys)].masked_fill_(~is_seen, 0)
    output = torch.einsum("hgqk,khc->qhgc", weights, values)
    return output.flatten(1, 2), logits.logsumexp(-1).flatten(0, 1)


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


def _tree_mask(ancestors: Tensor, context: int, keys: Tensor, softmax: Softmax) -> Tensor:
    """A draft token's position follows from its depth, and not from its place in the cache."""
    nodes = (ancestors[:, None] >> torch.arange(len(ancestors), device=keys.device) & 1).bool()
    in_context = softmax.mask(context + nodes.sum(1) - 1, keys[keys < context])
    return torch.cat([in_context, nodes[:, max(-context, 0) :]], dim=1)


def _recent(
    cache: PagedCache, ring: Tensor, scales: Tensor | None, row: int, side: int, positions: Tensor
) -> Tensor:
    entries = positions % ring.shape[2]
    low, high = ring[row, :, :, :, side][:, entries].permute(2, 1, 0, 3)
    vector_scale = None if scales is None else scales[row, :, :, side][:, entries].T[..., None]
    return cache.format.read_recent(low, high, vector_scale, cache.scale(side), side)

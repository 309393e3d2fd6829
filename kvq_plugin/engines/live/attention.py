"""Causal attention in plain PyTorch, which rounds nothing whatever the engine's cache is."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvq_plugin.ops.attention.reference import masked_attention
from kvq_plugin.ops.attention.softmax import Softmax

_QUERIES_AT_ONCE = 512


def attend(
    softmax: Softmax,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_recent: Tensor | None = None,
    v_recent: Tensor | None = None,
    recent_tokens: int = 0,
) -> Tensor:
    """From [1, heads, tokens, head_size] to [1, tokens, heads, head_size], in fp32.

    The queries are the last tokens. Each reads its last `recent_tokens` from the recent K and V.
    """
    is_plain = not (recent_tokens or softmax.sliding_window or softmax.local_chunk or softmax.cap)
    if is_plain and softmax.sinks is None and q.shape[2] == k.shape[2]:
        # A fit calls this thousands of times, and is bound by its launches.
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output = scaled_dot_product_attention(q.float(), k, v, is_causal=True, scale=softmax.scale)
        return output.transpose(1, 2)
    query, *sides = (
        x[0].transpose(0, 1).float()
        for x in (q, k, v, k if k_recent is None else k_recent, v if v_recent is None else v_recent)
    )
    positions, outputs = torch.arange(k.shape[2], device=k.device), []
    for first in range(k.shape[2] - len(query), k.shape[2], _QUERIES_AT_ONCE):
        end = min(first + _QUERIES_AT_ONCE, k.shape[2])
        back = positions[first:end, None] - positions[:end]
        is_seen = softmax.mask(positions[first:end], positions[:end])
        near = slice(max(first - recent_tokens + 1, 0) if recent_tokens else end, end)
        keys, values = (torch.cat([sides[at][:end], sides[at + 2][near]]) for at in range(2))
        is_recent = back < recent_tokens
        is_seen = torch.cat([is_seen & ~is_recent, (is_seen & is_recent)[:, near]], dim=1)
        own = query[first - k.shape[2] + len(query) :][: end - first]
        outputs.append(masked_attention(own, keys, values, is_seen, softmax)[0])
    return torch.cat(outputs)[None]

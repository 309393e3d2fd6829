"""PyTorch's memory-efficient attention, for a prefill whose heads FlashAttention does not take."""

import torch
from torch import Tensor

from kvq_plugin.ops.attention.prefill import add_sinks
from kvq_plugin.ops.attention.prefill_plan import Varlen
from kvq_plugin.ops.attention.softmax import Softmax

NO_CAP = "no prefill kernel on this card caps the logits of such heads"
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, varlen: Varlen, softmax: Softmax
) -> Tensor:
    group, by_sequence = query.shape[1] // key.shape[1], []
    # It has no grouped queries, but takes a stride of 0 between heads.
    for head in range(key.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        keys, values = (x[None, :, head, None].expand(-1, -1, group, -1) for x in (key, value))
        result, lse, *_ = torch.ops.aten._efficient_attention_forward(
            query[None, :, heads], keys, values, None, varlen.query_starts, varlen.key_starts,
            varlen.most_queries, varlen.most_keys, 0.0,
            _CAUSAL_FROM_BOTTOM_RIGHT if varlen.is_causal else _NO_MASK, True,
            scale=softmax.scale, window_size=softmax.sliding_window,
        )  # fmt: skip
        output[:, heads] = result[0]
        by_sequence.append(lse)
    tokens = torch.arange(len(query), device=query.device, dtype=torch.int32)
    sequences = torch.bucketize(tokens, varlen.query_starts[1:], right=True)
    lse = torch.cat(by_sequence, dim=1)[sequences, :, tokens - varlen.query_starts[sequences]]
    return add_sinks(output, lse.T, softmax.sinks)

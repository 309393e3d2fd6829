"""SGLang's own attention kernels, as kvq's prefill calls them."""

from typing import Any

from torch import Tensor

from kvq_plugin.ops.attention.prefill import Call
from kvq_plugin.ops.attention.softmax import Softmax


def flash_attention(
    backend: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    call: Call,
    softmax: Softmax,
) -> Tensor:
    result, log_sum_exps, *_ = backend.flash_attn_varlen_func(
        query,
        key,
        value,
        call.query_starts,
        call.key_starts,
        max_seqlen_q=call.most_queries,
        max_seqlen_k=call.most_keys,
        softmax_scale=softmax.scale,
        causal=call.is_causal,
        window_size=softmax.window_size,
        softcap=softmax.cap or 0.0,
        sinks=softmax.sinks if call.is_causal else None,
        num_splits=backend.num_splits,
        return_softmax_lse=True,
        out=output,
        ver=3,
    )
    # SGLang drops `out` for a build of the kernel that does not take it.
    if result.data_ptr() != output.data_ptr():
        output.copy_(result)
    totals: Tensor = log_sum_exps
    return totals

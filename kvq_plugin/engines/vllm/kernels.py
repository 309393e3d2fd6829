"""vLLM's own attention kernels, as kvq's prefill calls them."""

from torch import Tensor
from vllm.v1.attention.backends import flash_attn

from kvq_plugin.ops.attention.prefill import Call
from kvq_plugin.ops.attention.softmax import Softmax


def flash_attention(
    version: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    call: Call,
    softmax: Softmax,
) -> Tensor:
    log_sum_exps: Tensor = flash_attn.flash_attn_varlen_func(
        q=query,
        k=key,
        v=value,
        out=output,
        cu_seqlens_q=call.query_starts,
        cu_seqlens_k=call.key_starts,
        max_seqlen_q=call.most_queries,
        max_seqlen_k=call.most_keys,
        softmax_scale=softmax.scale,
        causal=call.is_causal,
        window_size=list(softmax.window_size),
        softcap=softmax.cap or 0.0,
        s_aux=softmax.sinks if call.is_causal else None,
        fa_version=version,
        return_softmax_lse=True,
    )[1]
    return log_sum_exps

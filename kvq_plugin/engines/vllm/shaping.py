"""Where a shaped layer differs from vLLM's own flow, and where it cannot be served."""

from typing import Any

from vllm.model_executor.layers.attention import Attention

from kvq_plugin.errors import InputError

_FUSED_WRITES = ("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")


def mark_compiled_graphs(vllm_config: Any, profile_digest: str) -> None:
    """A shaped layer's graph lacks vLLM's cast of Q, so it must not share a compile cache entry."""
    if not isinstance(vllm_config.additional_config, dict):
        raise InputError("a precise profile needs vLLM's additional_config to be a dict")
    vllm_config.additional_config["kvq_shaping"] = profile_digest


def obstacle(module: Any, vllm_config: Any) -> str | None:
    """Why a raw Q or K could meet a shaped one in a layer that kvq writes, and what to do."""
    parallel = vllm_config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "context parallelism attends to keys that are not in the cache; turn it off"
    passes = vllm_config.compilation_config.pass_config
    if fused := [name for name in _FUSED_WRITES if getattr(passes, name, False)]:
        return f"the {fused[0]} pass writes the cache without calling kvq; turn it off"
    is_plain = type(module).forward is Attention.forward and "stock_class" in vars(
        type(module.impl)
    )
    if not is_plain or module.attn_type != "decoder":
        return f"{type(module).__name__} attends in a way of its own"
    if module.impl.supports_quant_query_input and module.query_quant is None:
        return "the model rounds Q itself"
    return None


def level_of_logits_matters(module: Any) -> bool:
    return bool(module.has_sink or getattr(module.impl.writing_impl, "logits_soft_cap", None))

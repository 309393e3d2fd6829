"""The settings under which SGLang's steps are not those that kvq knows."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    get_exec,
    get_lora,
    get_memory,
    get_model,
    get_parallel,
    get_spec,
)

from kvq_plugin.engines.sglang import patches
from kvq_plugin.engines.startup import LORA
from kvq_plugin.runtime.facts import LOCAL_CHUNKS

# This one only hands its attention layers on.
_HYBRID = "HybridLinearAttnBackend"


def attention_unsupported_reason(owner: Any, backend_names: tuple[str, ...]) -> str | None:
    """`owner` is the model's runner, or what sizes its cache."""
    if backend_names != ("fa3",):
        return "kvq attends only beside FlashAttention-3, which the fa3 backend runs"
    run = get_exec()
    causes = {
        # Each length of match adds a branch, and SGLang then moves the accepted tokens.
        "n-gram drafts branch, even at a breadth of 1": owner.spec_algorithm.is_ngram(),
        "speculation drafts a tree; use a top-k of 1": (
            (get_spec().speculative_eagle_topk or 1) > 1
        ),
        "UNO drafts with the served layers": owner.spec_algorithm.is_uno(),
        "SGLANG_RAGGED_VERIFY_MODE=compact adds padding to a request's draft tokens": (
            not owner.spec_algorithm.is_none() and envs.SGLANG_RAGGED_VERIFY_MODE.get() == "compact"
        ),
        "inference is deterministic, and kvq's rounding depends on the batch": (
            run.deterministic.enable_deterministic_inference
        ),
        "--enable-two-batch-overlap splits each step": run.overlap.enable_two_batch_overlap,
        "data-parallel attention pads each step": get_parallel().attn_dp_size > 1,
        "--enable-torch-compile traces the backend": run.graph.enable_torch_compile,
        "prefill runs in full CUDA graphs, and kvq plans it on the host": (
            run.graph.cuda_graph_config.prefill.backend == "full"
        ),
        "unified memory does not say how large the cache is": get_memory().enable_unified_memory,
    }
    return _first(causes) or patches.problem(patches.ATTENTION) or _other_backend(owner)


def fit_unsupported_reason(runner: Any) -> str | None:
    """Why kvq cannot run the model at start-up."""
    run, parallel = get_exec(), get_parallel()
    return _first(
        {
            "the weights are still loading": get_model().is_startup_weight_load_overlap,
            "the cache has no memory until graphs are captured": (
                runner.token_to_kv_pool.post_capture_active
            ),
            "context parallelism splits each request": parallel.dcp_enabled
            or parallel.attn_cp_size > 1,
            "elastic ranks do not start together": run.moe.elastic_ep_backend,
            "the model has an encoder": runner.model_config.is_encoder_decoder,
            "the model generates by diffusion": run.dllm.dllm_algorithm,
        }
    )


def refit_unsupported_reason(runner: Any) -> str | None:
    """Why kvq cannot run the model once it serves."""
    if get_parallel().pp_size > 1 or get_parallel().attn_dp_size > 1:
        return "pipeline stages and data-parallel attention ranks are not updated together"
    return fit_unsupported_reason(runner)


def default_unsupported_reason(runner: Any) -> str | None:
    drafts = runner.spec_algorithm
    causes = {
        LORA: get_lora().enable_lora,
        "the draft reads the served cache": drafts.is_frozen_kv_mtp() or drafts.is_uno(),
    }
    return _first(causes) or patches.problem(
        (*patches.PROFILE, *patches.WEIGHT_UPDATES, *patches.REFITS)
    )


def extra_mask(owner: Any, module: Any) -> str | None:
    config, keeps_prompt = owner.model_config, getattr(owner.model, "is_prefill_aware_swa", bool)
    return _first(
        {
            LOCAL_CHUNKS: config.is_local_attention_model and module.use_irope,
            "an encoder's tokens in its table": config.is_encoder_decoder,
            "a window that keeps the prompt": keeps_prompt(),
            "a window anchored at each block": module.window_anchor_at_start,
            "a mask that changes by step": get_exec().dllm.dllm_algorithm,
            "an output dtype of its own": module.out_dtype,
        }
    )


def _other_backend(owner: Any) -> str | None:
    if (backend := getattr(owner, "attn_backend", None)) is None:
        return None
    if type(backend).__name__ == _HYBRID:
        backend = backend.full_attn_backend
    kind = type(backend).__name__
    return None if kind == "FlashAttentionBackend" else f"{kind} rearranges each step"


def _first(causes: dict[str, object]) -> str | None:
    return next((cause for cause, holds in causes.items() if holds), None)

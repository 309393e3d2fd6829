"""The settings under which SGLang's steps are not those that kvq knows."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    get_exec,
    get_lora,
    get_memory,
    get_model,
    get_parallel,
    get_schedule,
    get_spec,
    max_speculative_num_draft_tokens,
)

from kvq_plugin.engines.sglang import patches
from kvq_plugin.engines.startup import LORA
from kvq_plugin.ops.attention.checks import MAX_TREE_TOKENS

_LARGEST_PAGE = 4096  # that SGLang's kernel for page tables takes


def backend_hooks(backend_names: tuple[str, ...]) -> frozenset[patches.Hook]:
    return frozenset(hook for name in backend_names for hook in patches.ATTENDING[name])


def drafts_trees(owner: Any) -> bool:
    """Each length of an n-gram's match adds a branch, even at a breadth of 1."""
    return bool(owner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 1) > 1)


def attention_unsupported_reason(owner: Any, backend_names: tuple[str, ...]) -> str | None:
    """`owner` is the model's runner, or what sizes its cache."""
    if others := set(backend_names).difference(patches.ATTENDING):
        return f"kvq attends beside {', '.join(patches.ATTENDING)}, and not {min(others)}"
    run, has_trees = get_exec(), drafts_trees(owner)
    causes = {
        f"a tree has more than {MAX_TREE_TOKENS} draft tokens": (
            has_trees and max_speculative_num_draft_tokens() > MAX_TREE_TOKENS
        ),
        "the page size is not a power of two": _LARGEST_PAGE % get_schedule().page_size,
        "UNO drafts with the served layers": owner.spec_algorithm.is_uno(),
        "SGLANG_RAGGED_VERIFY_MODE=compact adds padding to a request's draft tokens": (
            not owner.spec_algorithm.is_none() and envs.SGLANG_RAGGED_VERIFY_MODE.get() == "compact"
        ),
        "inference is deterministic, and kvq's rounding depends on the batch": (
            run.deterministic.enable_deterministic_inference
        ),
        "--enable-two-batch-overlap splits each step": run.overlap.enable_two_batch_overlap,
        "--enable-torch-compile traces the backend": run.graph.enable_torch_compile,
        "prefill runs in full CUDA graphs, and kvq plans it on the host": (
            run.graph.cuda_graph_config.prefill.backend == "full"
        ),
        "unified memory does not say how large the cache is": get_memory().enable_unified_memory,
    }
    hooks = (*patches.ATTENTION, *patches.TREES * has_trees, *backend_hooks(backend_names))
    return _first(causes) or patches.problem(hooks) or _other_backend(owner, backend_names)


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
            "a temperature for long contexts": module.xai_temperature_len > 0,
            "a tree of drafts in local chunks or a narrow window": drafts_trees(owner)
            and (
                local_chunk(owner, module)
                or (keys_seen(module) or MAX_TREE_TOKENS) < max_speculative_num_draft_tokens()
            ),
            "an encoder's tokens in its table": config.is_encoder_decoder,
            "a window that keeps the prompt": keeps_prompt(),
            "a window anchored at each block": module.window_anchor_at_start,
            "a mask that changes by step": get_exec().dllm.dllm_algorithm,
            "an output dtype of its own": module.out_dtype,
        }
    )


def keys_seen(module: Any) -> int | None:
    """The sliding window, the query's own token included."""
    earlier = module.sliding_window_size
    return earlier + 1 if earlier is not None and earlier >= 0 else None


def local_chunk(owner: Any, module: Any) -> int | None:
    config = owner.model_config
    return (
        config.attention_chunk_size
        if config.is_local_attention_model and module.use_irope
        else None
    )


def _other_backend(owner: Any, backend_names: tuple[str, ...]) -> str | None:
    """A hybrid one only hands its attention layers on."""
    if (backend := getattr(owner, "attn_backend", None)) is None:
        return None
    if type(backend).__name__ == "HybridLinearAttnBackend":
        backend = backend.full_attn_backend
    is_split = type(backend).__name__ == "HybridAttnBackend"
    parts = (backend.prefill_backend, backend.decode_backend) if is_split else (backend,)
    known = {hook.target.split(".")[-2] for hook in backend_hooks(backend_names)}
    others = {type(one).__name__ for one in parts} - known
    return f"{min(others)} rearranges each step" if others else None


def _first(causes: dict[str, object]) -> str | None:
    return next((cause for cause, holds in causes.items() if holds), None)

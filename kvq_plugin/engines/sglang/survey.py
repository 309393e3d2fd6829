"""Finds the attention layers of an SGLang worker's model, their facts, and its configuration."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import (
    attention_backends,
    get_parallel,
    get_schedule,
    max_speculative_num_draft_tokens,
)

from kvq_plugin.engines.channels import channels_of
from kvq_plugin.engines.model_tree import Place, places_in
from kvq_plugin.engines.settings import (
    attention_mode,
    fits_own_profile,
    is_profile_default,
    may_lengthen_window,
    recent_tokens,
    sampling_percent,
)
from kvq_plugin.engines.sglang import formats, kernels, modes, patches, writer
from kvq_plugin.engines.sglang.layer import LatentLayer, SglangLayer, SharingLayer
from kvq_plugin.engines.sglang.peers import has_peers
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.ops.attention import efficient
from kvq_plugin.profile.identity import numbers_in, text_config
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts, WorkerFacts
from kvq_plugin.runtime.obstacles import SPARSE_MLA
from kvq_plugin.runtime.sharding import HeadShard

_SCALING_BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "torch_native")
_BACKENDS_WITH_OWN_WRITE = ("trtllm_mha", "hpc_ops")
_FA3_LARGEST_SCALED_HEAD = 256


def worker_facts(owner: Any, max_requests: int | None = None) -> WorkerFacts:
    """`owner` is the model's runner, or what sizes its cache. Only a runner knows its requests."""
    max_requests = max_requests or len(owner.req_to_token_pool.req_to_token) - 1
    config, parallel, schedule = owner.model_config, get_parallel(), get_schedule()
    stage = range(owner.layer_info.start_layer, owner.layer_info.end_layer)
    chunk = schedule.chunked_prefill_size or 0
    is_own = fits_own_profile() and not owner.is_draft_worker
    return WorkerFacts(
        engine="SGLang",
        has_own_profile=is_own,
        profile_is_optional=is_own and is_profile_default(),
        may_refit=is_own and not (has_peers(owner.server_args) or patches.problem(patches.REFITS)),
        config=config_as_in_transformers(config.hf_config),
        max_model_len=config.context_len,
        has_quantized_cache=owner.kv_cache_dtype in FORMATS,
        stage=stage if parallel.pp_size > 1 else None,
        attention=attention_mode(),
        recent_tokens=recent_tokens(),
        may_lengthen_window=may_lengthen_window(),
        may_limit_requests=not schedule.max_running_requests,
        sampling_percent=sampling_percent(),
        # A captured batch is padded to a multiple of the ranks.
        max_requests=math.ceil(max_requests / parallel.tp_size) * parallel.tp_size,
        batch_tokens=max(schedule.max_prefill_tokens, chunk if chunk > 0 else config.context_len),
        decode_tokens=max_speculative_num_draft_tokens() or 1,
        drafts_trees=modes.drafts_trees(owner),
    )


def cached_layers(runner: Any) -> list[SglangLayer]:
    layers: list[SglangLayer] = []
    owners = latent_owners(runner.model)
    for modules, expected in layers_of(runner):
        pool = _holder(runner.token_to_kv_pool, modules[0].layer_id)
        facts = replace(
            expected,
            format=FORMATS.get(pool.dtype)
            if expected.fp8_reason
            else formats.format_of(runner, pool.dtype),
            layout_unsupported_reason=formats.layout_unsupported_reason(runner, pool),
            has_block_scales=writer.has_block_scales(pool),
            write_unsupported_reason=patches.problem(patches.WRITE) or writer.obstacle(pool),
        )
        if runner.is_draft_worker:
            facts = replace(facts, name=f"draft.{facts.name}", index=None)
        if facts.write_unsupported_reason:
            facts = replace(facts, backend=replace(facts.backend, reads_latent_scale=False))
        if facts.backend.reads_latent_scale:
            layers.append(LatentLayer(runner, modules, facts, owners[modules[0]]))
        else:
            kind = SharingLayer if facts.shares_with else SglangLayer
            layers.append(kind(runner, modules, facts))
    return layers


def backend_names(runner: Any) -> tuple[str, ...]:
    return tuple(
        sorted({runner.prefill_attention_backend_str, runner.decode_attention_backend_str})
    )


def layers_of(runner: Any) -> list[tuple[list[Any], LayerFacts]]:
    """Each layer's modules, and its facts but for those of its pool."""
    found = list(_layers(runner, backend_names(runner)))
    served = formats.with_fp8_where_needed([facts for _, facts in found])
    return [(modules, facts) for (modules, _), facts in zip(found, served, strict=True)]


def expected_layers(sizer: Any) -> list[LayerFacts]:
    """The facts as far as they are known before the cache exists."""
    names = tuple(sorted(set(attention_backends())))
    return formats.with_fp8_where_needed([facts for _, facts in _layers(sizer, names)])


def _layers(owner: Any, names: tuple[str, ...]) -> Iterator[tuple[list[Any], LayerFacts]]:
    places: dict[Any, Any] = {
        module: place
        for module, place in places_in(owner.model).items()
        if isinstance(module, RadixAttention)
    }
    channels = channels_of(places)
    attention_unsupported_reason = modes.attention_unsupported_reason(owner, names)
    # A layer that reads another's cache has that layer's id.
    readers = [one for one in places if getattr(places[one].owner, "is_kv_shared_layer", False)]
    by_id: dict[int, list[Any]] = {}
    for module in places:
        if module not in readers:
            by_id.setdefault(module.layer_id, []).append(module)

    for modules in (*by_id.values(), *([one] for one in readers)):
        module = modules[0]
        place, is_reader = places[module], module in readers
        facts = LayerFacts(
            name=place.name,
            index=numbers_in(place.name)[0] if is_reader else module.layer_id,
            heads=_heads(owner, module, place),
            head_size=module.qk_head_dim,
            backend=_backend(names, module),
            format=formats.format_of(owner),
            layout_unsupported_reason=formats.layout_unsupported_reason(owner),
            channels=channels[module],
            shares_with=places[by_id[module.layer_id][0]].name if is_reader else None,
            has_several_modules=len(modules) > 1,
            custom_attention=None if _is_plain(module) else type(module).__name__,
            has_sinks_or_softcap=bool(module.logit_cap),  # Sinks show only in the call.
            attention_unsupported_reason=attention_unsupported_reason
            or _missing_kernel(owner, module),
            extra_mask=modes.extra_mask(owner, module),
            group=module.tp_q_head_num // module.tp_k_head_num,
            value_head_size=module.v_head_dim,
            sliding_window=modes.keys_seen(module),
            local_chunk=modes.local_chunk(owner, module),
        )
        yield modules, _as_latent(facts, place.owner) if owner.use_mla_backend else facts


def latent_owners(model: Any) -> dict[Any, Any]:
    """The model's plain MLA layers, by their modules that take absorbed Q."""
    return {one.attn_mqa: one for one in model.modules() if _other_latent(one) is None}


def _other_latent(owner: Any) -> str | None:
    """A subclass may write and read the cache in kernels of its own."""
    if getattr(owner, "use_dsa", False):
        return SPARSE_MLA
    return None if type(owner).__name__ == "DeepseekV2AttentionMLA" else type(owner).__name__


def _as_latent(facts: LayerFacts, owner: Any) -> LayerFacts:
    custom, known = _other_latent(owner), patches.LATENT_BACKENDS
    cause = facts.attention_unsupported_reason
    if others := set(facts.backend.names).difference(known):
        cause = f"kvq attends over a latent beside {' and '.join(known)}, and not {min(others)}"
    if mask := facts.extra_mask or ("a sliding window" if facts.sliding_window else None):
        cause = f"it attends over a latent with {mask}"
    cause = cause or patches.problem(patches.LATENT)
    is_served = not (cause or custom or facts.custom_attention)
    return replace(
        facts,
        is_mla=True,
        backend=replace(
            facts.backend, reads_latent_scale=is_served, ignores_scales_at_this_head_size=False
        ),
        has_several_modules=False,
        custom_attention=custom or facts.custom_attention,
        attention_unsupported_reason=cause,
        shaping_unsupported_reason=None if custom else cause,
    )


def _missing_kernel(owner: Any, module: Any) -> str | None:
    if not module.logit_cap:
        return None
    prefill = kernels.for_layer(module, owner.model_config.dtype).prefill
    return efficient.NO_CAP if prefill is efficient.efficient_attention else None


def _backend(names: tuple[str, ...], module: Any) -> BackendFacts:
    parallel = get_parallel()
    return BackendFacts(
        names=names,
        scaling_backends=_SCALING_BACKENDS,
        ignores_scales_at_this_head_size="fa3" in names
        and module.head_dim > _FA3_LARGEST_SCALED_HEAD,
        splits_context=parallel.dcp_enabled or parallel.attn_cp_size > 1,
        scales_split_context=False,
        own_writers=tuple(name for name in names if name in _BACKENDS_WITH_OWN_WRITE),
    )


def _heads(owner: Any, module: Any, place: Place) -> HeadShard:
    if owner.use_mla_backend:
        return HeadShard(0, 1, 1)
    total = place.total_kv_heads or owner.model_config.get_total_num_kv_heads()
    ranks = get_parallel()
    return HeadShard.of_rank(ranks.attn_tp_rank, ranks.attn_tp_size, module.tp_k_head_num, total)


def _is_plain(module: Any) -> bool:
    is_causal = module.attn_type == AttentionType.DECODER and not module.is_cross_attention
    leaves_rope_alone = module.pos_encoding_mode == "NONE" and module.rope_output_dtype is None
    return is_causal and leaves_rope_alone and type(module).forward is RadixAttention.forward


def _holder(pool: Any, layer_id: int) -> Any:
    """The pool that holds a layer's buffers, inside those that only pass its writes on."""
    if hasattr(pool, "swa_kv_pool") and hasattr(pool, "layers_mapping"):
        _, is_sliding = pool.layers_mapping[layer_id]
        return pool.swa_kv_pool if is_sliding else pool.full_kv_pool
    if hasattr(pool, "layer_router"):
        pool = pool.layer_router.layer(layer_id).view
    return getattr(pool, "full_kv_pool", pool)


def config_as_in_transformers(hf_config: Any) -> dict[str, Any]:
    """Undoes SGLang's changes to the facts by which a profile's model is identified."""
    config: dict[str, Any] = hf_config.to_dict()
    text = dict(text_config(config))
    if "gemma" not in text.get("model_type", "") or "swa_num_key_value_heads" not in text:
        return config
    # Gemma 4 states the sliding layers' heads. SGLang puts the full layers' in their place.
    text["num_key_value_heads"] = text["swa_num_key_value_heads"]
    if config["model_type"] == "gemma4_unified":
        text["model_type"] = "gemma4_unified_text"
    return {**config, "text_config": text}

"""Finds the attention layers of an SGLang worker's model, their facts, and its configuration."""

from typing import Any

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_parallel

from kvq_plugin.engines.channels import channels_of
from kvq_plugin.engines.model_tree import Place, places_in
from kvq_plugin.engines.sglang import writer
from kvq_plugin.engines.sglang.layer import SglangLayer, SharingLayer
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.profile.identity import numbers_in, text_config
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.channel_order import EngineChannels

_SCALING_BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "torch_native")
_BACKENDS_WITH_OWN_WRITE = ("trtllm_mha", "hpc_ops")
_FA3_LARGEST_SCALED_HEAD = 256


def cached_layers(runner: Any) -> list[SglangLayer]:
    places: dict[Any, Any] = {
        module: place
        for module, place in places_in(runner.model).items()
        if isinstance(module, RadixAttention)
    }
    channels = channels_of(places)
    # A layer that reads another's cache has that layer's id.
    readers = [one for one in places if getattr(places[one].owner, "is_kv_shared_layer", False)]
    by_id: dict[int, list[Any]] = {}
    for module in places:
        if module not in readers:
            by_id.setdefault(module.layer_id, []).append(module)

    def facts(modules: list[Any], shares_with: str | None = None) -> LayerFacts:
        return _facts(runner, modules, places[modules[0]], channels[modules[0]], shares_with)

    writers = {index: SglangLayer(runner, some, facts(some)) for index, some in by_id.items()}
    sharing = [
        SharingLayer(runner, one, facts([one], writers[one.layer_id].facts.name)) for one in readers
    ]
    return [*writers.values(), *sharing]


def _facts(
    runner: Any, modules: list[Any], place: Place, channels: EngineChannels, shares_with: str | None
) -> LayerFacts:
    module = modules[0]
    pool = _holder(runner.token_to_kv_pool, module.layer_id)
    return LayerFacts(
        name=place.name,
        index=numbers_in(place.name)[0] if shares_with else module.layer_id,
        heads=_heads(runner, module, place),
        head_size=module.qk_head_dim,
        backend=_backend(runner, module),
        fp8_dtype=pool.dtype if pool.dtype in FORMATS else None,
        channels=channels,
        is_mla=bool(runner.use_mla_backend),
        has_block_scales=writer.has_block_scales(pool),
        shares_with=shares_with,
        has_several_modules=len(modules) > 1,
        unhooked_because=writer.obstacle(pool),
        custom_attention=None if _is_plain(module) else type(module).__name__,
        unread_because="kvq has no attention for SGLang",
        has_sinks_or_softcap=bool(module.logit_cap),  # Sinks show only in the call.
    )


def _backend(runner: Any, module: Any) -> BackendFacts:
    names = sorted({runner.prefill_attention_backend_str, runner.decode_attention_backend_str})
    parallel, is_large = get_parallel(), module.head_dim > _FA3_LARGEST_SCALED_HEAD
    return BackendFacts(
        names=tuple(names),
        scaling_backends=_SCALING_BACKENDS,
        ignores_scales_at_this_head_size="fa3" in names and is_large,
        splits_context=parallel.dcp_enabled or parallel.attn_cp_size > 1,
        scales_split_context=False,
        own_writers=tuple(name for name in names if name in _BACKENDS_WITH_OWN_WRITE),
    )


def _heads(runner: Any, module: Any, place: Place) -> HeadShard:
    if runner.use_mla_backend:
        return HeadShard(0, 1, 1)
    total = place.total_kv_heads or runner.model_config.get_total_num_kv_heads()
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

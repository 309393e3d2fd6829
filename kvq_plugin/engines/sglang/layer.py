"""One layer's SGLang attention modules, as the runtime sees them."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_parallel

from kvq_plugin.engines.model_tree import Place, numbers_in
from kvq_plugin.engines.sglang import writer
from kvq_plugin.engines.sglang.shaping import LayerShaping
from kvq_plugin.formats import FORMATS, dtype_name
from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.channel_order import EngineChannels
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import LayerState

DESCALING_BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "torch_native")
BYPASSING_BACKENDS = ("trtllm_mha", "hpc_ops")
FP8_QUERY_BACKENDS = ("triton", "fa3", "trtllm_mha")
_FA3_LARGEST_SCALED_HEAD = 256


class SglangLayer(EngineLayer):
    """An MLA layer has several modules. `shares_with` names the layer whose cache it reads."""

    def __init__(
        self,
        runner: Any,
        place: Place,
        modules: list[Any],
        channels: EngineChannels,
        shares_with: str | None = None,
    ) -> None:
        self._modules = modules
        self._device = torch.device(runner.device)
        self._writes = writer.LayerWrites()
        index = modules[0].layer_id
        pool = _holder(runner.token_to_kv_pool, index)
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        self._backends = backends
        for module in modules:
            module.kvq_writes, module.kvq_dtype = self._writes, pool.dtype

        reason = "it reads another layer's cache" if shares_with else writer.obstacle(pool)
        if reason is None:
            address = runner.token_to_kv_pool.get_key_buffer(index).data_ptr()
            writer.writes_by_buffer[address] = self._writes
        bypassing = sorted(backends.intersection(BYPASSING_BACKENDS))
        notes = [f"{backend} writes the cache without calling kvq" for backend in bypassing]
        parallel, is_mla = get_parallel(), bool(runner.use_mla_backend)
        state = LayerState(
            name=place.name,
            index=numbers_in(place.name)[0] if shares_with else index,
            backend="+".join(sorted(backends)),
            heads=HeadShard(0, 1, 1)
            if is_mla
            else HeadShard.of_rank(
                parallel.attn_tp_rank,
                parallel.attn_tp_size,
                modules[0].tp_k_head_num,
                place.total_kv_heads or runner.model_config.get_total_num_kv_heads(),
            ),
            reason=reason or (notes[0] if len(bypassing) == len(backends) else None),
            shares_with=shares_with,
            fp8_dtype=dtype_name(pool.dtype) if pool.dtype in FORMATS else None,
            notes=notes if len(bypassing) < len(backends) else [],
        )
        refusal = _refusal(pool, backends, modules[0], is_mla=is_mla)
        super().__init__(
            state,
            head_size=modules[0].qk_head_dim,
            channels=channels,
            reads_per_head=False,
            refusal=refusal,
            # trtllm_mha's own write divides the K that it is given by the layer's scale.
            keeps_shaped_keys=reason is None,
        )

    def get_scales(self) -> LayerScales:
        scales = (self._modules[0].k_scale, self._modules[0].v_scale)
        return LayerScales(*(torch.tensor([1.0 if one is None else float(one)]) for one in scales))

    def set_scales(self, scales: LayerScales) -> None:
        for module in self._modules:
            # As plain tensors they outlast a weight update and a release of the weights' memory.
            module.quant_method = None
            for name, scale in (("k_scale", scales.k_scale), ("v_scale", scales.v_scale)):
                delattr(module, name)
                setattr(module, name, scale.reshape(()).to(self._device, copy=True))
                setattr(module, f"{name}_float", float(scale))

    def count_into(self, stats: WriteStats) -> None:
        self._writes.stats = stats

    def was_written(self) -> bool:
        return self._writes.was_written

    def shaping_obstacle(self) -> str | None:
        module, *others = self._modules
        if others:
            return "several layers attend to its cache"
        is_causal = module.attn_type == AttentionType.DECODER and not module.is_cross_attention
        is_plain = module.pos_encoding_mode == "NONE" and module.rope_output_dtype is None
        if type(module).forward is not RadixAttention.forward or not (is_causal and is_plain):
            return f"{type(module).__name__} attends in a way of its own"
        return None

    def level_of_logits_matters(self) -> bool:
        return bool(self._modules[0].logit_cap)  # Sinks show only in the call.

    def shape_with(self, tables: ShapingTables) -> None:
        self._modules[0].kvq_shaping = LayerShaping(
            tables,
            has_offset="offset" in self.state.steps,
            rounds_query=not self._backends.isdisjoint(FP8_QUERY_BACKENDS),
            stats=self._writes.stats,
        )

    def was_shaped(self) -> bool:
        return bool(self._modules[0].kvq_shaping.was_called)


class SharingLayer(SglangLayer):
    """A layer that reads an earlier one's cache.

    In prefill, `triton` and `flashinfer` fetch such a layer's new K and V from the cache and do not
    undo their scales. So its backend gets scales of 1, and K's and V's are applied around it.
    """

    def __init__(
        self, runner: Any, place: Place, module: Any, channels: EngineChannels, shares_with: str
    ) -> None:
        super().__init__(runner, place, [module], channels, shares_with)
        self._softmax_scale = module.scaling
        self._folded: LayerScales | None = None

    def get_scales(self) -> LayerScales:
        return self._folded or super().get_scales()

    def set_scales(self, scales: LayerScales) -> None:
        super().set_scales(LayerScales(torch.ones(1), torch.ones(1)))
        self._folded = LayerScales(scales.k_scale, scales.v_scale)
        self._modules[0].scaling = self._softmax_scale * float(scales.k_scale)
        self._modules[0].kvq_output_scale = float(scales.v_scale)


def _holder(pool: Any, layer_id: int) -> Any:
    """The pool that holds a layer's buffers, inside those that only pass its writes on."""
    if hasattr(pool, "swa_kv_pool") and hasattr(pool, "layers_mapping"):
        _, is_sliding = pool.layers_mapping[layer_id]
        return pool.swa_kv_pool if is_sliding else pool.full_kv_pool
    if hasattr(pool, "layer_router"):
        pool = pool.layer_router.layer(layer_id).view
    return getattr(pool, "full_kv_pool", pool)


def _refusal(pool: Any, backends: set[str], module: Any, *, is_mla: bool) -> str | None:
    parallel = get_parallel()
    if is_mla:
        return "SGLang's MLA caches take no scales; unset KVQ_PROFILE"
    if writer.has_block_scales(pool):
        return "this cache has block scales of its own; unset KVQ_PROFILE"
    if others := backends.difference(DESCALING_BACKENDS):
        return (
            f"the {min(others)} backend is not known to undo K and V scales; "
            f"choose one of {', '.join(DESCALING_BACKENDS)} with --attention-backend"
        )
    if "fa3" in backends and module.head_dim > _FA3_LARGEST_SCALED_HEAD:
        return "fa3 ignores scales for heads larger than 256; use --attention-backend triton"
    if parallel.dcp_enabled or parallel.attn_cp_size > 1:
        return "context parallelism is not known to undo K and V scales; unset KVQ_PROFILE"
    return None

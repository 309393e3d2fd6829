"""A vLLM attention layer, as the runtime sees it."""

from typing import Any

import torch
from vllm.platforms import current_platform

from kvq_plugin.engines.model_tree import numbers_in
from kvq_plugin.engines.vllm import BACKENDS, COMPOSITE_BACKENDS, mla, shaping
from kvq_plugin.engines.vllm.survey import backend_name, reason_left_to_vllm
from kvq_plugin.engines.vllm.writer import CACHE_DTYPES, Fp8Writer
from kvq_plugin.formats import E4M3, dtype_name
from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.channel_order import EngineChannels
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import LayerState

# These write and read by the layer's scales, as they would by a checkpoint's.
PROFILE_BACKENDS = (
    *BACKENDS,
    *COMPOSITE_BACKENDS,
    "FLASH_ATTN_DIFFKV",
    "TRITON_ATTN_DIFFKV",
    "ROCM_ATTN",
)


class VllmLayer(EngineLayer):
    def __init__(
        self,
        name: str,
        module: Any,
        config: Any,
        shard: HeadShard,
        channels: EngineChannels,
        *,
        is_draft: bool,
    ) -> None:
        self._module = module
        self._config = config
        self._writer = module.impl
        numbers = numbers_in(name)
        state = LayerState(
            name=name,
            index=None if is_draft else numbers[0] if numbers else 0,
            backend=backend_name(module),
            heads=shard,
            reason=reason_left_to_vllm(module),
            shares_with=getattr(module, "kv_sharing_target_layer_name", None),
            fp8_dtype=_fp8_dtype(module),
            notes=["a draft model's layer, which no profile covers"] if is_draft else [],
        )
        reads_per_head = (
            state.backend == "FLASH_ATTN"
            and isinstance(module.impl, Fp8Writer)
            and module.get_attn_backend().supports_per_head_quant_scales()
        )
        refusal = _refusal(module, has_index=is_draft or len(numbers) == 1)
        super().__init__(
            state,
            head_size=module.head_size,
            channels=channels,
            reads_per_head=reads_per_head,
            refusal=refusal,
        )

    def get_scales(self) -> LayerScales:
        scales = (getattr(self._module, f"_{side}_scale") for side in "kvq")
        return LayerScales(*(scale.detach().to("cpu", copy=True).flatten() for scale in scales))

    def set_scales(self, scales: LayerScales) -> None:
        module = self._module
        for name, scale in scales.items():
            held = getattr(module, f"_{name}")
            # In place wherever the shape allows, because captured graphs hold its address.
            if len(scale) in (1, held.numel()):
                held.data.copy_(scale.expand(held.numel()).reshape(held.shape))
            else:
                setattr(module, f"_{name}", scale.to(held.device, copy=True))
            # FlashAttention-4 ignores the tensor when this number is 1.
            mirror = float(scale.max() if scale.max() != 1 else scale.min())
            setattr(module, f"_{name}_float", mirror)
            if hasattr(module, f"_{name}_cpu"):
                getattr(module, f"_{name}_cpu").fill_(mirror)

    def count_into(self, stats: WriteStats) -> None:
        if self._module.get_attn_backend().is_mla():
            self._writer = mla.take_over(self._module.impl)
        self._writer.kvq_stats = stats

    def was_written(self) -> bool:
        return bool(self._writer.kvq_was_called)

    def shaping_obstacle(self) -> str | None:
        return shaping.obstacle(self._module, self._config)

    def level_of_logits_matters(self) -> bool:
        return shaping.level_of_logits_matters(self._module)

    def shape_with(self, tables: ShapingTables) -> None:
        self._writer.start_shaping(tables)
        self._module.query_quant = None  # Q must reach the impl as the model made it.

    def was_shaped(self) -> bool:
        return self.was_written()


def _fp8_dtype(module: Any) -> str | None:
    if module.kv_cache_dtype not in CACHE_DTYPES:
        return None
    is_ours = isinstance(module.impl, Fp8Writer)
    dtype: torch.dtype = (
        module.impl.stored_dtype() if is_ours else CACHE_DTYPES[module.kv_cache_dtype]
    )
    return dtype_name(current_platform.fp8_dtype() if dtype == E4M3.dtype else dtype)


def _refusal(module: Any, *, has_index: bool) -> str | None:
    if getattr(module, "calculate_kv_scales", False):
        return "--calculate-kv-scales would overwrite it; drop that flag"
    if module.get_attn_backend().is_mla():
        return "an MLA cache holds a latent, not the K and V of the profile; unset KVQ_PROFILE"
    if backend_name(module) not in PROFILE_BACKENDS:
        return (
            f"kvq does not know where {backend_name(module)} reads its scales; "
            f"choose one of {', '.join(BACKENDS)} with --attention-backend"
        )
    if getattr(module, "kv_cache_update_bypass", False):
        return "the model writes this cache itself; use `kvq export --to compressed-tensors`"
    if not has_index:
        return "its name does not give one layer number; unset KVQ_PROFILE"
    return None

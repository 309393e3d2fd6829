"""One layer's SGLang attention modules, as the runtime sees them."""

from typing import Any

import torch

from kvq_plugin.engines.sglang import writer
from kvq_plugin.engines.sglang.shaping import LayerShaping
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.facts import LayerFacts
from kvq_plugin.runtime.sampler import LayerSampler
from kvq_plugin.shaping.tables import ShapingTables

FP8_QUERY_BACKENDS = {"triton", "fa3", "trtllm_mha"}


class SglangLayer(EngineLayer):
    """An MLA layer has several modules."""

    def __init__(self, runner: Any, modules: list[Any], facts: LayerFacts) -> None:
        self.facts = facts
        self._modules = modules
        self._device = torch.device(runner.device)
        self._writes = writer.LayerWrites()
        for module in modules:
            module.kvq_writes, module.kvq_format = self._writes, facts.format
            module.kvq_shaping = None
        if not (facts.shares_with or facts.write_unsupported_reason):
            address = runner.token_to_kv_pool.get_key_buffer(modules[0].layer_id).data_ptr()
            writer.writes_by_buffer[address] = self._writes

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
        return self._writes.was_written or self._has_attended()

    def shape_with(self, tables: ShapingTables, *, has_offset: bool) -> None:
        self._modules[0].kvq_shaping = LayerShaping(
            tables,
            has_offset=has_offset,
            rounds_query=not FP8_QUERY_BACKENDS.isdisjoint(self.facts.backend.names),
            stats=self._writes.stats,
        )

    def was_shaped(self) -> bool:
        return bool(self._modules[0].kvq_shaping.was_called) or self._has_attended()

    def attend_with(self, attention: LayerAttention) -> None:
        self._modules[0].kvq_attention = attention

    def stop_attending(self) -> None:
        del self._modules[0].kvq_attention

    def _has_attended(self) -> bool:
        attention = getattr(self._modules[0], "kvq_attention", None)
        return bool(attention and attention.has_attended)

    def sample_with(self, sampler: LayerSampler) -> None:
        self._modules[0].kvq_sampler = sampler


class SharingLayer(SglangLayer):
    """A layer that reads an earlier one's cache.

    In prefill, `triton` and `flashinfer` fetch such a layer's new K and V from the cache and do not
    undo their scales. So its backend gets scales of 1, and K's and V's are applied around it.
    """

    def __init__(self, runner: Any, modules: list[Any], facts: LayerFacts) -> None:
        super().__init__(runner, modules, facts)
        self._softmax_scale = modules[0].scaling
        self._folded: LayerScales | None = None

    def get_scales(self) -> LayerScales:
        return self._folded or super().get_scales()

    def set_scales(self, scales: LayerScales) -> None:
        super().set_scales(LayerScales(torch.ones(1), torch.ones(1)))
        self._folded = LayerScales(scales.k_scale, scales.v_scale)
        self._modules[0].scaling = self._softmax_scale * float(scales.k_scale)
        self._modules[0].kvq_output_scale = float(scales.v_scale)

"""A vLLM attention layer, as the runtime sees it."""

from collections.abc import Callable
from typing import Any

from kvq_plugin.engines.vllm import mla, sampling
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.facts import LayerFacts
from kvq_plugin.runtime.sampler import LayerSampler
from kvq_plugin.shaping.tables import ShapingTables


class VllmLayer(EngineLayer):
    def __init__(self, module: Any, facts: LayerFacts, warn: Callable[[str], None]) -> None:
        self.facts = facts
        self._module, self._warn = module, warn
        self._sampler: LayerSampler | None = None
        self._writer = module.impl
        self._cast_query = getattr(module, "query_quant", None)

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
        if self.facts.is_mla:
            self._writer = mla.take_over(self._module.impl)
        self._writer.kvq_stats, self._writer.kvq_warn = stats, self._warn

    def was_written(self) -> bool:
        return bool(self._writer.kvq_was_called)

    def shape_with(self, tables: ShapingTables, *, has_offset: bool) -> None:
        self._writer.kvq_tables = tables
        self._route()

    def was_shaped(self) -> bool:
        return self.was_written()

    def attend_with(self, attention: LayerAttention) -> None:
        self._writer.kvq_attention, self._writer.kvq_cast_query = attention, self._cast_query
        self._route()

    def stop_attending(self) -> None:
        del self._writer.kvq_attention
        self._route()

    def sample_with(self, sampler: LayerSampler) -> None:
        self._sampler = sampler
        self._route()

    def _route(self) -> None:
        """On the instance, so that other layers pay nothing."""
        impl = self._writer
        vars(impl).pop("forward", None)
        if hasattr(impl, "kvq_attention"):
            impl.forward = impl.attend
        elif impl.kvq_tables:
            impl.forward = impl.shape_and_attend
        # Those two need Q as the model made it.
        self._module.query_quant = None if "forward" in vars(impl) else self._cast_query
        if self._sampler:
            impl.forward = sampling.sampled(impl.forward, self._sampler)

"""One layer's SGLang attention modules, as the runtime sees them."""

from typing import Any

import torch
from torch import Tensor

from kvq_plugin.engines.sglang import kernels, modes, patches, writer
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.attention.layer import EngineKernels
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.facts import LayerFacts

FP8_QUERY_BACKENDS = {"triton", "fa3", "trtllm_mha"}


class SglangLayer(EngineLayer):
    hooks: writer.SglangHooks

    def __init__(self, runner: Any, modules: list[Any], facts: LayerFacts) -> None:
        self.facts = facts
        self._modules, self._dtype = modules, runner.model_config.dtype
        # Captured graphs hold their addresses.
        self._scales = {
            name: torch.ones((), device=runner.device) for name in ("k_scale", "v_scale")
        }
        rounds_query = not FP8_QUERY_BACKENDS.isdisjoint(facts.backend.names)
        hooks = self.hooks = writer.SglangHooks(format=facts.format, rounds_query=rounds_query)
        for module in modules:
            module.kvq = hooks
        if not (facts.shares_with or facts.write_unsupported_reason):
            address = runner.token_to_kv_pool.get_key_buffer(modules[0].layer_id).data_ptr()
            writer.hooks_by_buffer[address] = hooks

    def get_scales(self) -> LayerScales:
        scales = (self._modules[0].k_scale, self._modules[0].v_scale)
        return LayerScales(*(torch.tensor([1.0 if one is None else float(one)]) for one in scales))

    def set_scales(self, scales: LayerScales) -> None:
        for module in self._modules:
            # As plain tensors they outlast a weight update and a release of the weights' memory.
            module.quant_method = None
            for name, scale in (("k_scale", scales.k_scale), ("v_scale", scales.v_scale)):
                delattr(module, name)
                setattr(module, name, self._scales[name].copy_(scale.reshape(())))
                setattr(module, f"{name}_float", float(scale))

    def install(self) -> None:
        """The patches read the hooks on each call."""
        if self.hooks.attention:
            self.hooks.softmax = softmax_of(self._modules[0], self.facts)
            self.hooks.kernels = kernels.for_layer(self._modules[0], self._dtype)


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
        self.install()


class LatentLayer(SglangLayer):
    """An MLA layer. SGLang's backends get no scales, because latent.py applies them."""

    def __init__(self, runner: Any, modules: list[Any], facts: LayerFacts, owner: Any) -> None:
        super().__init__(runner, modules, facts)
        self._owner, self._cache_dtype = owner, owner.kv_cache_dtype
        # Of the backends, only this one applies a checkpoint's scale.
        is_scaled = facts.backend.names == ("triton",)
        self._own_scale = torch.tensor([(is_scaled and owner.attn_mqa.k_scale_float) or 1.0])
        self.hooks.absorbing, self.hooks.kernels = owner.attn_mqa, EngineKernels()
        self.hooks.softmax = softmax_of(owner.attn_mqa, facts)

    def get_scales(self) -> LayerScales:
        if self.hooks.latent_scales is None:
            return LayerScales(self._own_scale, self._own_scale)
        key_scale, query_scale = (
            one.to("cpu", copy=True)[None] for one in self.hooks.latent_scales
        )
        return LayerScales(key_scale, key_scale, query_scale)

    def set_scales(self, scales: LayerScales) -> None:
        wanted = (float(scales.k_scale), 1.0 if scales.q_scale is None else float(scales.q_scale))
        for held, scale in zip(self._take_over(), wanted, strict=True):
            held.fill_(scale)
        assert self.hooks.softmax
        self._owner.attn_mqa.scaling = self.hooks.softmax.scale * wanted[0] * wanted[1]

    def install(self) -> None:
        if self.hooks.attention and self.hooks.latent_scales is None:
            self.set_scales(self.get_scales())
        # The model would round the expanded K for FlashAttention-3.
        self._owner.kv_cache_dtype = "auto" if self.hooks.attention else self._cache_dtype

    def _take_over(self) -> tuple[Tensor, Tensor]:
        if self.hooks.latent_scales is None:
            patches.install_late(modes.backend_hooks(self.facts.backend.names))
            patches.install_late(frozenset(patches.LATENT))
            for module in self._modules:
                module.quant_method = None
                for name in ("k_scale", "v_scale", "k_scale_float", "v_scale_float"):
                    delattr(module, name)
                    setattr(module, name, None)
            self.hooks.latent_scales = (self._scales["k_scale"], self._scales["v_scale"])
        return self.hooks.latent_scales


def softmax_of(module: Any, facts: LayerFacts) -> Softmax:
    hooks, cap = writer.hooks_of(module), module.logit_cap or None
    if hooks.absorbing is module and hooks.softmax:  # Its own has the cache's scales by now.
        return hooks.softmax
    return Softmax(module.scaling, facts.sliding_window, cap, None, facts.local_chunk)

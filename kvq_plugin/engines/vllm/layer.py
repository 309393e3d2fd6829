"""A vLLM attention layer, as the runtime sees it."""

import functools
from typing import Any

from kvq_plugin.engines.vllm import kernels, latent, mla, sampling
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.engine_layer import EngineLayer, LayerHooks
from kvq_plugin.runtime.facts import LayerFacts


class VllmLayer(EngineLayer):
    def __init__(self, module: Any, facts: LayerFacts, config: Any) -> None:
        self._config = config
        self.facts, self.hooks, self._module = facts, LayerHooks(), module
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

    def install(self) -> None:
        """On the instance, so that other layers pay nothing."""
        impl, hooks = self._module.impl, self.hooks
        impl.kvq = hooks
        if self.facts.is_mla:
            self._install_for_latent()
            return
        impl.kvq_cast_query = self._cast_query
        vars(impl).pop("forward", None)
        if hooks.attention:
            hooks.kernels = kernels.for_layer(self._module, self._config)
        if hooks.attention or hooks.tables:
            impl.forward = impl.attend if hooks.attention else impl.shape_and_attend
        # Those two need Q as the model made it.
        self._module.query_quant = None if "forward" in vars(impl) else self._cast_query
        if hooks.sampler:
            impl.forward = sampling.sampled(impl.forward, hooks.sampler)

    def _install_for_latent(self) -> None:
        module, hooks = self._module, self.hooks
        module.impl.do_kv_cache_update = functools.partial(mla.write, module.impl, hooks)
        if latent.defers_write(hooks) or hooks.sampler:
            module.forward_impl = functools.partial(latent.forward, module, hooks)
        if hooks.attention:
            hooks.attention.query_scale, hooks.kernels = module._q_scale, kernels.for_latent(module)

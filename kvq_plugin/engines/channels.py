"""Reads the order of Q's and K's channels off an engine's model."""

from collections.abc import Mapping

from torch.nn import Module

from kvq_plugin.engines.model_tree import Place
from kvq_plugin.shaping.channel_order import EngineChannels, Pairs

# Models whose weights, when they have these pairs, are those of transformers with each head
# reordered. Llama 4's loaders reorder every layer, with RoPE or without. Mistral's own format is
# the order from which its transformers checkpoints were converted.
_CONVERTED: dict[str, Pairs] = {
    "vllm.model_executor.models.llama4.Llama4ForCausalLM": "halves",
    "sglang.srt.models.mllama4.Llama4ForConditionalGeneration": "halves",
    "sglang.srt.models.mistral.MistralForCausalLM": "adjacent",
}
_TRANSFORMERS_BACKENDS = (
    "vllm.model_executor.models.transformers.",
    "sglang.srt.models.transformers.",
)


def channels_of(layers: Mapping[Module, Place]) -> dict[Module, EngineChannels]:
    """For a model's attention layers. One without RoPE is taken to be ordered as the others."""
    pairs = {layer: _pairs(place) for layer, place in layers.items()}
    common = next(filter(None, pairs.values()), None)
    return {layer: _channels(place, pairs[layer] or common) for layer, place in layers.items()}


def _channels(place: Place, pairs: Pairs | None) -> EngineChannels:
    classes, owner = place.ancestor_classes, place.owner
    if any(name.startswith(_TRANSFORMERS_BACKENDS) for name in classes):
        return EngineChannels(origin="transformers")
    for name, converted in _CONVERTED.items():
        # A pipeline stage of Llama 4 can hold only layers without RoPE.
        if name in classes and pairs in (None, converted):
            return EngineChannels(converted, "converted")
    # K2 Horizon in vLLM moves the rotary channels to the front of each head.
    if getattr(owner, "fold_rope_weights", False) and owner.rope_head_dim < owner.head_dim:
        return EngineChannels(pairs, "custom")
    return EngineChannels(pairs)


def _pairs(place: Place) -> Pairs | None:
    for module in place.owner.children() if place.ancestors else ():
        if hasattr(module, "is_neox_style"):
            return "halves" if module.is_neox_style else "adjacent"
        if hasattr(module, "long_short_cos_sin_cache"):  # LongRoPE, which has only this style
            return "halves"
    return None

"""Finds the attention layers of an SGLang worker's model, and the model's own configuration."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from kvq_plugin.engines.channels import channels_of
from kvq_plugin.engines.model_tree import places_in
from kvq_plugin.engines.sglang.layer import SglangLayer, SharingLayer
from kvq_plugin.profile.identity import text_config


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
    writers = {
        index: SglangLayer(runner, places[modules[0]], modules, channels[modules[0]])
        for index, modules in by_id.items()
    }
    sharing = [
        SharingLayer(runner, places[one], one, channels[one], writers[one.layer_id].state.name)
        for one in readers
    ]
    return [*writers.values(), *sharing]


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

"""A model's cached layers and the size of its weights, from its configuration."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import ModelIdentity, text_config
from kvq_plugin.sources.huggingface.model import auto_class

_HAVE_SINKS = ("gpt_oss",)
_FOUR_BITS = re.compile(r'"(num_|w_)?bits?": 4|fp4|_4bit": true|awq|gptq', re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    index: int
    query_heads: int
    kv_heads: int
    head_size: int  # under MLA, the latent's and its rotary part's
    value_head_size: int
    is_mla: bool
    is_chunked: bool
    sliding_window: int | None
    has_sinks: bool
    has_softcap: bool
    has_alibi: bool
    shares_with: int | None


class Model:
    def __init__(
        self, name: str, overrides: Mapping[str, Any], revision: str | None, *, is_trusted: bool
    ) -> None:
        self._is_trusted = is_trusted
        try:
            stored = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=is_trusted
            )
            self._config = stored
            if overrides:
                self._config = type(stored).from_dict(_overridden(stored.to_dict(), overrides))
        except Exception as error:  # The hub and each configuration have errors of their own.
            raise InputError(f"cannot read the configuration of {name}: {error}") from error
        self.config: dict[str, Any] = self._config.to_dict()
        self.identity = ModelIdentity.from_config(self.config, name)
        self._depth: int = getattr(self._config.get_text_config(), "num_hidden_layers", 0)
        self.layers = list(self._layers())

    @property
    def context(self) -> int | None:
        text = self._config.get_text_config()
        rope, context = text.to_dict().get("rope_parameters") or {}, None
        if rope.get("rope_type") == "yarn" and "original_max_position_embeddings" in rope:
            context = int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
        return context or getattr(text, "max_position_embeddings", None)

    @property
    def has_state(self) -> bool:
        """Whether some layers keep a recurrent state instead of a cache."""
        return len(self.layers) < self._depth

    def weight_bytes(self) -> int | None:
        """None for a model that transformers cannot build. Embeddings are never quantised."""
        try:
            with torch.device("meta"):
                network = auto_class(self._config).from_config(
                    self._config, trust_remote_code=self._is_trusted
                )
        except (ValueError, ImportError):
            return None
        quantisation = json.dumps(self.config.get("quantization_config") or "")
        bits = 16 if quantisation == '""' else 4.5 if _FOUR_BITS.search(quantisation) else 8
        return sum(
            int(one.numel() * (16 if "embed" in name or "lm_head" in name else bits)) // 8
            for name, one in network.named_parameters()
        )

    def _layers(self) -> Iterator[LayerShape]:
        text, identity = text_config(self.config), self.identity
        own = self._config.get_text_config()
        if not (self._depth and identity.attention_heads and identity.hidden_size):
            raise InputError(f"{identity.name}'s configuration does not give its attention's shape")
        kinds = getattr(own, "layer_types", None) or getattr(own, "layers_block_type", None)
        plain = "sliding_attention" if text.get("sliding_window") else "full_attention"
        kinds = (kinds or [plain] * self._depth)[: self._depth]
        by_layer = {int(at): one for at, one in (text.get("per_layer_config") or {}).items()}
        writers = len(kinds) - (text.get("num_kv_shared_layers") or 0)
        last_writer = {kind: index for index, kind in enumerate(kinds[:writers])}
        for index, kind in enumerate(kinds):
            if "linear" in kind or not ("attention" in kind or "hybrid" in kind):
                continue
            layer = {**text, **by_layer.get(index, {})}
            heads = layer.get("num_attention_heads") or identity.attention_heads
            size = layer.get("head_dim") or identity.hidden_size // heads
            latent = layer.get("kv_lora_rank")
            yield LayerShape(
                index=index,
                query_heads=heads,
                kv_heads=1 if latent else layer.get("num_key_value_heads") or heads,
                head_size=latent + layer["qk_rope_head_dim"] if latent else size,
                value_head_size=0 if latent else layer.get("v_head_dim") or size,
                is_mla=bool(latent),
                is_chunked=kind == "chunked_attention",
                sliding_window=layer["sliding_window"] if kind == "sliding_attention" else None,
                has_sinks=identity.model_type in _HAVE_SINKS,
                has_softcap=bool(layer.get("attn_logit_softcapping")),
                has_alibi=bool(layer.get("alibi")) or identity.model_type in ("bloom", "mpt"),
                shares_with=last_writer.get(kind) if index >= writers else None,
            )


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        if key == "text_config" and isinstance(value, dict) and key in config:
            _overridden(config[key], value)
        elif key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            kind = {"rope_type": value["type"]} if "type" in value else {}
            config["rope_parameters"] = (config.get("rope_parameters") or {}) | value | kind
        else:
            config[key] = value
    return config

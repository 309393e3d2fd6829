"""What identifies the model that a profile is for."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from kvq_plugin.errors import InputError
from kvq_plugin.text_formats import validated

MAX_LAYERS = 10_000

# Each fact's spellings in a transformers configuration.
_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "attention_heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads",),
    "hidden_size": ("hidden_size", "n_embd"),
    "vocabulary": ("vocab_size",),
}


class ModelIdentity(BaseModel):
    """None marks a fact that the source did not give."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    name: str | None = None
    model_type: str | None = None
    layers: int | None = Field(default=None, gt=0, le=MAX_LAYERS)
    attention_heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    vocabulary: PositiveInt | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any], name: str | None) -> "ModelIdentity":
        text = text_config(config)
        facts = {
            fact: next((text[key] for key in keys if isinstance(text.get(key), int)), None)
            for fact, keys in _CONFIG_KEYS.items()
        }
        return validated(cls, {"name": name, "model_type": text.get("model_type") or None, **facts})

    def require_same_as(self, served: "ModelIdentity") -> None:
        """Names may differ: one model goes by a hub name here and a folder there."""
        differences = [
            f"{fact.replace('_', ' ')} {ours} against {theirs}"
            for fact in _CONFIG_KEYS
            if (ours := getattr(self, fact))
            and (theirs := getattr(served, fact))
            and ours != theirs
        ]
        # Scale files in the wild name the family: "qwen" for "qwen2".
        types = sorted((kind or "").lower() for kind in (self.model_type, served.model_type))
        if not types[1].startswith(types[0]):
            differences.insert(0, f"type {self.model_type} against {served.model_type}")
        if differences:
            raise InputError(
                f"the profile is for {self.name or 'another model'}, not {served.name}: "
                f"{', '.join(differences)}. Run `kvq calibrate` on this model."
            )


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a possibly multimodal configuration."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def uses_mla(config: Mapping[str, Any]) -> bool:
    return bool(text_config(config).get("kv_lora_rank"))


def numbers_in(name: str) -> list[int]:
    """A layer's name has its index among them. Calibration and the engines must read it alike."""
    return [int(part) for part in name.split(".") if part.isdecimal()]

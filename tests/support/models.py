"""Tiny transformers models with random weights, and profiles for them."""

import contextlib
import dataclasses
import json

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.sources.text import CALIBRATION_TEXT

SHAPES = {
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}

# For gpt_oss, whose every other layer has a sliding window.
SINKS = {
    "head_dim": 64,
    "sliding_window": 100,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "dtype": "bfloat16",
}
# For Gemma 2.
CAPPED_LOGITS = {"head_dim": 256, "sliding_window": 100, "attn_logit_softcapping": 3.0}


def save_model(folder, model_type="llama", *, shard_size="1GB", **overrides):
    """With a tokenizer of one token a byte."""
    torch.manual_seed(0)
    if "vision_config" in overrides:
        overrides["text_config"] = SHAPES | overrides.get("text_config", {})
        auto = transformers.AutoModelForImageTextToText
    else:
        auto, overrides = transformers.AutoModelForCausalLM, SHAPES | overrides
    config = transformers.AutoConfig.for_model(model_type, **overrides)
    auto.from_config(config).save_pretrained(folder, max_shard_size=shard_size)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def save_gemma4(folder, **overrides):
    """Its full layers have other heads than its sliding ones."""
    fields = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 32,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
    }
    return save_model(folder, "gemma4_text", **fields | overrides)


def save_eagle_draft(folder, served, architecture):
    """One random layer on top of a Llama, so nearly all of its drafts are rejected."""
    config = transformers.AutoConfig.from_pretrained(
        served, num_hidden_layers=1, tie_word_embeddings=False
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    with editing(folder) as (weights, saved):
        del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
        weights["fc.weight"] = torch.randn(config.hidden_size, 2 * config.hidden_size) / 100
        saved["architectures"] = [architecture]
    return folder


def least_text(folder):
    """Just enough of the built-in text to fit heads of 64."""
    (folder / "text.jsonl").write_bytes(b"\n".join(CALIBRATION_TEXT.read_bytes().splitlines()[:8]))
    return folder / "text.jsonl"


@contextlib.contextmanager
def editing(folder):
    """A saved model's tensors and configuration, to change in place."""
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights = dict(sorted(weights.items()))  # They come in any order, which would defeat a seed.
    config = json.loads((folder / "config.json").read_text())
    yield weights, config
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def make_profile(layers=3, heads=2, **identity):
    """Every scale differs: layer i's K scale for head h is (i + 1) / 8 + h / 64."""
    by_head = torch.arange(heads) / 64
    scales = {
        index: LayerScales(
            (index + 1) / 8 + by_head, (index + 1) / 128 + by_head, torch.tensor([index + 2.0])
        )
        for index in range(layers)
    }
    facts = {"model_type": "llama", "layers": layers, "kv_heads": heads, **identity}
    return Profile(scales, Recipe(name="absmax"), ModelIdentity(**facts))


def make_shaped_profile(shaped=(0, 1), head_size=64, cache=None, **identity):
    """For `save_model`'s Llama."""
    torch.manual_seed(0)
    profile = make_profile(**identity)
    return dataclasses.replace(
        profile,
        recipe=Recipe(name="precise", max_model_len=1024, rope="rope_theta=10000", cache=cache),
        shaping={index: random_shaping(profile.model.kv_heads, head_size) for index in shaped},
    )


def make_kvq4_profile():
    return make_shaped_profile(shaped=range(3), cache="kvq4")


def save_model_with_key_offsets(folder, model_type="qwen2", **overrides):
    """The first two layers' keys are mostly a bias, where RoPE turns slowest."""
    save_model(folder, model_type, **{"initializer_range": 0.1, **overrides})
    with editing(folder) as (weights, _):
        for name in sorted(name for name in weights if name.endswith("k_proj.bias"))[:2]:
            slowest = weights[name].view(SHAPES["num_key_value_heads"], 2, -1)[..., -2:]
            slowest.copy_(torch.randn(slowest.shape) * 60)
    return folder

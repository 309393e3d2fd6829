"""Tiny checkpoints of kinds that only an engine serves as users have them.

Their keys are mostly a constant in a few channels, as real models' are, so FP8 costs them much.
"""

import json
import shutil

import torch
import transformers

from support.models import editing, save_model, save_model_with_key_offsets
from support.reordered_models import save_llama4

_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
_IMAGE_TOKENS = {
    "image_token_id": 255,
    "video_token_id": 254,
    "vision_start_token_id": 253,
    "vision_end_token_id": 252,
}


def save_llama4_moe(folder):
    """Each second layer has experts, and the fourth has no RoPE."""
    experts = {"interleave_moe_layer_step": 2, "num_local_experts": 2}
    return save_llama4(folder, multimodal=True, eos_token_id=0, **experts)


def save_qwen3_vl(folder):
    rope = {"rope_theta": 1e6, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    return _save_qwen(
        folder, "qwen3_vl", rope, {"deepstack_visual_indexes": [0]}, size=0.1, key_gain=14
    )


def save_qwen3_5(folder, *, multimodal=True):
    """Linear attention, which keeps a state, comes before each layer with a cache."""
    rope = {
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    }
    _save_qwen(
        folder,
        "qwen3_5",
        rope,
        {} if multimodal else None,
        size=0.05,
        key_gain=39,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )
    if not multimodal:
        # SGLang reads these in place of `layer_types` and `rope`, and transformers would drop one.
        with editing(folder) as (_, config):
            config |= {"full_attention_interval": 2, "partial_rotary_factor": 0.5}
    return folder


def _save_qwen(folder, model_type, rope, tower, *, size, key_gain, **text):
    text |= {
        "head_dim": 64,
        "eos_token_id": 0,
        "initializer_range": size,
        "rope_parameters": {"rope_type": "default", **rope},
    }
    if tower is None:
        save_model(folder, f"{model_type}_text", **text)
    else:
        tower = _TOWER | tower | {"out_hidden_size": 256}
        whole = {"text_config": text, "vision_config": tower, "initializer_range": size}
        save_model(folder, model_type, **whole, **_IMAGE_TOKENS)
    return _offset_keys(folder, [31, 63] if model_type == "qwen3_vl" else [62, 63], key_gain)


def save_gemma3(folder):
    """With a processor, so that vLLM expects images and picks a backend for their mask."""
    text = {
        "head_dim": 256,
        "vocab_size": 320,
        "eos_token_id": 0,
        "initializer_range": 0.07,
        "sliding_window": 100,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    tower = {"hidden_size": 64, "intermediate_size": 64, "image_size": 32, "patch_size": 16}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vision_use_head": False}
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    indices = {f"{name}_index": index for index, name in enumerate(marks, start=256)}
    save_model(
        folder, "gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=4, **indices
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)
    with editing(folder) as (weights, _):  # Published checkpoints have one more level.
        for name in [one for one in weights if one.startswith("vision_tower.")]:
            weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weights.pop(name)
    return _offset_keys(folder, [127, 255], key_gain=140, head_size=256)


def save_mimo(folder):
    """Its V heads are smaller than K's. vLLM reads the original release's names of the fields."""
    layers = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    shapes = {"head_dim": 192, "v_head_dim": 128, "sliding_window": 100, "initializer_range": 0.06}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.334}
    ropes = {"rope_parameters": dict.fromkeys(layers["layer_types"], rope), "eos_token_id": 0}
    save_model(folder, "mimo_v2_flash", mlp_layer_types=["dense"] * 3, **layers, **shapes, **ropes)
    with editing(folder) as (_, config):
        config |= {f"swa_{name}": config[name] for name in ("head_dim", "v_head_dim")}
        config |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "rope_theta": 1e4}
        config |= {"hybrid_layer_pattern": [0, 1, 0], "sliding_window_size": 100}
        config |= {"layernorm_epsilon": config["rms_norm_eps"], "partial_rotary_factor": 0.334}
        config |= {"add_swa_attention_sink_bias": True, "moe_layer_freq": [0] * 3}
    return folder


def _offset_keys(folder, slow, key_gain, head_size=64):
    with editing(folder) as (weights, _):
        for name, weight in weights.items():
            if name.endswith("embed_tokens.weight"):
                weight[:, 0] = 3
            elif name.endswith("self_attn.k_proj.weight") and "vision" not in name:
                rows = weight.view(-1, head_size, weight.shape[1])
                rows[:, :, 0] = 0
                rows[:, slow, 0] = 4
            elif name.endswith("self_attn.k_norm.weight"):
                weight += key_gain  # The norm would otherwise shrink all but the constant channels.
    return folder


DENSE_DEEPSEEK = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "eos_token_id": 0,
    "first_k_dense_replace": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_intermediate_size": 128,
    "num_nextn_predict_layers": 0,
    "moe_layer_freq": 1,
}
SMALL_MLA = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}


def save_deepseek(folder, *, latent_gain=1024, **overrides):
    """Its latents lie far from FP8's range, and its slowest rotary channels have offsets."""
    save_model(folder, "deepseek_v3", **DENSE_DEEPSEEK | {"initializer_range": 0.05} | overrides)
    with editing(folder) as (weights, _):
        for name, weight in weights.items():
            if name.endswith("kv_a_layernorm.weight"):
                weight *= latent_gain
            elif name.endswith("kv_b_proj.weight"):
                weight /= latent_gain
            elif name.endswith("embed_tokens.weight"):
                weight[:, 0] = 0.5
            elif name.endswith("kv_a_proj_with_mqa.weight"):
                weight[:, 0] = 0
                weight[-8:, 0] = 4
    return folder


def save_modelopt_fp8(folder, source):
    """As ModelOpt exports a model. `source` gets the same weights, dequantised."""
    with editing(save_model_with_key_offsets(source, eos_token_id=0)) as (weights, _):
        linear = [name for name in weights if name.endswith("_proj.weight")]
        # One scale, since the engine fuses projections, and would otherwise round them again.
        scale = max(weights[name].abs().max() for name in linear) / 448
        codes = {name: (weights[name] / scale).to(torch.float8_e4m3fn) for name in linear}
        weights |= {name: one.float() * scale for name, one in codes.items()}
    with editing(shutil.copytree(source, folder)) as (weights, _):
        for name, one in codes.items():
            weights |= {name: one, f"{name}_scale": scale.clone()}
            weights[name.replace(".weight", ".input_scale")] = torch.tensor(0.25)
    scheme = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    described = {"producer": {"name": "modelopt", "version": "0.33.0"}, "quantization": scheme}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    return folder


def save_int4(folder, source):
    """In compressed-tensors' W4A16. `source` gets the same weights, dequantised."""
    packed = {}
    with editing(save_model_with_key_offsets(source, eos_token_id=0, intermediate_size=256)) as (
        weights,
        _,
    ):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            groups = weights[name].unflatten(1, (-1, 128))
            scale = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
            codes = (groups / scale).round()
            weights[name] = (codes * scale).flatten(1)
            nibbles = (codes.flatten(1).long() + 8).unflatten(1, (-1, 8))
            packed[name] = {
                f"{name}_packed": (nibbles << 4 * torch.arange(8)).sum(-1).int(),
                f"{name}_scale": scale[..., 0].clone(),
                f"{name}_shape": torch.tensor(weights[name].shape),
            }
    scheme = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": 128,
    }
    with editing(shutil.copytree(source, folder)) as (weights, config):
        for name, tensors in packed.items():
            del weights[name]
            weights |= tensors
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
            "ignore": ["lm_head"],
        }
    return folder

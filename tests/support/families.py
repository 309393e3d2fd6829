"""Tiny models with each kind of attention that the models in use have beyond Llama's."""

import functools

from support.architectures import save_gemma3, save_mimo
from support.models import save_gemma4, save_model
from support.reordered_models import save_llama4

_WIDE = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 100, "eos_token_id": 0}
FAMILIES = {
    "llama": functools.partial(save_model, initializer_range=0.06, eos_token_id=0),
    "gemma3": save_gemma3,
    "gemma4": functools.partial(save_gemma4, **_WIDE),
    "gemma4 with shared caches": functools.partial(save_gemma4, **_WIDE, num_kv_shared_layers=2),
    "llama4": functools.partial(save_llama4, attention_chunk_size=128, eos_token_id=0),
    "mimo": save_mimo,
}

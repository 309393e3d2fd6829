"""Real vLLM attention layers and workers, built on the CPU, where its kernels cannot run."""

import torch
from vllm.config import CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends import flash_attn, flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerBase

# Without a GPU, stand in for the three calls that the backends make to the card.
flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True
flashinfer.get_device_sm_count = lambda _: 132
flashinfer._get_multi_ctas_kv_counter_buffer = lambda *_: None

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 4, 2, 64, 16


def make_config(cache_dtype="fp8", **cache_options):
    load_general_plugins()
    cache = CacheConfig(cache_dtype=cache_dtype, block_size=BLOCK_SIZE, **cache_options)
    return VllmConfig(device_config=DeviceConfig("cpu"), cache_config=cache)


def add_layer(config, backend="FLASH_ATTN", index=0, *, name=None, kv_heads=KV_HEADS, **options):
    if isinstance(backend, str):
        backend = AttentionBackendEnum[backend].get_class()
    with set_current_vllm_config(config):
        layer = Attention(
            kv_heads * HEADS // KV_HEADS,
            HEAD_SIZE,
            HEAD_SIZE**-0.5,
            kv_heads,
            cache_config=config.cache_config,
            prefix=name or f"model.layers.{index}.self_attn.attn",
            attn_backend=backend,
            **options,
        )
    layer.kv_cache = torch.zeros(3, kv_heads, BLOCK_SIZE, 2 * HEAD_SIZE, dtype=torch.uint8)
    return layer


class Worker(WorkerBase):
    """An out-of-tree worker, whose model is the layers already in its configuration."""

    def __init__(self, config):
        super().__init__(config, local_rank=0, rank=0, distributed_init_method="")

    def load_model(self, **_):
        pass

"""Real vLLM attention layers and workers, built on the CPU, where its kernels cannot run."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")
pytest.importorskip("flashinfer")
if torch.cuda.is_available():
    pytest.skip("the tests on the GPU cover this machine", allow_module_level=True)

from vllm.config import CacheConfig, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import (
    set_default_quant_scales,
    unified_kv_cache_update,
)
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends import flash_attn, flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.worker_base import WorkerBase

from kvq_plugin.runtime.merge import merge_reports
from support import hopper
from support.models import save_model
from support.serving import plain_flash_attention

# Without a GPU, stand in for the calls that the backends make to the card.
hopper.simulate()
flash_attn.flash_attn_varlen_func = plain_flash_attention
flashinfer.get_device_sm_count = lambda _: 132
flashinfer._get_multi_ctas_kv_counter_buffer = lambda *_: None

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 4, 2, 64, 16
_SCRATCH = TemporaryDirectory()
_ANY_MODEL = save_model(Path(_SCRATCH.name))


def make_config(cache_dtype="fp8", model=None, model_impl="auto", **cache_options):
    load_general_plugins()
    cache = CacheConfig(cache_dtype=cache_dtype, block_size=BLOCK_SIZE, **cache_options)
    config = VllmConfig(device_config=DeviceConfig("cpu"), cache_config=cache)
    config.model_config = ModelConfig(
        str(model or _ANY_MODEL), dtype="bfloat16", enforce_eager=True, model_impl=model_impl
    )
    return config


def add_layer(
    config, backend="FLASH_ATTN", index=0, *, name=None, heads=None, kv_heads=KV_HEADS, **options
):
    if isinstance(backend, str):
        backend = AttentionBackendEnum[backend].get_class()
    with set_current_vllm_config(config):
        layer = Attention(
            heads or kv_heads * HEADS // KV_HEADS,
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


def without_effects(real, *methods):
    """A real class's instance, whose named methods keep their signatures and do nothing."""
    instance = object.__new__(real)
    for name in methods:
        setattr(instance, name, mock.create_autospec(getattr(instance, name)))
    return instance


class Worker(gpu_worker.Worker):
    """Over the given model or layers, or all that are configured. It runs no step."""

    def __init__(self, config, layers=None):
        WorkerBase.__init__(self, config, local_rank=0, rank=0, distributed_init_method="")
        self._layers = layers
        runner = self.model_runner = without_effects(GPUModelRunner, "prepare_attn")
        runner.req_states = without_effects(RequestState, "add_request", "remove_request")
        runner.model_state = without_effects(DefaultModelState)

    def determine_available_memory(self):
        return self.available_bytes

    def initialize_from_config(self, kv_cache_config):
        pass

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def get_model(self):
        everything = self.vllm_config.compilation_config.static_forward_context.values()
        is_model = isinstance(self._layers, torch.nn.Module)
        return self._layers if is_model else torch.nn.ModuleList(self._layers or everything)

    def load_model(self, **_):
        self._reset_scales()

    def compile_or_warm_up_model(self):
        pass

    def reload_weights(self):
        self._reset_scales()

    def sleep(self, level=1):
        pass

    def wake_up(self, tags=None):
        self._reset_scales()

    def _reset_scales(self):
        for layer in self.get_model().modules():
            if isinstance(layer, Attention):
                set_default_quant_scales(layer)


def started(config, layers=None):
    worker = Worker(config, layers)
    worker.load_model()
    return worker


def snapshot(*workers):
    return merge_reports(worker.kvq_report() for worker in workers)


def write(config, layer, key, value, slots):
    """Through the op that vLLM's models call."""
    with set_forward_context(None, config, slot_mapping={layer.layer_name: torch.tensor(slots)}):
        unified_kv_cache_update(key, value, layer.layer_name)

import logging

import pytest
import torch

from kvq_plugin.profile.native import save_profile
from support.models import make_profile, save_model


@pytest.fixture(autouse=True)
def _stock_attention(request, monkeypatch):
    """On the CPU, most tests are of the write, and compare it with stock vLLM's."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("KVQ_ATTENTION", "stock")
        monkeypatch.setenv("KVQ_PROBE", "0")  # Their workers have no model to run.


@pytest.fixture
def hopper(_stock_attention, monkeypatch):
    """Lets kvq attend, as it does by default on a Hopper."""
    monkeypatch.delenv("KVQ_ATTENTION")


@pytest.fixture
def kvq_log():
    """What kvq logs. vLLM's loggers do not reach the root logger, where caplog listens."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("vllm.kvq")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def _one_rank(tmp_path_factory):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    from support.vllm_cpu import make_config

    rendezvous = f"file://{tmp_path_factory.mktemp('ranks') / 'store'}"
    with set_current_vllm_config(make_config()):
        init_distributed_environment(1, 0, rendezvous, 0, backend="gloo")
        initialize_model_parallel(1, 1, backend="gloo")


@pytest.fixture
def load_model(_one_rank, monkeypatch):
    """vLLM's own model and loader. Without a card, it chooses no backend and has no allocator."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.attention import attention, chunked_local_attention
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def load(config, backend="FLASH_ATTN"):
        chosen = AttentionBackendEnum[backend].get_class()
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
        for module in (attention, chunked_local_attention):
            monkeypatch.setattr(module, "get_attn_backend", lambda *_, **__: chosen)
        config.quant_config = VllmConfig.get_quantization_config(
            config.model_config, config.load_config
        )
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    return load


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def use_profile(tmp_path, monkeypatch):
    def use(profile=None):
        save_profile(profile or make_profile(), tmp_path / "p.safetensors")
        monkeypatch.setenv("KVQ_PROFILE", str(tmp_path / "p.safetensors"))

    return use

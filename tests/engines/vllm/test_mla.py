"""The MLA write, on the real base class of vLLM's MLA backends."""

from types import SimpleNamespace

import torch

from support.vllm_cpu import make_config, snapshot, started

# isort: split
from vllm.distributed import parallel_state
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl

from kvq_plugin.engines.vllm import mla
from kvq_plugin.engines.vllm.layer import VllmLayer
from support.tensors import E4M3, assert_same_bytes, oracle_codes


def test_the_inherited_write_is_replaced():
    impl = object.__new__(TritonMLAImpl)  # Its constructor needs a GPU.
    assert mla.obstacle(impl) is None
    layer = VllmLayer(SimpleNamespace(impl=impl), SimpleNamespace(is_mla=True), None)
    layer.install()
    rows, scale = torch.randn(2, 576).bfloat16(), torch.tensor(0.3)
    cache, slots = torch.zeros(2, 16, 576, dtype=torch.uint8), torch.tensor([-1, 19])
    impl.do_kv_cache_update(rows[:, :512], rows[:, None, 512:], cache, slots, "fp8", scale)
    assert layer.hooks.was_written
    assert_same_bytes(cache[1, 3], oracle_codes(rows[1], scale, E4M3))
    assert cache.flatten(0, 1).any(1).sum() == 1


def test_a_changed_write_is_left_to_vllm(monkeypatch):
    monkeypatch.setattr(MLAAttentionImpl, "do_kv_cache_update", lambda self, rows: None)
    cause = mla.obstacle(object.__new__(TritonMLAImpl))
    assert cause == "vLLM's MLAAttentionImpl.do_kv_cache_update has changed: it takes (self, rows)"


def test_a_latent_that_every_rank_holds_counts_once(model, monkeypatch):
    workers, rows, scale = [], torch.full((1, 576), 500.0), torch.tensor(1.0)
    for rank in range(2):
        monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_rank", lambda r=rank: r)
        layer = torch.nn.Module()  # MLAAttention's constructor needs a GPU too.
        vars(layer).update(
            impl=object.__new__(TritonMLAImpl), get_attn_backend=lambda: TritonMLABackend,
            kv_cache_dtype="fp8", num_heads=8, num_kv_heads=1, head_size=576,
            _q_scale=scale, _k_scale=scale, _v_scale=scale,
        )  # fmt: skip
        config = make_config(model=model)
        config.parallel_config.tensor_parallel_size = 2
        config.compilation_config.static_forward_context["model.layers.0.attn"] = layer
        workers.append(started(config))
        cache, slots = torch.zeros(1, 16, 576, dtype=torch.uint8), torch.tensor([0])
        layer.impl.do_kv_cache_update(
            rows[:, :512], rows[:, None, 512:], cache, slots, "fp8", scale
        )
    (merged,) = snapshot(*workers).scales.layers
    assert [head.clipped for head in merged.k] == [512]

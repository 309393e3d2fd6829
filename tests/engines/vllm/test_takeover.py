"""The adapter against the real vLLM wheel's registry, layers and backends."""

import os
import subprocess
import sys

import pytest
import torch

from support.vllm_cpu import BLOCK_SIZE, HEAD_SIZE, KV_HEADS, Worker, add_layer, make_config, write

# isort: split
import vllm
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvq_plugin.engines.vllm import BACKENDS, MODEL_BACKENDS
from support.tensors import E4M3, E5M2, assert_same_bytes, oracle_codes


def stock_backend(name):
    return resolve_obj_by_qualname(AttentionBackendEnum[name].value)


@pytest.mark.parametrize("physical_order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["HND", "NHD"])
@pytest.mark.parametrize(
    ("backend", "cache_dtype", "stored"),
    [
        ("FLASH_ATTN", "fp8", E4M3),
        ("TRITON_ATTN", "fp8_e4m3", E4M3),
        ("TRITON_ATTN", "fp8_e5m2", E4M3),  # what its attention reads
        ("FLASHINFER", "fp8", E4M3),
        ("FLASHINFER", "fp8_e5m2", E5M2),
        *((backend, "fp8", E4M3) for backend in MODEL_BACKENDS),
    ],
)
def test_vllms_own_update_op_reaches_our_write(backend, cache_dtype, stored, physical_order):
    config = make_config(cache_dtype)
    layer = add_layer(config, backend)
    assert layer.attn_backend.get_name() == backend
    layer.kv_cache = layer.kv_cache.permute(physical_order).contiguous().permute(physical_order)
    layer._k_scale.fill_(0.3)
    layer._v_scale.fill_(0.02)
    key, value = torch.randn(3, 2 * KV_HEADS, HEAD_SIZE).bfloat16().split(KV_HEADS, dim=1)
    write(config, layer, key, value, [-1, BLOCK_SIZE + 5])

    expected = torch.zeros_like(layer.kv_cache)
    expected[1, :, 5, :HEAD_SIZE] = oracle_codes(key[1], layer._k_scale, stored)
    expected[1, :, 5, HEAD_SIZE:] = oracle_codes(value[1], layer._v_scale, stored)
    assert_same_bytes(layer.kv_cache, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_cache_dtypes_get_the_stock_class_and_no_line(backend, kvq_log):
    config = make_config("bfloat16")
    assert type(add_layer(config, backend).impl) is stock_backend(backend).get_impl_cls()
    Worker(config).load_model()
    assert not kvq_log


def test_one_line_says_what_was_taken_over_and_what_was_left(kvq_log):
    config = make_config(kv_cache_dtype_skip_layers=["1"])
    writer = add_layer(config, index=0)
    left = [
        add_layer(config, index=1),
        add_layer(config, index=2, kv_sharing_target_layer_name=writer.layer_name),
        add_layer(config, stock_backend("TRITON_ATTN"), index=3),
        add_layer(config, index=4, attn_type="encoder_only"),
    ]
    assert not any(getattr(layer.impl, "kvq_writes", False) for layer in left)
    Worker(config).load_model()
    (line,) = kvq_log
    assert (
        "writes the FP8 KV cache of 1 of 4 layers (FLASH_ATTN, float8_e4m3fn); "
        "1 left to vLLM: its cache dtype is auto; "
        "1 left to vLLM: it reads another layer's cache; "
        "1 left to vLLM: the model or another plugin chose TritonAttentionImpl"
    ) in line


def test_an_untested_version_gets_a_warning(monkeypatch, kvq_log):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    config = make_config()
    add_layer(config)
    Worker(config).load_model()
    assert "not 0.99.1" in kvq_log[-1]


def overrides_after(code, **environment):
    script = (
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as B\n"
        "from vllm.v1.attention.backends.registry import register_backend\n"
        f"{code}\n"
        "from vllm.plugins import load_general_plugins; load_general_plugins()\n"
        "print(*[b.get_path().split('.')[0] for b in (B.FLASH_ATTN, B.TRITON_ATTN, B.FLASHINFER)])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, **environment}
    )
    return output.decode().splitlines()[-1].split()


def test_kvq_disable_changes_nothing():
    assert overrides_after("", KVQ_DISABLE="1") == ["vllm"] * 3


def test_another_plugins_backend_stays():
    code = "register_backend(B.TRITON_ATTN, 'other.Backend')"
    assert overrides_after(code) == ["kvq_plugin", "other", "kvq_plugin"]

import json
from importlib.util import find_spec

import pytest

from support.models import save_model
from support.servers import running
from support.vllm_gpu import (
    FLAGS,
    LAYERS,
    MARKS,
    MODEL,
    TAKEOVER,
    assert_same_cache_and_tokens,
    differing_bytes,
    run_both,
)

pytestmark = MARKS


def test_flash_attn_equals_stock(tmp_path):
    assert_same_cache_and_tokens(*run_both(tmp_path, attention_backend="FLASH_ATTN"))


def test_compiled_model_equals_stock(tmp_path):
    stock, ours = run_both(tmp_path, attention_backend="FLASH_ATTN", compilation_config={})
    assert "torch.compile" in ours["log"]
    assert_same_cache_and_tokens(stock, ours)


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_flashinfer_equals_stock(tmp_path):
    stock, ours = run_both(
        tmp_path,
        attention_backend="FLASHINFER",
        attention_config={"use_trtllm_attention": False},
        # FlashInfer has no kernels for pythia's 4 heads of 32, so its weights are cut into 2 of 64.
        hf_overrides={"num_attention_heads": 2},
    )
    assert_same_cache_and_tokens(stock, ours)


def test_mla_equals_stock(tmp_path):
    # A dense DeepSeek with random weights, and the real latent and rotary widths.
    widths = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 128,
    }
    model = save_model(
        tmp_path / "model",
        "deepseek_v2",
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        num_experts_per_tok=2,
        eos_token_id=0,
        **widths,
    )
    stock, ours = run_both(
        tmp_path, model=str(model), attention_backend="TRITON_MLA", enable_prefix_caching=False
    )
    assert_same_cache_and_tokens(stock, ours)


def test_triton_differs_at_most_by_its_approximate_division(tmp_path):
    stock, ours = run_both(tmp_path, attention_backend="TRITON_ATTN")
    written = int(ours["caches"][0].count_nonzero())
    print(f"Bytes that differ, of {written} a layer: {differing_bytes(stock, ours)}")
    # Only here are both engines sure to write the same K and V.
    theirs, mine = (run["first_layer_prompts"].int() for run in (stock, ours))
    assert (theirs != mine).sum() < mine.count_nonzero() / 100
    assert (theirs - mine).abs().max() <= 1


def test_plain_vllm_serve_completes_through_kvq(tmp_path):
    with running(
        ["vllm", "serve", MODEL, "--kv-cache-dtype=fp8", *FLAGS], tmp_path / "s.log"
    ) as server:
        server.wait_until_ready()
        body = {"prompt": "Once upon a", "max_tokens": 8, "ignore_eos": True}
        status, reply = server.request("/v1/completions", body)
        assert server.request("/v1/kvq/status")[0] == 404
    assert status == 200
    assert json.loads(reply)["usage"]["completion_tokens"] == 8
    assert server.log.read_text().count(TAKEOVER) == 1

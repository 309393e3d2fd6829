"""A precise profile in real vLLM, with chunked prefill, prefix caching and CUDA graphs."""

import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from kvq_plugin.sources.text import VERIFICATION_TEXT
from support.commands import KVQ, succeed
from support.models import save_model_with_key_offsets
from support.reordered_models import save_llama4
from support.scoring import tokens_of
from support.servers import running
from support.vllm_gpu import CHAT_MODEL, FLAGS, LAYERS, MARKS, MODEL, STOCK, gap, run_engine

pytestmark = MARKS

SCORING = {
    "uneven_scales": False,
    "max_model_len": 2048,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 2**29,
    "enable_prefix_caching": True,
}


def calibrated(model, folder):
    succeed("calibrate", model, "--recipe", "precise", "-o", folder / "precise.safetensors")
    return {"KVQ_PROFILE": str(folder / "precise.safetensors")}


def with_key_offsets(folder, **overrides):
    shapes = {"num_hidden_layers": 2, "max_position_embeddings": 2048, "eos_token_id": 0}
    return save_model_with_key_offsets(folder, **shapes, **overrides)


def perplexity(run):
    return math.exp(-statistics.mean(run["log_probs"]))


def scoring(model):
    return {
        **SCORING,
        "model": str(model),
        "score": [tokens_of(model, VERIFICATION_TEXT.read_text(), 2047), 128],
    }


def assert_close_to_bf16(folder, model=MODEL, layers=LAYERS, gain=2, **arguments):
    arguments |= scoring(model)
    # Any backend gives the bf16 figure, and FlashInfer would have to compile for it.
    unquantised = {"kv_cache_dtype": "bfloat16"}
    if arguments.get("attention_backend") == "FLASHINFER":
        unquantised["attention_backend"] = "FLASH_ATTN"
    with ThreadPoolExecutor() as pool:
        bf16 = pool.submit(run_engine, folder, "bf16", STOCK, arguments | unquantised)
        stock = pool.submit(run_engine, folder, "stock", STOCK, arguments)
        ours = run_engine(folder, "kvq", calibrated(model, folder), arguments)
        bf16, stock = bf16.result(), stock.result()
    runs = {"bf16": bf16, "stock": stock, "precise": ours}
    for name, run in runs.items():
        print(f"{name}: perplexity {perplexity(run):.2f}")
    assert f"shapes Q and K in {layers}" in ours["log"]
    assert "torch.compile" in ours["log"]
    assert perplexity(ours) < 1.1 * perplexity(bf16)
    errors = [gap(run, bf16) for run in (ours, stock)]
    print(f"From bf16: {errors[0]:.3f} nats a token, and stock FP8 {errors[1]:.3f}")
    assert errors[0] < errors[1] / gain
    for own, whole in zip(ours["cache_bytes"], stock["cache_bytes"], strict=True):
        assert 0.98 * whole <= own <= whole if ours["kvq_reads"] else own == whole

    # Decoding in graphs must give the same after a cached prefix as after a fresh prompt.
    assert ours["again"]["cached_tokens"] >= 256
    assert ours["graph_launches"] > 0
    print(f"After a prefix hit: {gap(ours['again'], ours):.3f} nats a token")
    assert gap(ours["again"], ours) < 0.25


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_perplexity_is_close_to_the_bf16_caches(tmp_path, backend):
    assert_close_to_bf16(tmp_path, attention_backend=backend)


def test_smollm2_under_the_stock_attention(tmp_path, monkeypatch):
    monkeypatch.setenv("KVQ_ATTENTION", "stock")
    assert_close_to_bf16(tmp_path, CHAT_MODEL, layers=30, gain=1.6)


def test_the_backend_of_multimodal_gemma(tmp_path):
    model = with_key_offsets(tmp_path / "model", hidden_size=1024, initializer_range=0.045)
    assert_close_to_bf16(tmp_path, model, layers=2, attention_backend="TRITON_FLASH_ATTN")


def test_llama_4_whose_channels_vllm_reorders(tmp_path):
    model = save_llama4(tmp_path / "model", max_position_embeddings=2048, eos_token_id=0)
    # Stock vLLM 0.36 cannot start this model on FLASH_ATTN with an FP8 cache.
    assert_close_to_bf16(tmp_path, model, layers=4, attention_backend="TRITON_ATTN")


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_flashinfer(tmp_path):
    # It has no kernels for pythia's heads of 32. With random weights, the distance from bf16 tells.
    assert_close_to_bf16(
        tmp_path,
        with_key_offsets(tmp_path / "model", initializer_range=0.06),
        layers=2,
        attention_backend="FLASHINFER",
        attention_config={"use_trtllm_attention": False},
    )


def test_a_compiled_model_caches_its_own_graph_and_restarts_from_it(tmp_path):
    def entries():
        return set(tmp_path.glob("cache/torch_compile_cache/**/rank_0_0"))

    cache = {"VLLM_DISABLE_COMPILE_CACHE": "0", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    with ThreadPoolExecutor() as pool:
        profile = pool.submit(calibrated, MODEL, tmp_path)
        stock = run_engine(tmp_path, "stock", cache | STOCK, scoring(MODEL))
    stocks = entries()
    ours = run_engine(tmp_path, "kvq", cache | profile.result(), scoring(MODEL))
    both = entries()
    print(f"Compiled: perplexity {perplexity(ours):.2f}, without a profile {perplexity(stock):.2f}")
    assert "torch.compile" in ours["log"]
    assert perplexity(ours) < perplexity(stock) / 5
    assert gap(ours["again"], ours) < 0.25

    again = run_engine(tmp_path, "again", cache | profile.result(), scoring(MODEL))
    assert set() < stocks < both == entries()
    # Stock vLLM's two starts can also differ, by 0.08 nats a token. Unshaped keys cost 2.5.
    assert gap(again, ours) < 0.25
    assert perplexity(again) == pytest.approx(perplexity(ours), rel=0.02)


def test_shaping_survives_sleep_and_a_weight_reload(tmp_path):
    arguments = {"uneven_scales": False, "enable_sleep_mode": True, "kv_cache_memory_bytes": 2**31}
    start, *later = run_engine(tmp_path, "kvq", calibrated(MODEL, tmp_path), arguments)["stages"]
    assert later == [start, start]


def test_the_server_shows_each_layers_steps_and_counts(tmp_path):
    command = [*KVQ, "serve", CHAT_MODEL, *FLAGS, f"--kv-cache-memory-bytes={2**26}"]
    with running(command, tmp_path / "log", calibrated(CHAT_MODEL, tmp_path)) as server:
        server.wait_until_ready()
        body = {"prompt": [11, 22, 33, 44, 55], "max_tokens": 8, "ignore_eos": True}
        assert server.request("/v1/completions", body)[0] == 200
        status, layer = (
            json.loads(server.request(f"/v1/kvq/{one}")[1]) for one in ("status", "scales/2")
        )
        chat = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [chat], "max_tokens": 16, "temperature": 0}
        assert b"Paris" in server.request("/v1/chat/completions", body)[1]
    assert (status["kernels"], status["warnings"], layer["q_clipped"]) == ("CUDA", [], 0)
    assert all("feedback" in one["steps"] and one["written_by_kvq"] for one in status["layers"])
    assert layer["tokens"] == 12
    assert all(head["clipped"] == 0 and head["headroom"] > 2 for head in layer["k"])

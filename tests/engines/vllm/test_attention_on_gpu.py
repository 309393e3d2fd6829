"""kvq's attention in real vLLM, with its default compilation. Every figure is of decoded tokens."""

import json

import pytest
import torch

from kvq_plugin.runtime.merge import merge_reports
from support.commands import succeed
from support.models import (
    CAPPED_LOGITS,
    SINKS,
    save_eagle_draft,
    save_model,
    save_model_with_key_offsets,
)
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.vllm_gpu import MARKS, STOCK, run_all

pytestmark = MARKS

OURS = {"KVQ_ATTENTION": "kvq"}


def test_smollm2_at_8192_tokens(tmp_path):
    succeed("calibrate", BASE_MODEL, "--recipe", "precise", "-o", tmp_path / "p")
    tokens = tokens_of(BASE_MODEL, TEXT, 8191)
    arguments = {
        "model": BASE_MODEL,
        "max_model_len": 8192,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 2**31,
        "score": [tokens, 256],
    }
    runs = run_all(
        tmp_path,
        arguments,
        bf16=(STOCK, {"kv_cache_dtype": "bfloat16"}),
        stock=(STOCK, {}),
        flag=(OURS, {}),
        precise=(OURS | {"KVQ_PROFILE": str(tmp_path / "p")}, {}),
    )
    exact = exact_log_probs(BASE_MODEL, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print("KL of decoded tokens:", json.dumps(kl))
    assert kl["flag"] < kl["stock"] / 4
    assert kl["precise"] < 1.6 * kl["bf16"]
    for run in (runs["flag"], runs["precise"]):
        assert "kvq attends in 30 of 30 layers." in run["log"]
        assert "kvq's attention passed its self-test" in run["log"]
        assert "torch.compile" in run["log"]
        assert min(run["kvq_reads"], run["graph_launches"]) > 0
        assert 0.98 <= sum(run["cache_bytes"]) / sum(runs["stock"]["cache_bytes"]) < 1


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", CAPPED_LOGITS),
        ("qwen2", {"hidden_size": 640, "num_attention_heads": 8, "num_key_value_heads": 1}),
        ("gpt_oss", SINKS),
    ],
    ids=["capped logits, a sliding window and heads of 256", "one KV head of 80", "sinks"],
)
def test_other_attention(tmp_path, model_type, overrides):
    model = str(
        save_model(
            tmp_path / "model", model_type, initializer_range=0.06, eos_token_id=0, **overrides
        )
    )
    tokens = tokens_of(model, TEXT, 1023)
    arguments = {
        "model": model,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**29,
        "score": [tokens, 64],
    }
    runs = run_all(
        tmp_path, arguments, stock=(STOCK, {}), ours=(OURS | {"KVQ_RECENT_TOKENS": "100"}, {})
    )
    exact = exact_log_probs(model, tokens, "eager")
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens, {model_type}:", json.dumps(kl))
    assert kl["ours"] < 0.9 * kl["stock"]


def test_key_offsets_never_cost_the_flag_more_than_stock_and_a_fault_leaves_it_stocks(tmp_path):
    model = str(save_model_with_key_offsets(tmp_path / "model", eos_token_id=0))
    tokens = tokens_of(model, TEXT, 1023)
    arguments = {"model": model, "kv_cache_memory_bytes": 2**29, "score": [tokens, 64]}
    runs = run_all(
        tmp_path, arguments, stock=(STOCK, {}), flag=({}, {}), faulty=({}, {"fault": "lengths"})
    )
    exact = exact_log_probs(model, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print("KL of decoded tokens, with key offsets:", json.dumps(kl))
    assert kl["flag"] < 1.1 * kl["stock"]
    assert kl["faulty"] == pytest.approx(kl["stock"], rel=0.1)
    assert "failed its self-test: in a decode" in runs["faulty"]["log"]
    assert runs["faulty"]["kvq_reads"] == 0 < runs["flag"]["kvq_reads"]


def test_a_dummy_start_is_probed_when_its_weights_arrive(tmp_path):
    model = str(save_model_with_key_offsets(tmp_path / "model", eos_token_id=0))
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    tokens = tokens_of(model, TEXT, 1023)
    arguments = {"model": model, "kv_cache_memory_bytes": 2**29, "score": [tokens, 64]}
    late = ({"KVQ_PROFILE": str(tmp_path / "p")}, {"load_format": "dummy", "weights": model})
    runs = run_all(tmp_path, arguments, stock=(STOCK, {}), late=late)
    exact = exact_log_probs(model, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    status = merge_reports([runs["late"]["report"]]).status
    print(f"KL of decoded tokens after a dummy start: {kl}; probe {status.probe_distance}")
    assert kl["late"] < kl["stock"] / 3
    assert (status.probe_distance < 0.08, status.warnings) == (True, [])


def audited(folder, changes, environment=OURS, piece=128):
    """The KL of each stage, the window's state and vLLM's counters, once no entry was stale."""
    tokens = tokens_of(BASE_MODEL, TEXT, 2047)
    arguments = {
        "model": BASE_MODEL,
        "max_model_len": 2048,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 2**31,
        "disable_log_stats": False,
        "audit": [tokens, piece],
    }
    run = run_all(folder, arguments, ours=(environment, changes))["ours"]
    for stage in run["stages"].values():
        assert stage["stale"] == 0 < stage["entries"]
    assert run["sabotaged"]["stale"] > 0
    exact = exact_log_probs(BASE_MODEL, tokens)
    kl = {name: kl_from(exact, stage) for name, stage in run["stages"].items()}
    window = merge_reports([run["report"]]).status.recent_window
    print(f"KL of decoded tokens with {changes}: {kl}; {window}")
    return max(kl.values()), window, run["metrics"]


@pytest.mark.parametrize(
    ("changes", "counter"),
    [
        ({"enable_sleep_mode": True}, "prefix_cache_hits"),
        ({"kv_offloading_size": 1}, "external_prefix_cache_hits"),
    ],
    ids=["sleep", "a connector"],
)
def test_no_stale_entry_is_read_after_prefix_hits(tmp_path, changes, counter):
    kl, window, counters = audited(tmp_path, changes)
    assert counters[f"vllm:{counter}"] > 0
    assert (kl < 0.004, window.share) == (True, 1)


def test_no_stale_entry_is_read_after_rejected_draft_tokens(tmp_path):
    kl, window, counters = audited(
        tmp_path, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}}
    )
    drafted, accepted = (
        counters[f"vllm:spec_decode_num_{one}_tokens"] for one in ("draft", "accepted")
    )
    assert 0 < accepted < drafted
    assert (kl < 0.004, window.share) == (True, 1)


@pytest.mark.parametrize(
    ("backend", "way", "drafts"), [("FLASH_ATTN", "joined", 3), ("TRITON_ATTN", "kvq", 16)]
)
def test_no_stale_entry_is_read_beside_an_eagle_draft(tmp_path, backend, way, drafts):
    draft = save_eagle_draft(tmp_path / "draft", BASE_MODEL, "LlamaForCausalLM")
    speculation = {"method": "eagle", "model": str(draft), "num_speculative_tokens": drafts}
    changes = {"speculative_config": speculation, "attention_backend": backend}
    kl, window, counters = audited(tmp_path, changes, {"KVQ_ATTENTION": way})
    assert counters["vllm:spec_decode_num_draft_tokens"] > 0
    assert (kl < (0.01 if way == "joined" else 0.004), window.share) == (True, 1)


def test_no_stale_entry_is_read_after_preemption_with_too_few_rows(tmp_path):
    # Eight requests outgrow these blocks, and 2% of them holds three windows of 16 tokens.
    changes = {"block_size": 16, "num_gpu_blocks_override": 352, "enable_prefix_caching": False}
    kl, window, counters = audited(tmp_path, changes, OURS | {"KVQ_RECENT_TOKENS": "16"}, 256)
    assert counters["vllm:num_preemptions"] > 0
    assert (kl < 0.01, window.requests) == (True, 3)
    assert 0 < window.share < 1


@pytest.mark.parametrize("options", [{"sliding_window": 12}, {"cap": 3.0, "sinks": True}], ids=str)
def test_flash_attention_joins_the_pieces_of_a_long_prefix(options):
    from functools import partial

    from kvq_plugin.engines.vllm import kernels
    from support.serving import Layer

    kernel = partial(kernels.flash_attention, 3)
    if "sinks" in options:
        options = options | {"sinks": (torch.randn(6, device="cuda") + 3).bfloat16()}
    layer = Layer("cuda", capacity=100, size=64, dtype=torch.bfloat16, kernel=kernel, **options)
    for place, (name, cached) in enumerate({"a": 0, "b": 7, "c": 330}.items()):
        layer.start(name, place, cached)
    layer.step(a=9, b=1, c=40)

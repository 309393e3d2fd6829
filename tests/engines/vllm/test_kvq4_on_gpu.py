"""A kvq4 cache in real vLLM, with its default compilation. Every figure is of decoded tokens."""

import json
import re

import pytest
import transformers

from kvq_plugin.evaluate.recall import recall_text
from kvq_plugin.runtime.merge import merge_reports
from support.commands import simulated_kl_ratio, succeed
from support.models import CAPPED_LOGITS, SINKS, save_eagle_draft, save_model
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.vllm_gpu import MARKS, STOCK, run_all

pytestmark = MARKS

TOPS = ("top_tokens", "top_log_probs")
KVQ4 = {"kv_cache_dtype": "kvq4"}
SMOLLM2 = {
    "model": BASE_MODEL,
    "max_model_len": 8192,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 2**32,
}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("kvq4") / "p"
    succeed("calibrate", BASE_MODEL, "--cache=kvq4", "-o", path)
    return {"KVQ_PROFILE": str(path)}


def test_smollm2_at_8192_tokens_and_its_recall(tmp_path, profile):
    tokens = tokens_of(BASE_MODEL, TEXT, 8191)
    recall = recall_text(transformers.AutoTokenizer.from_pretrained(BASE_MODEL), 2048)
    arguments = SMOLLM2 | {"score": [tokens, 256, recall.tokens]}
    runs = run_all(tmp_path, arguments, stock=(STOCK, {}), ours=(profile, KVQ4))
    exact, copied = exact_log_probs(BASE_MODEL, tokens), [place - 1 for place in recall.copied]
    exact_recall = exact_log_probs(BASE_MODEL, recall.tokens)[copied]
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    recall_kl = {
        name: kl_from(exact_recall, {top: run["other"][top][copied] for top in TOPS})
        for name, run in runs.items()
    }
    print(f"KL of decoded tokens: {kl}; of recalled digits: {recall_kl}")
    assert kl["ours"] < kl["stock"] / 3
    assert recall_kl["ours"] <= recall_kl["stock"]
    ours = runs["ours"]
    assert ours["again"]["cached_tokens"] > 0
    assert kl_from(exact, ours["again"]) < kl["stock"] / 3
    assert "torch.compile" in ours["log"]
    assert min(ours["kvq_reads"], ours["graph_launches"]) > 0
    status = merge_reports([ours["report"]]).status
    assert (status.recent_window.share, status.warnings) == (1, [])


def test_no_more_requests_run_than_have_a_window(tmp_path):
    tokens = tokens_of(BASE_MODEL, TEXT, 4097)
    arguments = SMOLLM2 | KVQ4 | {"kv_cache_memory_bytes": 2**28, "score": [tokens, 16]}
    auto = {"KVQ_PROFILE": "auto", "KVQ_PROFILE_DIR": str(tmp_path)}
    run = run_all(tmp_path, arguments, ours=(auto, {}))["ours"]
    (most,) = re.findall(r"kvq runs at most (\d+) requests at once", run["log"])
    status = merge_reports([run["report"]]).status
    assert int(most) < 256
    assert (status.recent_window.share, status.warnings) == (1, [])


@pytest.mark.parametrize("method", ["ngram", "eagle"])
def test_speculative_decoding(tmp_path, profile, method):
    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "eagle":
        draft = save_eagle_draft(tmp_path / "draft", BASE_MODEL, "LlamaForCausalLM")
        speculation["model"] = str(draft)
    tokens = tokens_of(BASE_MODEL, TEXT, 2047)
    arguments = SMOLLM2 | {"max_model_len": 2048, "score": [tokens, 128]}
    changes = KVQ4 | {"speculative_config": speculation, "disable_log_stats": False}
    run = run_all(tmp_path, arguments, ours=(profile, changes))["ours"]
    kl = kl_from(exact_log_probs(BASE_MODEL, tokens), run)
    print(f"KL of decoded tokens beside {method} drafts: {kl}")
    assert run["metrics"]["vllm:spec_decode_num_draft_tokens"] > 0
    assert kl < 0.006


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", CAPPED_LOGITS),
        ("gpt_oss", SINKS),
    ],
    ids=["capped logits, a sliding window and heads of 256", "sinks"],
)
def test_auto_fits_and_serves_other_attention(tmp_path, model_type, overrides):
    overrides = overrides | {"initializer_range": 0.06, "eos_token_id": 0}
    model = str(save_model(tmp_path / "model", model_type, **overrides))
    tokens = tokens_of(model, TEXT, 1023)
    arguments = {
        "model": model,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**29,
        "score": [tokens, 64],
    }
    auto = {"KVQ_PROFILE": "auto", "KVQ_PROFILE_DIR": str(tmp_path)}
    runs = run_all(tmp_path, arguments, stock=(STOCK, {}), ours=(auto, KVQ4))
    exact = exact_log_probs(model, tokens, "eager")
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens, {model_type}:", json.dumps(kl))
    assert kl["ours"] / kl["stock"] < 1.25 * simulated_kl_ratio(model, tmp_path, TEXT[:1023])

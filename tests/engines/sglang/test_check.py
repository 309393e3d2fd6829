"""`kvq check` with the real SGLang. test_operator.py compares the command with a real start."""

from importlib.util import find_spec

import pytest

from support.check import CONFIGS, FP8_BYTES, check_all

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")

CASES = {
    "kvq4": "KVQ_PROFILE=auto llama --kv-cache-dtype kvq4 --tp 2 --pp-size 2",
    "draft": "llama --speculative-algorithm EAGLE3 --speculative-draft-model-path eagle",
    "ngram": "llama --speculative-algorithm NGRAM",
    "data parallel": "llama --tp 2 --attn-dp-size 2",
    "too large": "too-large",
    "too deep": "too-deep",
    "misspelt": "llama --kv-cache-dtype fp8_e4m3fn",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return check_all(tmp_path_factory.mktemp("check"), "sglang", "h100", CASES, CONFIGS)


def test_kvq4_in_each_stage_of_a_pipeline(outcomes):
    layers, room = outcomes["kvq4"]["layers"], outcomes["kvq4"]["capacity"]
    assert [one["index"] for one in layers if one["is_shaped"] and one["attended_by_kvq"]] == [
        0,
        1,
        2,
        3,
    ]
    assert (room["bytes_per_token"], room["requests_with_window"]) == (2 * 2 * 2 * 66, 1024)


def test_a_draft_has_a_cache_and_is_a_tree_by_default(outcomes):
    assert "drafts a tree" in outcomes["draft"]["layers"][0]["attention_reason"]
    assert outcomes["draft"]["capacity"]["bytes_per_token"] == FP8_BYTES * 5 // 4


def test_ngram_drafts_keep_sglangs_attention(outcomes):
    assert "n-gram" in outcomes["ngram"]["layers"][0]["attention_reason"]


def test_data_parallel_attention_keeps_all_heads_on_each_rank(outcomes):
    assert outcomes["data parallel"]["capacity"]["bytes_per_token"] == FP8_BYTES


@pytest.mark.parametrize(
    ("case", "field", "cause"),
    [
        ("too large", "refusal", "leave no GPU memory"),
        ("too deep", "refusal", "less than or equal to 10000"),
        ("misspelt", "bad_input", "invalid choice: 'fp8_e4m3fn'"),
    ],
)
def test_what_would_not_start(outcomes, case, field, cause):
    assert cause in (outcomes[case].get(field) or ""), outcomes[case]

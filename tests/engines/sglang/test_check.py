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
    "wide heads": "gemma4 --kv-cache-dtype kvq4",
    "split": "llama --prefill-attention-backend triton --decode-attention-backend flashinfer",
    "mla": "mla --tp 2",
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


def test_a_draft_has_a_cache(outcomes):
    assert outcomes["draft"]["capacity"]["bytes_per_token"] == FP8_BYTES * 5 // 4


@pytest.mark.parametrize("case", ["draft", "ngram", "data parallel", "wide heads", "split", "mla"])
def test_kvq_attends_in_every_layer(outcomes, case):
    assert [one["attention_reason"] for one in outcomes[case]["layers"]] == [None] * 4


def test_under_kvq4_heads_of_512_get_fp8(outcomes):
    formats = [one["cache_format"] for one in outcomes["wide heads"]["layers"]]
    assert formats == ["kvq4", "float8_e4m3fn"] * 2


@pytest.mark.parametrize(
    ("card", "backend"),
    [
        ("a100", "flashinfer"),
        ("rtx4090", "flashinfer"),
        ("b200", "trtllm_mha"),
        ("rtx5090", "flashinfer"),
    ],
)
def test_the_card_decides_the_backend_and_kvq_attends_beside_it(tmp_path, card, backend):
    cases = {"fp8": "llama", "kvq4": "llama --kv-cache-dtype kvq4"}
    for outcome in check_all(tmp_path, "sglang", card, cases, CONFIGS).values():
        found = {
            (one["backend"], one["attended_by_kvq"], one["written_by_kvq"])
            for one in outcome["layers"]
        }
        assert found == {(backend, True, True)}, outcome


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

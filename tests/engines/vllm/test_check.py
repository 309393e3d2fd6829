"""`kvq check` with the real vLLM. test_models.py compares the command with a worker's status."""

import json
from pathlib import Path

import pytest
import yaml

from support.check import CONFIGS, FP8_BYTES, LLAMA, check_all, check_command
from support.commands import succeed
from support.models import least_text, save_model

pytest.importorskip("vllm")

RELEASED = json.loads((Path(__file__).parents[2] / "released/83e801c.json").read_text())
SPARSE_MLA = LLAMA | {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "first_k_dense_replace": 4,
    "index_n_heads": 8,
}
WITH_SINKS = LLAMA | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_local_experts": 4,
}
MODELS = CONFIGS | {
    "sparse-mla": SPARSE_MLA,
    "sinks": WITH_SINKS,
    "linear-rope": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
}
DRAFT = '{"method": "eagle3", "model": "eagle", "num_speculative_tokens": "9"}'
NIXL = '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
CASES = {
    "flags": "linear-rope --config c.yaml -tp 4 --kv-cache-dtype-skip-layers 1",
    "kvq4": "KVQ_PROFILE=auto llama --kv-cache-dtype kvq4 -pp 2",
    "32b, stock": "KVQ_PROFILE=none KVQ_ATTENTION=stock qwen3-32b",
    "32b": "qwen3-32b --kv-cache-dtype kvq4",
    "chosen requests": "llama --kv-cache-dtype kvq4 --kv-cache-memory-bytes 1G --max-num-seqs 1024",
    "draft": f"llama --speculative-config '{DRAFT}'",
    "sparse": "sparse-mla",
    "mla, kvq4": "mla --kv-cache-dtype kvq4",
    "peers": f"KVQ_PROFILE=auto llama --kv-transfer-config '{NIXL}'",
    "wide heads": "gemma4 --kv-cache-dtype kvq4",
    "context": "llama --max-model-len 9000",
    "too large": "too-large",
    "too deep": "too-deep",
    "tight": "llama --gpu-memory-utilization 0.02",
    "misspelt": "llama --max-model-len many",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    (folder / "c.yaml").write_text("tensor-parallel-size: 2\nkv_cache_memory_bytes: 1G\n")
    return check_all(folder, "vllm", "h100", CASES, MODELS)


def test_kvq4_sizes_its_windows_by_the_cache_unless_the_operator_chose(outcomes):
    stock, ours = (outcomes[name]["capacity"] for name in ("32b, stock", "32b"))
    print(stock, ours)
    assert ours["tokens"] > 1.8 * stock["tokens"]
    assert ours["requests_with_window"] == pytest.approx(ours["tokens"] / 1280, abs=1)
    assert outcomes["chosen requests"]["capacity"]["requests_with_window"] == 1024


def test_vllm_reads_the_flags_and_the_config(outcomes):
    outcome = outcomes["flags"]
    assert (outcome["cache"], outcome["max_model_len"]) == ("fp8", 4 * 8192)
    assert [layer["written_by_kvq"] for layer in outcome["layers"]] == [True, False, True, True]
    room, size = outcome["capacity"], FP8_BYTES // 4 * 5 // 4
    assert (room["bytes_per_token"], room["is_estimate"]) == (size, False)
    assert 0.98 < room["tokens"] * size / 2**30 < 1


def test_the_json_keeps_its_released_fields(outcomes):
    outcome, released = outcomes["flags"], RELEASED["check_fields"]
    assert outcome.keys() >= released.keys()
    assert outcome["layers"][0].keys() >= set(released["layers"])
    assert outcome["capacity"].keys() >= set(released["capacity"])


def test_kvq4_in_each_stage_of_a_pipeline(outcomes):
    layers, room = outcomes["kvq4"]["layers"], outcomes["kvq4"]["capacity"]
    assert [one["index"] for one in layers if one["is_shaped"] and one["attended_by_kvq"]] == [
        0,
        1,
        2,
        3,
    ]
    assert (room["bytes_per_token"], room["requests_with_window"]) == (2 * 4 * 2 * 66, 1024)


def test_a_draft_has_a_cache_and_kvq_verifies_its_tokens(outcomes):
    outcome = outcomes["draft"]
    assert [layer["index"] for layer in outcome["layers"]] == [0, 1, 2, 3, None]
    assert [layer["attended_by_kvq"] for layer in outcome["layers"]] == [True] * 4 + [False]
    assert outcome["capacity"]["bytes_per_token"] == FP8_BYTES * 5 // 4


def test_under_kvq4_heads_of_512_get_fp8(outcomes):
    layers = [
        (one["cache_format"], one["attended_by_kvq"]) for one in outcomes["wide heads"]["layers"]
    ]
    assert layers == [("kvq4", True), ("float8_e4m3fn", True)] * 2


def test_sparse_mla_has_a_format_of_its_own(outcomes):
    outcome = outcomes["sparse"]
    assert ["fp8_ds_mla" in layer["reason"] for layer in outcome["layers"]] == [True] * 4
    assert outcome["capacity"]["bytes_per_token"] > 4 * 656


@pytest.mark.parametrize(
    ("case", "field", "cause"),
    [
        ("peers", "refusal", "set KVQ_PEERS_PROFILE="),
        ("mla, kvq4", "refusal", "cannot have a kvq4 cache: it uses MLA"),
        ("context", "refusal", "greater than the derived max_model_len"),
        ("too large", "refusal", "No available memory"),
        ("too deep", "refusal", "less than or equal to 10000"),
        ("tight", "cannot_tell", "only a GPU can measure"),
        ("misspelt", "bad_input", "--max-model-len"),
    ],
)
def test_what_would_not_start(outcomes, case, field, cause):
    assert cause in (outcomes[case].get(field) or ""), outcomes[case]


@pytest.mark.newest
def test_the_kubernetes_example_with_a_bundled_profile(tmp_path):
    example = Path(__file__).parents[3] / "configs/kubernetes/vllm.yaml"
    (container,) = next(yaml.safe_load_all(example.read_text()))["spec"]["template"]["spec"][
        "containers"
    ]
    model = save_model(tmp_path / "model", max_position_embeddings=8192)
    succeed("calibrate", model, "--text", least_text(tmp_path), "-o", model / "KVQ.profile")
    outcome = check_command(model, "--profile=bundled", *container["args"][1:])
    assert (outcome["unread_flags"], outcome["max_model_len"]) == ([], 8192)
    assert all(layer["has_profile_scales"] for layer in outcome["layers"])


@pytest.mark.parametrize(
    ("card", "backends"),
    [
        ("a100:40", ("FLASHINFER", "FLASH_ATTN", "TRITON_ATTN")),
        ("rtx4090", ("FLASHINFER", "FLASH_ATTN", "TRITON_ATTN")),
        ("b200", ("FLASHINFER", "FLASHINFER", "FLASHINFER")),
        ("rtx5090", ("FLASHINFER", "FLASH_ATTN", "FLASHINFER")),
    ],
)
@pytest.mark.newest
def test_the_card_decides_the_backend_and_kvq_attends_beside_it(tmp_path, card, backends):
    cases = {"fp8": "llama", "kvq4": "llama --kv-cache-dtype kvq4", "sinks": "sinks"}
    if card == "a100:40":  # Stock vLLM has no FP8 MLA there.
        cases, backends = cases | {"mla": "mla"}, (*backends, "TRITON_MLA")
    outcomes = check_all(tmp_path, "vllm", card, cases, MODELS)
    for outcome, backend in zip(outcomes.values(), backends, strict=True):
        assert not outcome["refusal"], outcome
        assert {(one["backend"], one["attended_by_kvq"]) for one in outcome["layers"]} == {
            (backend, True)
        }
    if card == "a100:40":
        assert 35 < outcomes["fp8"]["capacity"]["tokens"] * FP8_BYTES / 2**30 < 40

"""`kvq check`, on configurations alone. The engines' tests compare it with real start-ups."""

import json

import pytest
import transformers

from kvq_plugin.bench.models import LLAMA_8B
from kvq_plugin.profile.native import save_profile
from support.commands import refusal, run, succeed
from support.models import SHAPES, make_kvq4_profile, make_shaped_profile

YARN = (
    '{"rope_scaling": {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 512}}'
)
PEERS = '--kv-transfer-config={"kv_connector": "NixlConnector"}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    configs = {"tiny": {"model_type": "llama", **SHAPES}, "8b": LLAMA_8B}
    for name in ("gpt_oss", "qwen3_5_text", "nemotron_h", "deepseek_v3", "llama4_text", "gemma3"):
        configs[name] = {"model_type": name}
    for name, config in configs.items():
        transformers.AutoConfig.for_model(**config).save_pretrained(folder / name)
    save_profile(make_shaped_profile(), folder / "precise")
    save_profile(make_kvq4_profile(), folder / "kvq4")
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def checked(*arguments):
    return json.loads(succeed("check", *arguments, "--json"))


def test_it_says_what_is_taken_over_and_what_is_left():
    text = succeed("check", "tiny", "--profile=precise", "--gpu=A100", "--seed", "1", "--port=1")
    rows = [line.split() for line in text.splitlines() if "FLASHINFER   " in line]
    assert rows == [
        ["0-1", "FLASHINFER", "kvq", "vLLM", "shaping"],
        ["2", "FLASHINFER", "kvq", "vLLM", "scales"],
    ]
    assert "All layers: the engine's attention: kvq attends only beside FlashAttention-3" in text
    assert text.endswith("Not considered: --seed.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tiny", "--kv-cache-dtype", "kvq4"], "needs a profile that was fitted for it"),
        (["tiny", "--profile=precise", "--max_model_len", "2K"], "1,024 tokens, not 2,048"),
        (
            ["tiny", "--profile=precise", "--kv-cache-dtype=fp8_e5m2"],
            "use --kv-cache-dtype fp8_e4m3",
        ),
        (["tiny", "--profile=precise", "--hf-overrides", YARN], "RoPE"),
        (["tiny", "--profile=precise", PEERS], "set KVQ_PEERS_PROFILE="),
        (["tiny", "--profile=kvq4", "--gpu=l4"], "only beside FlashAttention-3"),
        (
            ["tiny", "--profile=kvq4", "--engine=sglang", "--enable-hierarchical-cache"],
            "host caches",
        ),
        (["tiny", "--profile=precise", "--engine=sglang", "--attention-backend=fa4"], "not known"),
        (["tiny", "--profile=auto", "-dcp", "2"], "cannot fit inside this engine"),
        (["tiny", "-tp", "3"], "cannot share out 4 query heads"),
        (["8b", "--profile=precise"], "layers 3 against 32"),
        (["deepseek_v3", "--profile=auto", "--kv-cache-dtype=kvq4"], "no attention for MLA"),
    ],
)
def test_a_refusal_exits_with_1_and_its_cause(arguments, cause):
    result = run("check", *arguments)
    assert (result.exit_code, "would refuse to start" in result.stdout) == (1, True)
    assert cause in result.stdout


def test_the_environment_counts_as_at_start_up(monkeypatch):
    drafts = ["--speculative-config.num_speculative_tokens=7"]
    assert "32 query rows" in checked("8b", *drafts)["layers"][0]["attention_reason"]
    monkeypatch.setenv("KVQ_ATTENTION", "kvq")
    monkeypatch.setenv("KVQ_PROFILE", "auto")
    layer = checked("8b", *drafts)["layers"][0]
    assert (layer["attended_by_kvq"], layer["is_shaped"]) == (True, True)
    assert run("check", "8b", "--gpu=l4").exit_code == 1


def test_capacity_by_format_and_parallelism(tmp_path):
    (tmp_path / "flags.yaml").write_text("kv_cache_memory_bytes: 32G\n")
    flags = ["8b", "--profile=auto", "--config", tmp_path / "flags.yaml"]
    bf16, fp8, kvq4 = (
        checked(*flags, f"--kv-cache-dtype={dtype}")["capacity"]
        for dtype in ("auto", "fp8", "kvq4")
    )
    assert (bf16["tokens"], bf16["is_estimate"]) == (2**35 // (32 * 8 * 128 * 2 * 2), False)
    assert 1.96 * bf16["tokens"] < fp8["tokens"] < 2 * bf16["tokens"]
    assert (kvq4["bytes_per_token"], kvq4["requests_with_window"]) == (32 * 8 * 2 * 66, 1024)
    assert checked(*flags, "-tp=2", "-pp=2")["capacity"]["bytes_per_token"] == 16 * 4 * 256
    # 16 GB of weights leave about 60 GiB of an H100.
    estimate = checked("8b")["capacity"]
    assert (estimate["is_estimate"], round(estimate["tokens"], -5)) == (True, 1_000_000)
    assert "No tokens fit beside the weights" in succeed("check", "deepseek_v3")


@pytest.mark.parametrize(
    ("model", "cached", "attended"),
    [
        ("gpt_oss", 36, 36),
        ("qwen3_5_text", 8, 8),
        ("nemotron_h", 1, 1),
        ("deepseek_v3", 61, 0),
        ("llama4_text", 48, 12),
        ("gemma3", 26, 0),
    ],
)
def test_other_architectures(model, cached, attended):
    layers = checked(model, "--kv-cache-memory-bytes=1G")["layers"]
    assert (len(layers), sum(one["attended_by_kvq"] for one in layers)) == (cached, attended)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tiny", "--gpu=x"], "--gpu must be one of h100"),
        (["tiny", "--max-model-len=0"], "positive whole number"),
        (["tiny", "--max-model-len"], "needs a value"),
        (["tiny", "--gpu-memory-utilization=90"], "at most 1"),
        (["tiny", "--hf-overrides={"], "--hf-overrides is not valid JSON"),
        (["."], "cannot read the configuration"),
    ],
)
def test_bad_input_is_told_from_a_refusal(arguments, cause):
    assert cause in refusal("check", *arguments)

"""The flag alone in real vLLM, with its default compilation: a fit, and refits to new weights."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from kvq_plugin.runtime.merge import merge_reports
from support.models import save_model_with_key_offsets
from support.other_weights import save_adapter, with_qwen2_biases
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.vllm_gpu import MARKS, MODEL, STOCK, UNSET, run_all

pytestmark = MARKS

BF16 = (STOCK, {"kv_cache_dtype": "bfloat16"})


@pytest.fixture(autouse=True)
def _store(tmp_path, monkeypatch):
    monkeypatch.setenv("KVQ_PROFILE_DIR", str(tmp_path / "store"))


def folder_of(model):
    return Path(model if Path(model).exists() else snapshot_download(model))


def scored(folder, model, exact_model=None, arguments=None, **variants):
    """Each variant's KL, and its run."""
    tokens = tokens_of(model, TEXT, 2047)
    shared = {"model": str(model), "max_model_len": 2048, "kv_cache_memory_bytes": 2**31}
    runs = run_all(folder, shared | {"score": [tokens, 128]} | (arguments or {}), **variants)
    exact = exact_log_probs(exact_model or model, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens in {Path(model).name}:", json.dumps(kl))
    return kl, runs


def test_pythia_is_as_accurate_as_with_bf16(tmp_path):
    kl, _ = scored(tmp_path, MODEL, bf16=BF16, flag=(UNSET, {}))
    assert kl["flag"] < 2 * kl["bf16"]


def test_qwen2s_biases_do_no_harm_nor_does_a_dummy_start(tmp_path):
    model = with_qwen2_biases(folder_of(BASE_MODEL), tmp_path / "biased")
    pushed = (UNSET, {"load_format": "dummy", "weights": str(model)})
    kl, runs = scored(
        tmp_path, model, bf16=BF16, stock=(STOCK, {}), flag=(UNSET, {}), pushed=pushed
    )
    assert kl["flag"] < 2 * kl["bf16"] < kl["stock"]
    assert kl["pushed"] < 1.3 * kl["flag"]
    status = merge_reports([runs["pushed"]["report"]]).status
    assert (status.refits, status.warnings) == (1, [])


def test_a_lora_adapter_is_no_worse_than_under_stock_fp8(tmp_path):
    model, merged = folder_of(BASE_MODEL), tmp_path / "merged"
    adapter = save_adapter(model, tmp_path / "adapter", merged)
    arguments = {"enable_lora": True, "adapter": str(adapter)}
    kl, _ = scored(tmp_path, model, merged, arguments, stock=(STOCK, {}), flag=(UNSET, {}))
    assert kl["flag"] < kl["stock"] < 0.1


@pytest.mark.parametrize(
    ("changes", "most"),
    [({}, 0.5), ({"kv_cache_dtype": "kvq4"}, 1), ({"attention_backend": "TRITON_ATTN"}, 0.7)],
    ids=["fp8", "kvq4", "fixed scales"],
)
def test_fifty_updates_under_load(tmp_path, changes, most):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=2)
    arguments = {"model": str(model), "load_format": "dummy", "dtype": "float16"}
    arguments |= {"kv_cache_memory_bytes": 2**28, "updates": {"updates": 50, "most": most}}
    memory = run_all(tmp_path, arguments, flag=(UNSET, changes))["flag"]["memory"]
    print("Bytes in use after each tenth update, and at the end:", memory[::10])
    assert memory[-1] < memory[1] + 2**20

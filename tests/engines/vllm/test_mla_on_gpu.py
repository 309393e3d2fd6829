"""MLA in real vLLM, with the flag alone and its default compilation, on a small trained model."""

import json
import shutil

import pytest

from kvq_plugin.runtime.merge import merge_reports
from support import trained_mla
from support.scoring import exact_log_probs, kl_from
from support.vllm_gpu import MARKS, STOCK, UNSET, run_all

pytestmark = MARKS

ENGINE = {
    "max_model_len": 4096,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**30,
    "compilation_config": {"cudagraph_capture_sizes": [32, 96]},
}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained_mla.on_gpu(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def drafting(model, tmp_path_factory):
    copy = shutil.copytree(model, tmp_path_factory.mktemp("mtp"), dirs_exist_ok=True)
    return MTP | {"model": str(trained_mla.add_mtp_layer(copy))}


@pytest.mark.parametrize("backend", ["FLASHMLA", "TRITON_MLA"])
def test_decoded_tokens_have_far_less_kl_than_stocks(tmp_path, model, drafting, backend):
    default = UNSET | {"KVQ_PROFILE_DIR": str(tmp_path)}
    own, joined = (default | {"KVQ_ATTENTION": way} for way in ("kvq", "joined"))
    tokens = trained_mla.texts(model)[1][:4064]
    arguments = ENGINE | {"model": str(model), "attention_backend": backend, "score": [tokens, 128]}
    ways = {"own": (own, {}), "drafting": (own, drafting)}
    ways |= {"joined": (joined, {})} if backend == "FLASHMLA" else {}
    bf16 = (STOCK, {"kv_cache_dtype": "bfloat16"})
    runs = run_all(tmp_path, arguments, bf16=bf16, stock=(STOCK, {}), **ways)
    exact = exact_log_probs(model, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens on {backend}:", json.dumps(kl))
    for name in ways:
        status = merge_reports([runs[name]["report"]]).status
        served = {(one.attended_by_kvq, one.joined_from) for one in status.layers if one.steps}
        assert (served, status.warnings) == ({(True, 1 if name == "joined" else None)}, [])
        assert runs[name]["graph_launches"] > 0
        assert kl[name] < kl["stock"] / 4


def test_no_stale_entry_is_read(tmp_path, model, drafting):
    arguments = ENGINE | {"audit": [trained_mla.texts(model)[1][:1024], 64]}
    arguments |= {"model": str(model), "disable_log_stats": False}
    ours = {"KVQ_ATTENTION": "kvq", "KVQ_PROFILE": "none"}
    for run in run_all(tmp_path, arguments, plain=(ours, {}), mtp=(ours, drafting)).values():
        assert all(one["stale"] == 0 < one["entries"] for one in run["stages"].values())
        assert run["sabotaged"]["stale"] > 0

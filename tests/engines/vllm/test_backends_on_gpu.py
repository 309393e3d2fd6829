"""kvq's attention beside each of vLLM's backends, and in each family of models, by default."""

import functools
import json

import pytest
import torch

from kvq_plugin.runtime.merge import merge_reports
from support.commands import simulated_kl
from support.families import FAMILIES
from support.models import save_eagle_draft
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.serving import Layer
from support.vllm_gpu import MARKS, STOCK, UNSET, run_all

pytestmark = MARKS

KVQ4 = {"kv_cache_dtype": "kvq4"}


def status_of(run):
    return merge_reports([run["report"]]).status


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def test_smollm2_at_8192_tokens_with_and_without_drafts(tmp_path, backend):
    draft = str(save_eagle_draft(tmp_path / "draft", BASE_MODEL, "LlamaForCausalLM"))

    def drafting(tokens):
        options = {"method": "eagle", "model": draft, "num_speculative_tokens": tokens}
        return {"speculative_config": options}

    default = UNSET | {"KVQ_PROFILE_DIR": str(tmp_path)}
    own, joined = (default | {"KVQ_ATTENTION": way} for way in ("kvq", "joined"))
    tokens = tokens_of(BASE_MODEL, TEXT, 8160)
    arguments = {
        "model": BASE_MODEL,
        "attention_backend": backend,
        "max_model_len": 8192,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 2**31,
        "compilation_config": {"cudagraph_capture_sizes": [32, 128, 256]},
        "score": [tokens, 256],
    }
    runs = run_all(
        tmp_path,
        arguments,
        stock=(STOCK, {}),
        own=(own, {}),
        joined=(joined, {}),
        kvq4=(default, KVQ4),
        own_drafting=(own, drafting(7)),
        joined_drafting=(joined, drafting(3)),
    )
    exact = exact_log_probs(BASE_MODEL, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens on {backend}:", json.dumps(kl))
    for name, gain in {"own": 18, "joined": 12, "kvq4": 4}.items():
        assert kl[name] < kl["stock"] / gain
        assert kl.get(f"{name}_drafting", 0) < 1.3 * kl[name]
    for name, run in list(runs.items())[1:]:
        status = status_of(run)
        served = {(one.backend, one.attended_by_kvq, one.joined_from) for one in status.layers[:30]}
        assert served == {(backend, True, 1 if "joined" in name else None)}
        assert (status.warnings, run["graph_launches"] > 0) == ([], True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_served_in_every_layer_as_the_references_would(tmp_path, family):
    model = str(FAMILIES[family](tmp_path / "model"))
    tokens = tokens_of(model, TEXT, 1023)
    arguments = {
        "model": model,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**30,
        "score": [tokens, 64],
        "image": family == "gemma3",
    }
    stores = {name: UNSET | {"KVQ_PROFILE_DIR": str(tmp_path / name)} for name in ("fp8", "kvq4")}
    runs = run_all(
        tmp_path,
        arguments,
        bf16=(STOCK, {"kv_cache_dtype": "bfloat16"}),
        fp8=(stores["fp8"], {}),
        kvq4=(stores["kvq4"], KVQ4),
    )
    exact = exact_log_probs(model, tokens, "eager")
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    simulated = {name: simulated_kl(model, tmp_path / name, TEXT[:1023]) for name in stores}
    print(f"KL of decoded tokens, {family}: {kl}; of the references: {simulated}")
    for name in stores:
        assert [
            one.attention_reason for one in status_of(runs[name]).layers if one.attention_reason
        ] == []
        assert kl[name] < 1.5 * (kl["bf16"] + simulated[name]["profile"])
        if arguments["image"]:
            gap = (runs[name]["image"] - runs["bf16"]["image"]).abs().mean()
            print(f"Log-probabilities of a prompt with an image differ by {gap}")
            assert gap < 0.1


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 12}, {"sinks": True}], ids=str)
def test_flash_attention_is_joined_with_the_window_and_sees_images(version, options):
    from kvq_plugin.engines.vllm import kernels

    if "sinks" in options:
        options = {"sinks": (torch.randn(6, device="cuda") + 3).bfloat16()}
    layer = Layer(
        "cuda",
        capacity=100,
        size=128,
        dtype=torch.bfloat16,
        scale=0.05,
        kernel=functools.partial(kernels.flash_attention, version),
        paged_kernel=functools.partial(kernels.paged_flash_attention, version, 0),
        **options,
    )
    for place, (name, cached) in enumerate({"a": 0, "b": 7, "c": 330}.items()):
        layer.start(name, place, cached, images=[range(cached + 3, cached + 9)])
    layer.step(a=2, b=1, c=40)
    layer.step(a=9, b=1, c=3)

"""Prefill that leaves a long prefix to vLLM's FP8 kernel."""

import functools
import os

import pytest
import torch

from kvq_plugin.ops.attention.prefill_plan import LongPrefix
from support.processes import forked_after_importing
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.serving import Layer
from support.vllm_gpu import MARKS

pytestmark = MARKS

CHUNK, TOP = 2048, 20


@pytest.mark.parametrize("version", [3, 4])
def test_flash_attention_reads_the_older_keys_of_several_chunks(version):
    from kvq_plugin.engines.vllm import kernels

    layer = Layer(
        "cuda",
        size=128,
        dtype=torch.bfloat16,
        scale=0.05,
        kernel=functools.partial(kernels.flash_attention, version),
        paged_kernel=functools.partial(kernels.paged_flash_attention, version, 0),
        long_prefix=LongPrefix(50, 12, pairs=1),
    )
    for place, (name, cached) in enumerate({"a": 330, "b": 50, "c": 7, "d": 99}.items()):
        layer.start(name, place, cached)
    layer.step(a=10, b=15, c=20, d=150)


@forked_after_importing("torch")
def test_the_error_is_near_that_of_a_dequantised_prefix(tmp_path):
    os.environ |= {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path)}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    engine = LLM(
        BASE_MODEL,
        kv_cache_dtype="fp8",
        max_num_batched_tokens=CHUNK,
        max_num_seqs=4,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.05,
        compilation_config={"cudagraph_capture_sizes": [1]},
    )
    modules = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    layers = [module.impl.kvq.attention for module in modules]
    assert {layer.long_prefix for layer in layers} == {LongPrefix()}
    tokens = tokens_of(BASE_MODEL, TEXT, 8191)
    exact, kl = exact_log_probs(BASE_MODEL, tokens)[CHUNK:], {}
    # The model's context is shorter than the prefix that is joined by default.
    for name, long_prefix in {"dequantised": None, "joined": LongPrefix(CHUNK, pairs=1)}.items():
        for layer in layers:
            layer.long_prefix = long_prefix
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=TOP, detokenize=False)
        (reply,) = engine.generate([tokens], sampling)
        rows = [
            sorted(row.items(), key=lambda one: one[1].rank)
            for row in reply.prompt_logprobs[CHUNK + 1 :]
        ]
        top = torch.tensor([[(token, one.logprob) for token, one in row[:TOP]] for row in rows])
        kl[name] = kl_from(exact, {"top_tokens": top[..., 0].long(), "top_log_probs": top[..., 1]})
    print(f"KL of a prompt's later chunks: {kl}")
    assert kl["dequantised"] != kl["joined"] < 1.3 * kl["dequantised"]

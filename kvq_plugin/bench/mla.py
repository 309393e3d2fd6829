"""The MLA write, with DeepSeek's widths, against vLLM's `concat_and_cache_mla`."""

import importlib
from collections.abc import Iterator

import torch

from kvq_plugin.bench.results import KVQ, VLLM, VLLM_UNSCALED, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.bench.write import BLOCK_SIZE, MAX_SLOTS, TOKENS, random_slots
from kvq_plugin.ops.cache.mla import write_mla

LATENT, ROPE = 512, 64
SUITE = "MLA"


def measure() -> Iterator[Measurement]:
    return (_measure_case(tokens) for tokens in TOKENS)


def _measure_case(tokens: int) -> Measurement:
    importlib.import_module("vllm._C_stable_libtorch")
    stock = torch.ops._C_cache_ops.concat_and_cache_mla.default
    width = LATENT + ROPE
    sets = input_sets(tokens * width * 3)
    latents = torch.randn(sets, tokens, LATENT, dtype=torch.bfloat16, device="cuda")
    ropes = torch.randn(sets, tokens, ROPE, dtype=torch.bfloat16, device="cuda")
    slots = [random_slots(tokens, MAX_SLOTS) for _ in range(sets)]
    cache = torch.empty(
        MAX_SLOTS // BLOCK_SIZE, BLOCK_SIZE, width, dtype=torch.uint8, device="cuda"
    )
    scale = torch.tensor([0.03], device="cuda")

    calls: dict[str, Call] = {
        KVQ: lambda i: write_mla(latents[i], ropes[i], cache, slots[i], scale),
        VLLM: lambda i: stock(latents[i], ropes[i], cache, slots[i], "fp8", scale),
    }
    # Newer vLLMs have a faster path for a scale of 1.
    if "skip_scale" in str(stock._schema):
        calls[VLLM_UNSCALED] = lambda i: stock(
            latents[i], ropes[i], cache, slots[i], "fp8", scale, True
        )
    timings = time_calls(calls, sets=sets, rows=tokens)
    return Measurement(SUITE, f"{LATENT}+{ROPE}", tokens, tokens * width * 3, timings)

"""Generates in a real vLLM engine, and saves its tokens, its cache and the kernels that ran.

Usage: vllm_probe.py OUTPUT ENGINE_ARGUMENTS_AS_JSON
"""

import json
import os
import sys

import torch

PROMPTS = [
    "The lighthouse keeper counted the ships each night, and",
    "def fibonacci(n):\n    ",
    "Rivers shape the land in three ways. " * 12,
]


def use_uneven_scales():
    """Stands in for a checkpoint's scales, in stock vLLM and under the plugin alike."""
    from vllm.model_executor.layers.attention import Attention

    process = Attention.process_weights_after_loading

    def process_and_scale(layer, *args):
        process(layer, *args)
        index = int(layer.layer_name.split(".layers.")[1].split(".")[0])
        for side, scale in (("q", 1.7), ("k", 0.31 + 0.13 * index), ("v", 0.023 + 0.007 * index)):
            getattr(layer, f"_{side}_scale").fill_(scale)
            setattr(layer, f"_{side}_scale_float", scale)

    Attention.process_weights_after_loading = process_and_scale


def main(output, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    use_uneven_scales()
    engine = LLM(**json.loads(arguments))
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    for layer in layers:
        layer.kv_cache.zero_()
    engine.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=1))
    first_layer_prompts = next(iter(layers)).kv_cache.view(torch.uint8).cpu()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replies = engine.generate(
            PROMPTS, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
        )
    names = [event.name for event in profile.events()]
    result = {
        "tokens": [list(reply.outputs[0].token_ids) for reply in replies],
        "caches": [layer.kv_cache.view(torch.uint8).cpu() for layer in layers],
        "first_layer_prompts": first_layer_prompts,
        "kvq_writes": sum("kvq::" in name for name in names),
        "stock_writes": sum("reshape_and_cache" in name for name in names),
        "graph_launches": sum("cudaGraphLaunch" in name for name in names),
    }
    torch.save(result, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # The engine's teardown is slow, and not under test.

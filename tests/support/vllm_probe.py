"""Generates in a real vLLM engine, and saves its tokens, its cache and the kernels that ran.

Usage: vllm_probe.py OUTPUT ENGINE_ARGUMENTS_AS_JSON
Among the arguments, "uneven_scales" and "score" are the probe's own.
With sleep mode on, it sleeps instead.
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


def use_uneven_scales(layer_class):
    """Stands in for a checkpoint's scales, in stock vLLM and under the plugin alike."""
    process = layer_class.process_weights_after_loading

    def process_and_scale(layer, *args):
        process(layer, *args)
        index = int(layer.layer_name.split(".layers.")[1].split(".")[0])
        for side, scale in (("q", 1.7), ("k", 0.31 + 0.13 * index), ("v", 0.023 + 0.007 * index)):
            getattr(layer, f"_{side}_scale").fill_(scale)
            setattr(layer, f"_{side}_scale_float", scale)

    layer_class.process_weights_after_loading = process_and_scale


def scales_of(layers):
    return [
        {side: getattr(layer, f"_{side}_scale").flatten().tolist() for side in "qkv"}
        for layer in layers
    ]


def generate(engine, tokens):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return [list(reply.outputs[0].token_ids) for reply in engine.generate(PROMPTS, sampling)]


def sleep_and_reload(engine, layers):
    """The scales and the tokens at the start, and after each way of losing them."""
    yield scales_of(layers), generate(engine, 24)
    engine.sleep(level=1)
    engine.wake_up()
    yield scales_of(layers), generate(engine, 24)
    engine.sleep(level=2)
    engine.wake_up(tags=["weights"])
    engine.collective_rpc("reload_weights")
    engine.wake_up(tags=["kv_cache"])
    yield scales_of(layers), generate(engine, 24)


def log_probs_of(engine, tokens):
    from vllm import SamplingParams

    (reply,) = engine.generate(
        {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0)
    )
    return [
        found[token].logprob
        for token, found in zip(tokens[1:], reply.prompt_logprobs[1:], strict=True)
    ]


def score(engine):
    """Log-probabilities of unseen text, and of a reply both as decoded and as a prompt."""
    from vllm import SamplingParams

    from kvq_plugin.sources.text import VERIFICATION_TEXT

    text = engine.get_tokenizer().encode(VERIFICATION_TEXT.read_text())
    scores = log_probs_of(engine, text[:2047]) + log_probs_of(engine, text[2047:4094])
    sampling = SamplingParams(max_tokens=64, ignore_eos=True, logprobs=0, seed=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        (reply,) = engine.generate({"prompt_token_ids": text[:300]}, sampling)
    tokens, found = list(reply.outputs[0].token_ids), reply.outputs[0].logprobs
    decoded = [one[token].logprob for token, one in zip(tokens, found, strict=True)]
    return {
        "prompt_log_probs": scores,
        "decoding": (decoded, log_probs_of(engine, text[:300] + tokens)[-len(tokens) :]),
        "cached_tokens": reply.num_cached_tokens,
        "graph_launches": sum("cudaGraphLaunch" in event.name for event in profile.events()),
    }


def main(output, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    arguments = json.loads(arguments)
    if arguments.pop("uneven_scales"):
        use_uneven_scales(Attention)
        use_uneven_scales(MLAAttention)
    scores = arguments.pop("score", False)
    engine = LLM(**arguments)
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    if arguments.get("enable_sleep_mode"):
        return torch.save({"stages": list(sleep_and_reload(engine, layers))}, output)
    if scores:
        cache_bytes = [layer.kv_cache.nbytes for layer in layers]
        return torch.save({**score(engine), "cache_bytes": cache_bytes}, output)
    for layer in layers:
        layer.kv_cache.zero_()
    generate(engine, 1)
    first_layer_prompts = next(iter(layers)).kv_cache.view(torch.uint8).cpu()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tokens = generate(engine, 24)
    names = [event.name for event in profile.events()]
    result = {
        "tokens": tokens,
        "scales": scales_of(layers),
        "caches": [layer.kv_cache.view(torch.uint8).cpu() for layer in layers],
        "first_layer_prompts": first_layer_prompts,
        "kvq_writes": sum("kvq::" in name for name in names),
        "stock_writes": sum("_and_cache" in name for name in names),
        "graph_launches": sum("cudaGraphLaunch" in name for name in names),
    }
    return torch.save(result, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # The engine's teardown is slow, and not under test.

"""Generates in a real vLLM engine, and saves its tokens, its cache and the kernels that ran.

Usage: vllm_probe.py OUTPUT ENGINE_ARGUMENTS_AS_JSON
Some arguments are the probe's own: "uneven_scales", "fault", "weights" to load after the start,
"updates" with vllm_trainer's options, "adapter" for every request, "image", "score" and "audit".
The last two are a text and a piece length, and "score" may add a second text. Otherwise, with sleep
mode on, it sleeps instead.
"""

import functools
import json
import os
import sys
from pathlib import Path

import torch

from support.vllm_faults import plant

TOP = 20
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


def decode_along(engine, text, piece):
    """Decodes every token of the text after the first, in requests of `piece` tokens that each have
    all earlier ones as their prompt. Prompt log-probabilities would not show the cache."""
    from vllm import SamplingParams

    starts = range(1, len(text), piece)
    replies = engine.generate(
        [{"prompt_token_ids": text[:start]} for start in starts],
        [
            SamplingParams(
                max_tokens=piece,
                logprobs=TOP,
                trace_decode_token_ids=text[start:][:piece],
                detokenize=False,
            )
            for start in starts
        ],
    )
    found = [one for reply in replies for one in reply.outputs[0].logprobs]
    tops = [
        sorted(((value.logprob, token) for token, value in one.items()), reverse=True)[:TOP]
        for one in found
    ]
    return {
        "log_probs": [one[token].logprob for token, one in zip(text[1:], found, strict=True)],
        "top_log_probs": torch.tensor(tops)[..., 0],
        "top_tokens": torch.tensor(tops)[..., 1].long(),
        "cached_tokens": sum(reply.num_cached_tokens for reply in replies),
    }


def prompt_with_an_image(engine):
    """Its log-probabilities. Those of the image's tokens depend on the ones after them."""
    from PIL import Image
    from vllm import SamplingParams

    image = Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 50).convert("RGB")
    prompt = {"prompt": "A <boi> it is.", "multi_modal_data": {"image": image}}
    (reply,) = engine.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return torch.tensor([next(iter(one.values())).logprob for one in reply.prompt_logprobs[1:]])


def kernel_counts(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = run()
    names = [event.name for event in profile.events()]
    return result, {
        "kvq_writes": sum("kvq::" in name for name in names),
        "kvq_reads": sum("kvq::" in name and "attend_" in name for name in names),
        "stock_writes": sum("_and_cache" in name for name in names),
        "graph_launches": sum("cudaGraphLaunch" in name for name in names),
    }


def score(engine, text, piece, other_text=None):
    first = decode_along(engine, text, piece)
    _, counts = kernel_counts(lambda: generate(engine, 4))
    (report,) = engine.collective_rpc(lambda worker: getattr(worker, "kvq_report", str)())
    return {
        **first,
        **counts,
        "again": decode_along(engine, text, piece),
        "other": other_text and decode_along(engine, other_text, piece),
        "report": report,
        "metrics": counters_of(engine) if engine.llm_engine.log_stats else {},
    }


def audited(engine, layers, text, piece):
    """The same text in each state that could leave a stale entry."""
    from support.vllm_audit import Audit

    (worker,) = engine.collective_rpc(lambda worker: worker)
    *_, last = (
        one for one in layers if hasattr(one.impl, "kvq") and one.impl.kvq.attention
    )  # and no draft's
    audit, stages = Audit(worker, last), {}

    def run(name, tokens):
        stages[name] = {**decode_along(engine, tokens, piece), **audit.take()}

    run("fresh", text)
    run("prefix hits", text)
    engine.reset_prefix_cache()
    run("after a reset", text)
    if engine.llm_engine.model_config.enable_sleep_mode:
        engine.sleep(level=1)
        engine.wake_up()
        run("after sleep", text)
    status = worker.kvq_report()
    audit.is_sabotaged = True
    generate(engine, 8)
    return {
        "stages": stages,
        "report": status,
        "metrics": counters_of(engine),
        "sabotaged": audit.take(),
    }


def counters_of(engine):
    counters = {}
    for metric in engine.get_metrics():
        counters[metric.name] = counters.get(metric.name, 0) + getattr(metric, "value", 0)
    return counters


def main(output, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    arguments = json.loads(arguments)
    if arguments.pop("uneven_scales"):
        use_uneven_scales(Attention)
        use_uneven_scales(MLAAttention)
    if fault := arguments.pop("fault", None):
        plant(fault).start()
    weights, updates, adapter = (
        arguments.pop(one, None) for one in ("weights", "updates", "adapter")
    )
    scored, audit, image = (arguments.pop(one, None) for one in ("score", "audit", "image"))
    engine = LLM(**arguments, enable_trace_replay=True) if scored or audit else LLM(**arguments)
    if updates:
        from support.vllm_trainer import follow_updates

        folder = Path(output).with_suffix("")
        memory = follow_updates(engine, Path(arguments["model"]), folder, **updates)
        return torch.save({"memory": memory}, output)
    if adapter:
        from vllm.lora.request import LoRARequest

        engine.generate = functools.partial(
            engine.generate, lora_request=LoRARequest("a", 1, adapter)
        )
    if weights:
        engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        engine.collective_rpc("reload_weights", kwargs={"weights_path": weights})
    modules = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    layers = [one for one in modules if hasattr(one, "kv_cache_dtype")]  # and no experts
    if audit:
        return torch.save(audited(engine, layers, *audit), output)
    if arguments.get("enable_sleep_mode"):
        return torch.save({"stages": list(sleep_and_reload(engine, layers))}, output)
    if scored:
        cache_bytes = [layer.kv_cache.nbytes for layer in layers]
        found = {"cache_bytes": cache_bytes, "image": image and prompt_with_an_image(engine)}
        return torch.save(score(engine, *scored) | found, output)
    for layer in layers:
        layer.kv_cache.zero_()
    generate(engine, 1)
    first_layer_prompts = next(iter(layers)).kv_cache.view(torch.uint8).cpu()
    tokens, counts = kernel_counts(lambda: generate(engine, 24))
    result = {
        "tokens": tokens,
        "scales": scales_of(layers),
        "caches": [layer.kv_cache.view(torch.uint8).cpu() for layer in layers],
        "first_layer_prompts": first_layer_prompts,
        **counts,
    }
    return torch.save(result, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # The engine's teardown is slow, and not under test.

"""Runs `kvq check` in a fresh process, since it must be the first to import the engine."""

import json
import os
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from kvq_plugin.engines.dry_run import run
from kvq_plugin.engines.dry_run.cards import card_named
from kvq_plugin.engines.dry_run.outcome import Outcome
from kvq_plugin.errors import InputError
from support.commands import KVQ

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
}
EAGLE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 512,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
}
MLA = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
}
FP8_BYTES = 4 * 4 * 2 * 128  # of one of its tokens
CONFIGS = {
    "llama": LLAMA,
    "eagle": LLAMA | EAGLE,
    "gemma4": LLAMA | GEMMA4,
    "mla": LLAMA | MLA,
    "qwen3-32b": LLAMA
    | {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "too-large": LLAMA | {"intermediate_size": 2**22},
    "too-deep": LLAMA | {"num_hidden_layers": 10**9},
}


def check_command(*arguments):
    done = subprocess.run([*KVQ, "check", *map(str, arguments), "--json"], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def check_all(folder, engine, gpu, cases, configs):
    """Outcomes by name, for the price of one import. A case is `[KVQ_NAME=x] MODEL [FLAGS]`."""
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    environment = {name: one for name, one in os.environ.items() if not name.startswith("KVQ_")}
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", __name__, engine, gpu, *cases.values()]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return dict(zip(cases, json.loads((folder / "outcomes.json").read_text()), strict=True))


def _check(adapter, case):
    words, outcome = shlex.split(case), Outcome(engine=adapter.ENGINE)

    def start():
        while words[0].startswith("KVQ_"):
            os.environ.update([words.pop(0).split("=")])
        return run.start(adapter, words, None, outcome)

    try:
        return run.in_child(start, outcome).model_dump()
    except InputError as error:
        return {"bad_input": str(error)}


# What each case would otherwise import for itself.
_IMPORTS = {
    "vllm": (
        "vllm.entrypoints.common.cli_args",
        "vllm.model_executor.models.llama",
        "vllm.v1.engine.core",
        "kvq_plugin.engines.vllm.worker",
        "kvq_plugin.engines.vllm.flash_attn",
        "kvq_plugin.engines.vllm.flashinfer",
    ),
    "sglang": ("sglang.srt.models.llama", "sglang.srt.layers.attention.flashattention_backend"),
}

if __name__ == "__main__":
    _, engine, gpu, *cases = sys.argv
    adapter = import_module(f"kvq_plugin.engines.{engine}.dry_run")
    run.prepare(adapter, card_named(gpu))
    for name in _IMPORTS[engine]:
        import_module(name)
    Path("outcomes.json").write_text(json.dumps([_check(adapter, case) for case in cases]))
    os._exit(0)

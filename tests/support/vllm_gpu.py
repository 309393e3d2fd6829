"""Runs real vLLM with real weights, by default with its own compilation and graphs.

KVQ_TEST_MODEL and KVQ_TEST_CHAT_MODEL name local copies of pythia-14m and SmolLM2-135M-Instruct.
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import vllm_probe

MARKS = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]
MODEL = os.environ.get("KVQ_TEST_MODEL", "EleutherAI/pythia-14m")
CHAT_MODEL = os.environ.get("KVQ_TEST_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
STOCK = {"KVQ_DISABLE": "1"}
UNSET = {"KVQ_PROFILE": ""}
LAYERS = 6
TAKEOVER = f"FP8 KV cache of {LAYERS} of {LAYERS} layers"
ENGINE = {
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 2**23,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 1024,
    "max_num_seqs": 4,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
# Inductor tunes its kernels by timing, so two compiled engines need not give the same bytes.
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]}
DEFAULTS = {
    "uneven_scales": False,
    "max_num_seqs": None,
    "compilation_config": {"cudagraph_capture_sizes": [4, 16, 32]},
}


def run_engine(folder, name, environment, arguments):
    output, log = folder / f"{name}.pt", folder / f"{name}.log"
    arguments = {"model": MODEL, "kv_cache_dtype": "fp8", **ENGINE, **arguments}
    # A compiled graph is not shared between the two engines.
    environment = {**os.environ, "VLLM_DISABLE_COMPILE_CACHE": "1", **environment}
    with log.open("w") as file:
        command = [sys.executable, "-m", vllm_probe.__name__, output, json.dumps(arguments)]
        tests = Path(vllm_probe.__file__).parents[1]
        run = subprocess.run(
            command, cwd=tests, env=environment, stdout=file, stderr=file, timeout=900
        )
    assert run.returncode == 0, log.read_text()[-6000:]
    return {**torch.load(output), "log": log.read_text()}


def run_all(folder, arguments, **variants):
    """Each variant is its environment, and what it changes in the arguments."""
    with ThreadPoolExecutor() as pool:
        runs = {
            name: pool.submit(run_engine, folder, name, environment, DEFAULTS | arguments | changes)
            for name, (environment, changes) in variants.items()
        }
        return {name: run.result() for name, run in runs.items()}


def run_both(folder, *, profile=None, stock_only=None, **arguments):
    """Stock vLLM's run and kvq's, after checking who wrote each cache."""
    arguments = {"uneven_scales": profile is None, "compilation_config": UNCOMPILED, **arguments}
    environment = {
        "KVQ_DISABLE": "0",
        "KVQ_ATTENTION": "stock",
        "KVQ_PROFILE": str(profile or "none"),
    }
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(
            run_engine, folder, "stock", {"KVQ_DISABLE": "1"}, arguments | (stock_only or {})
        )
        ours = run_engine(folder, "kvq", environment, arguments)
        stock = stock.result()
    assert ours["log"].count(f"{TAKEOVER} ({arguments['attention_backend']}, float8_e4m3fn") == 1
    assert "FP8 KV cache of" not in stock["log"]
    assert ours["kvq_writes"] == stock["stock_writes"] > 0
    assert ours["stock_writes"] == stock["kvq_writes"] == 0
    assert ours["graph_launches"] > 0
    assert all(cache.count_nonzero() > 30_000 for cache in ours["caches"])
    return stock, ours


def gap(first, second):
    """The mean distance between two runs' log-probabilities, in nats."""
    pairs = zip(first["log_probs"], second["log_probs"], strict=True)
    return statistics.mean(abs(a - b) for a, b in pairs)


def differing_bytes(stock, ours):
    return [int((a != b).sum()) for a, b in zip(stock["caches"], ours["caches"], strict=True)]


def assert_same_cache_and_tokens(stock, ours):
    assert differing_bytes(stock, ours) == [0] * LAYERS
    assert ours["tokens"] == stock["tokens"]

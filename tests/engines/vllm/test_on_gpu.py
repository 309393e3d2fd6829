"""Real vLLM with real weights. KVQ_TEST_MODEL names a local copy of pythia-14m."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from support import vllm_probe
from support.servers import request, serve

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]

MODEL = os.environ.get("KVQ_TEST_MODEL", "EleutherAI/pythia-14m")
LAYERS = 6
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]}
COMPILED = {"mode": 3, "cudagraph_capture_sizes": [1, 4]}
ENGINE = {
    "dtype": "bfloat16",
    "kv_cache_dtype": "fp8",
    "kv_cache_memory_bytes": 2**23,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 512,
    "max_num_seqs": 4,
}


def run_engine(folder, disabled, **arguments):
    output, log = folder / f"disabled-{disabled}.pt", folder / f"disabled-{disabled}.log"
    with log.open("w") as file:
        run = subprocess.run(
            [
                sys.executable,
                vllm_probe.__file__,
                output,
                json.dumps({"model": MODEL, **ENGINE, **arguments}),
            ],
            env={**os.environ, "KVQ_DISABLE": str(disabled)},
            stdout=file,
            stderr=file,
            timeout=900,
        )
    assert run.returncode == 0, log.read_text()[-6000:]
    return {**torch.load(output), "log": log.read_text()}


def run_both(folder, backend, compilation=GRAPHS, **arguments):
    """Stock vLLM's run and kvq's, after checking who wrote each cache."""
    arguments |= {"attention_backend": backend, "compilation_config": compilation}
    with ThreadPoolExecutor() as pool:
        stock, ours = pool.map(lambda disabled: run_engine(folder, disabled, **arguments), (1, 0))
    assert ours["log"].count(f"FP8 KV cache of {LAYERS} of {LAYERS} layers ({backend}, fp8") == 1
    assert "FP8 KV cache of" not in stock["log"]
    assert ours["kvq_writes"] == stock["stock_writes"] > 0
    assert ours["stock_writes"] == stock["kvq_writes"] == 0
    assert ours["graph_launches"] > 0
    assert all(cache.count_nonzero() > 30_000 for cache in ours["caches"])
    return stock, ours


def differing_bytes(stock, ours):
    return [int((a != b).sum()) for a, b in zip(stock["caches"], ours["caches"], strict=True)]


@pytest.mark.parametrize(
    ("backend", "compilation"),
    [
        pytest.param("FLASH_ATTN", GRAPHS, id="flash_attn-graphs"),
        pytest.param("FLASH_ATTN", COMPILED, id="flash_attn-compiled"),
    ],
)
def test_cache_and_tokens_equal_stock(tmp_path, backend, compilation):
    stock, ours = run_both(tmp_path, backend, compilation)
    assert differing_bytes(stock, ours) == [0] * LAYERS
    assert ours["tokens"] == stock["tokens"]


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_flashinfer_cache_and_tokens_equal_stock(tmp_path):
    # FlashInfer has no kernels for pythia's head size of 32, so its weights are cut into 2 x 64.
    stock, ours = run_both(
        tmp_path,
        "FLASHINFER",
        hf_overrides={"num_attention_heads": 2},
        attention_config={"use_trtllm_attention": False},
    )
    assert differing_bytes(stock, ours) == [0] * LAYERS
    assert ours["tokens"] == stock["tokens"]


def test_triton_differs_only_by_its_approximate_division(tmp_path):
    stock, ours = run_both(tmp_path, "TRITON_ATTN")
    # Only here are both engines sure to write the same K and V.
    theirs, mine = (run["first_layer_prompts"].int() for run in (stock, ours))
    differing, written = int((theirs != mine).sum()), int(mine.count_nonzero())
    print(f"TRITON_ATTN, first layer's prompts: {differing} of {written} bytes differ")
    print(f"Whole run, by layer: {differing_bytes(stock, ours)}", end=" ")
    print(
        f"of {int(ours['caches'][0].count_nonzero())}; same tokens:",
        ours["tokens"] == stock["tokens"],
    )
    assert differing < written / 100
    assert (theirs - mine).abs().max() <= 1


def engine_flags(compilation=GRAPHS):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    return [*flags, f"--compilation-config={json.dumps(compilation)}"]


def test_vllm_serve_completes_through_kvq(tmp_path):
    log = tmp_path / "server.log"
    with serve(["vllm", "serve", MODEL, *engine_flags()], log) as url:
        body = {"model": MODEL, "prompt": "Once upon a", "max_tokens": 8, "ignore_eos": True}
        status, reply = request(f"{url}/v1/completions", body)
    assert status == 200
    assert json.loads(reply)["usage"]["completion_tokens"] == 8
    assert log.read_text().count(f"FP8 KV cache of {LAYERS} of {LAYERS} layers") == 1

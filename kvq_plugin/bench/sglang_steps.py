"""SGLang's decode and prefill rates with and without kvq, on the model and cases of `steps`."""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvq_plugin.bench.contenders import OURS, REPEATS, STOCK, in_turns
from kvq_plugin.bench.results import KVQ, SGLANG, Throughput
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH, PREFILLS, SHORT_BATCHES
from kvq_plugin.server_process import Server, running

SHORT_REPLY, LONG_REPLY = 8, 264
SHORT_CASE_REPEATS = 20  # they are the noisy ones
GRAPHS = {"decode": {"bs": [1, 32, 128, 256]}, "prefill": {"bs": [2048, 8192]}}
FLAGS = [
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--sampling-backend=pytorch",
    "--max-total-tokens=600000",
    f"--cuda-graph-config={json.dumps(GRAPHS)}",
]


def measure() -> Iterator[Throughput]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        Path(scratch, "config.json").write_text(json.dumps(HALF_MODEL))
        command = [sys.executable, "-m", "kvq_plugin", "serve", "--engine=sglang", scratch, *FLAGS]
        servers = {
            name: stack.enter_context(running(command, Path(scratch, name), environment))
            for name, environment in ((SGLANG, STOCK), (KVQ, OURS))
        }
        for server in servers.values():
            server.wait_until_ready()
        for batch in (LONG_BATCH, *SHORT_BATCHES):
            prompts = _prompts(*batch)
            runs = {name: partial(_decode, server, prompts) for name, server in servers.items()}
            rates = in_turns(runs, REPEATS if batch == LONG_BATCH else SHORT_CASE_REPEATS)
            yield Throughput("SGLang decode, {} x {:,}".format(*batch), rates)
        for sizes in PREFILLS:
            runs = {name: partial(_prefill, server, *sizes) for name, server in servers.items()}
            scenario = "SGLang prefill, {0} x {2:,} after {1:,} cached".format(*sizes)
            yield Throughput(scenario, in_turns(runs, SHORT_CASE_REPEATS), required=0.97)


def _decode(server: Server, prompts: list[list[int]]) -> float:
    """The difference between a long and a short reply leaves out the prefill and HTTP."""
    short, long = (_seconds(server, prompts, new) for new in (SHORT_REPLY, LONG_REPLY))
    return len(prompts) * (LONG_REPLY - SHORT_REPLY) / (long - short)


def _prefill(server: Server, requests: int, cached: int, new: int) -> float:
    prompts = _prompts(requests, cached + new)
    if cached:
        _seconds(server, [prompt[:cached] for prompt in prompts], 1)
    return requests * new / _seconds(server, prompts, 1)


def _prompts(requests: int, tokens: int) -> list[list[int]]:
    return [random.choices(range(1, HALF_MODEL["vocab_size"]), k=tokens) for _ in range(requests)]


def _seconds(server: Server, prompts: list[list[int]], new: int) -> float:
    sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    status, reply = server.request("/generate", {"input_ids": prompts, "sampling_params": sampling})
    if status != 200:
        raise RuntimeError(f"the server answered {status}: {reply[:500]!r}")
    return max(float(one["meta_info"]["e2e_latency"]) for one in json.loads(reply))

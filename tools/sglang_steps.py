"""SGLang's decode and prefill rates with and without kvq, on the model of `kvq bench steps`.

    python tools/sglang_steps.py OUTPUT.json

Both servers stay loaded and take turns. A decode rate is the difference between a long and a short
reply to prompts that are already cached, so it holds no prefill and no HTTP.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch

from kvq_plugin.bench.server import Server, running
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH, PREFILLS, SHORT_BATCHES

SHORT_REPLY, LONG_REPLY = 8, 264
FEWEST_ROUNDS, SECONDS_A_SCENARIO = 4, 20
GRAPHS = {"decode": {"bs": [1, 32, 128, 256]}, "prefill": {"bs": [2048, 8192]}}
FLAGS = [
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--sampling-backend=pytorch",
    "--max-total-tokens=600000",
    f"--cuda-graph-config={json.dumps(GRAPHS)}",
]
SETUPS = {"SGLang": {"KVQ_DISABLE": "1"}, "kvq": {"KVQ_ATTENTION": "kvq"}}

Prompts = list[list[int]]


def random_prompts(requests: int, tokens: int) -> Prompts:
    return [random.choices(range(1, 50_000), k=tokens) for _ in range(requests)]


def seconds(server: Server, prompts: Prompts, new: int) -> float:
    sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    status, reply = server.request("/generate", {"input_ids": prompts, "sampling_params": sampling})
    if status != 200:
        raise RuntimeError(reply.decode())
    return max(one["meta_info"]["e2e_latency"] for one in json.loads(reply))


def decode(requests: int, context: int) -> Callable[[Server], float]:
    prompts = random_prompts(requests, context)

    def rate(server: Server) -> float:
        short, long = (seconds(server, prompts, new) for new in (SHORT_REPLY, LONG_REPLY))
        return requests * (LONG_REPLY - SHORT_REPLY) / (long - short)

    return rate


def prefill(requests: int, cached: int, new: int) -> Callable[[Server], float]:
    def rate(server: Server) -> float:
        prefixes, endings = random_prompts(requests, cached), random_prompts(requests, new)
        if cached:
            seconds(server, prefixes, 1)
        prompts = [prefix + ending for prefix, ending in zip(prefixes, endings, strict=True)]
        return requests * new / seconds(server, prompts, 1)

    return rate


def in_turns(
    rate: Callable[[Server], float], servers: Mapping[str, Server]
) -> dict[str, list[float]]:
    """The quick scenarios are the noisy ones, and they get the most rounds."""
    for server in servers.values():
        rate(server)
    rates: dict[str, list[float]] = {name: [] for name in servers}
    rounds, end = 0, time.monotonic() + SECONDS_A_SCENARIO
    while rounds < FEWEST_ROUNDS or time.monotonic() < end:
        rounds += 1
        for name, server in servers.items():
            rates[name].append(round(rate(server), 1))
    return rates


def main(output: Path) -> None:
    batches = (LONG_BATCH, *SHORT_BATCHES)
    scenarios = {"decode, {} x {:,}".format(*batch): decode(*batch) for batch in batches} | {
        "prefill, {0} x {2:,} after {1:,} cached".format(*one): prefill(*one) for one in PREFILLS
    }
    results = {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        Path(scratch, "config.json").write_text(json.dumps(HALF_MODEL))
        command = [sys.executable, "-m", "kvq_plugin", "serve", "--engine=sglang", scratch, *FLAGS]
        servers = {
            name: stack.enter_context(running(command, Path(scratch, name), environment))
            for name, environment in SETUPS.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        for scenario, rate in scenarios.items():
            results[scenario] = in_turns(rate, servers)
            stock, ours = map(statistics.median, results[scenario].values())
            print(f"{scenario}: {ours:,.0f} against {stock:,.0f} tokens/s, {ours / stock:.3f}x")
    report = {"gpu": torch.cuda.get_device_name(), "tokens_per_second": results}
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Starts SGLang's real server on a GPU, with its CUDA graphs for decode and prefill."""

import contextlib
import json
import time
from importlib.util import find_spec

import pytest

from kvq_plugin.admin.source import MAX_AGE_SECONDS
from support.commands import KVQ
from support.servers import running

MARKS = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang"),
]
STOCK = {"KVQ_DISABLE": "1"}
# Few graphs, and no sampler that must be compiled, keep the start short.
_GRAPHS = {"decode": {"bs": [1, 4, 8, 32]}, "prefill": {"bs": [64, 256]}}
_FLAGS = [
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--max-total-tokens=16384",
    f"--cuda-graph-config={json.dumps(_GRAPHS)}",
]


def command_for(model):
    return [*KVQ, "serve", "--engine=sglang", model, *_FLAGS]


@contextlib.contextmanager
def serving(folder, model, **variants):
    """A server for each variant, which is its environment and then its flags."""
    command = command_for(model)
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                running([*command, *flags], folder / f"{name}.log", variables)
            )
            for name, (variables, *flags) in variants.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        yield servers


def status_of(server):
    time.sleep(MAX_AGE_SECONDS)
    return json.loads(server.request("/v1/kvq/status")[1])

"""Starts SGLang's real server on the CPU."""

import contextlib
import json
import time
from importlib.util import find_spec

import pytest
import torch

from kvq_plugin.admin.source import MAX_AGE_SECONDS
from support import sglang_fork
from support.commands import KVQ
from support.servers import running

NEEDS_SGLANG = pytest.mark.skipif(
    not find_spec("sglang") or torch.cuda.is_available(), reason="needs SGLang, and no GPU"
)

FLAGS = ["--device=cpu", "--grammar-backend=none", "--max-total-tokens=2048", "--api-key=secret"]
# Otherwise an idle scheduler spins, and takes a core from the test.
FLAGS += ["--sleep-on-idle"]


@contextlib.contextmanager
def serving(model, log, *flags, backend="torch_native", **environment):
    command = [
        *KVQ,
        "serve",
        "--engine=sglang",
        model,
        f"--attention-backend={backend}",
        *FLAGS,
        *flags,
    ]
    start = sglang_fork.running if sglang_fork.READ_AT_IMPORT.isdisjoint(environment) else running
    with start(command, log, {"HF_HUB_OFFLINE": "1", **environment}) as server:
        # /health would generate a token, and so be counted.
        deadline = time.monotonic() + 600
        while "ready to roll" not in log.read_text():
            if server.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(log.read_text()[-8000:])
            time.sleep(0.2)
        # SGLang falls back to that backend for a family that sglang_site does not list.
        if "--model-impl=transformers" not in flags:
            assert "Using Transformers backend" not in log.read_text()
        yield server


def get(server, route):
    time.sleep(MAX_AGE_SECONDS)
    status, reply = server.request(f"/v1/kvq/{route}", key="secret")
    assert status == 200, reply
    return json.loads(reply)

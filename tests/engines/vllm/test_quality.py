"""`kvq bench --suite quality` over vLLM's real engine, on the CPU."""

import gc
import importlib
import json
import multiprocessing
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from kvq_plugin.bench import engine_process
from kvq_plugin.cli import bench
from support.commands import refusal, run
from support.models import save_model
from support.processes import forked_after_importing

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(
        not find_spec("vllm") or torch.cuda.is_available(), reason="needs vLLM, and no GPU"
    ),
]
FLAGS = [
    "--enforce-eager",
    "--kv-cache-memory-bytes=4194304",
    "--block-size=32",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=256",
    '--compilation-config={"custom_ops": ["none"]}',
]


@forked_after_importing("support.vllm_on_cpu")
def test_runs_add_up_to_one_table_and_a_refused_cache_stops_no_other(tmp_path):
    importlib.import_module("support.vllm_stock_on_cpu")
    # Each of these saves every engine seconds.
    importlib.import_module("vllm.entrypoints.common.cli_args")
    gc.freeze()
    model = save_model(tmp_path / "model", num_hidden_layers=1, initializer_range=0.1)
    command = ["bench", "--suite=quality", model, "--tokens=4", "-o", tmp_path]
    command += ["--length=128", "--length=160"]
    # A spawned process would import vLLM anew, without the CPU's kernels.
    forking = mock.Mock(get_context=lambda _: multiprocessing.get_context("fork"))
    with (
        mock.patch.object(engine_process, "multiprocessing", forking),
        mock.patch.object(bench, "_check_ready"),
    ):
        assert "unrecognized arguments: --no-such" in refusal(*command, "--", "--no-such")
        first = run(*command, "--cache=kvq4", "--cache=bf16", "--cache=kvq-fp8", "--", *FLAGS)
        second = run(*command, "--cache=bf16", "--cache=fp8-calibrated", "--", *FLAGS)
    assert (first.exit_code, second.exit_code) == (1, 0), first.output + second.output
    assert "bf16: kept" in second.stderr

    saved = json.loads((tmp_path / "quality-128.json").read_text())
    rows = {row["cache"]: row for row in saved["rows"]}
    assert "profile" in rows["kvq4"]["failure"]  # The tests set KVQ_PROFILE=none.
    stock, ours = rows["fp8-calibrated"], rows["kvq-fp8"]
    assert "kvq's attention in 1 of 1 layers" in ours["served_by"]
    assert 0 < ours["kl_from_bf16"]["value"] < stock["kl_from_bf16"]["value"] < 0.5
    assert (rows["bf16"]["capacity"], stock["capacity"]) == (8192, 16384)
    longer = json.loads((tmp_path / "quality-160.json").read_text())["rows"]
    longer_ours = next(row for row in longer if row["cache"] == "kvq-fp8")
    assert 0 < longer_ours["kl_from_bf16"]["value"] != ours["kl_from_bf16"]["value"]

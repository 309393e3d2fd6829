"""What `kvq bench` saves, with suites that need no card."""

import json

import pytest
import torch

from kvq_plugin.bench import report
from kvq_plugin.bench import run as runner
from kvq_plugin.bench.matrices import FP4
from kvq_plugin.bench.results import KVQ, KVQ4, VLLM, Measurement, Throughput
from kvq_plugin.bench.timing import Timing
from kvq_plugin.cli import CRASH, bench
from support.commands import run

MEASUREMENT = Measurement(FP4, "8x128", 32768, 430_000_000, {KVQ: Timing(101, 0.0)})


@pytest.fixture(autouse=True)
def no_card_needed(monkeypatch):
    monkeypatch.setattr(bench, "_check_ready", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H200")


def test_a_run_that_fails_keeps_its_earlier_figures(tmp_path, monkeypatch):
    def scenarios():
        yield Throughput("decode", {VLLM: [100.0], KVQ4: [140.0]}, required=1.45)
        raise RuntimeError("the engine failed")

    monkeypatch.setitem(runner.TORCH_SUITES, "fp4", lambda: [MEASUREMENT])
    monkeypatch.setitem(runner.SERVING_SUITES, "kvq4", scenarios)
    result = run("bench", "--suite=fp4", "--suite=kvq4", "-o", tmp_path)
    assert result.exit_code == CRASH
    assert "the engine failed" in result.stderr
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [verdict["met"] for verdict in saved["verdicts"]] == [True, False]
    assert "| decode | 100.0 (100.0 to 100.0) | 140.0" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").exists()


def test_a_suite_without_its_peer_is_named_in_the_report(tmp_path, monkeypatch):
    def without_peer():
        raise ImportError("no sglang")

    monkeypatch.setitem(runner.PEER_SUITES, "sglang", without_peer)
    result = run("bench", "--suite=sglang", "-o", tmp_path)
    assert "Wrote results.md, results.json in" in result.output
    assert "the sglang suite (`ImportError: no sglang`)" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize("version", ["3.10", None])
def test_a_missing_plot_is_explained(tmp_path, monkeypatch, version):
    monkeypatch.setitem(runner.TORCH_SUITES, "fp4", lambda: [MEASUREMENT])
    monkeypatch.setattr(report, "installed_version", lambda _: version)
    result = run("bench", "--suite=fp4", "-o", tmp_path)
    assert result.exit_code == 0
    assert (tmp_path / "results.png").exists() == bool(version)
    assert ("install matplotlib" in result.stderr) == (version is None)

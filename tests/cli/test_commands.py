import json
import re

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.cli import doctor
from kvq_plugin.ops import kernels
from support.commands import run


def test_version():
    assert run("--version").output == f"kvq {kvq.__version__}\n"


def test_demo_shows_kvq_beside_stock_fp8_in_half_the_memory():
    result = run("demo", "--prompt", "What is the capital of France?", "--tokens", 12)
    assert result.exit_code == 0, result.output
    assert result.stdout.count("Paris") == 4
    assert re.search(r"23,040 \(bf16\) +11,520 +11,520 +11,520", result.stdout)
    kls = re.search(r"KL \(nats\) +0 +(\S+) +(\S+) +(\S+)", result.stdout).groups()
    stock, no_profile, precise = map(float, kls)
    assert 0 < 3.5 * precise < no_profile < stock / 3.5 < 0.03


def test_doctor_reports_each_subject():
    result = run("doctor")
    assert result.exit_code == 0, result.output
    for subject in ("kvq", "torch", "card", "kernels", "vLLM", "SGLang"):
        assert re.search(f"^{subject} ", result.output, re.MULTILINE)


@pytest.mark.gpu
def test_doctor_runs_a_kernel():
    assert "a test write equals the reference" in run("doctor").output


def test_doctor_says_how_to_get_missing_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "library_path", lambda: None)
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    result = run("doctor")
    assert "PyTorch references only" in result.output
    assert "with KVQ_KERNELS=require" in result.output
    assert result.exit_code == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("KVQ_DISABLE", "1", "unset KVQ_DISABLE"),
        ("KVQ_DISABLE", " True ", "unset KVQ_DISABLE"),
        ("KVQ_DISABLE", "maybe", "KVQ_DISABLE must be 1 or 0, not 'maybe'"),
        ("VLLM_PLUGINS", "other", "add kvq to VLLM_PLUGINS"),
    ],
)
def test_doctor_notices_settings_that_keep_kvq_out(monkeypatch, name, value, advice):
    monkeypatch.setattr(doctor, "installed_version", lambda _: "0.35.0")
    monkeypatch.setenv(name, value)
    result = run("doctor")
    assert result.exit_code == 1
    assert f"Fix: {advice}" in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_bench_explains_that_it_needs_a_gpu(tmp_path):
    result = run("bench", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "need an NVIDIA GPU" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_bench_writes_a_table_json_and_a_plot(tmp_path):
    result = run("bench", "--suite", "static", "-o", tmp_path)
    assert result.exit_code == 0, result.output
    assert {path.name for path in tmp_path.iterdir()} == {
        "results.md",
        "results.json",
        "results.png",
    }
    assert len(json.loads((tmp_path / "results.json").read_text())["measurements"]) == 8

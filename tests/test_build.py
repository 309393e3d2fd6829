"""What the build asks for, on machines with and without a toolkit and cards."""

import kvq_build
import kvq_toolchain
import pytest
import torch
from kvq_toolchain import Torch

from kvq_plugin.ops import kernels

COMPILER = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Its PATH has only the programs that a test adds, each of which prints a text."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for name in ("KVQ_KERNELS", "KVQ_CUDA_ARCHS", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)

    def set_up(found_torch, **programs):
        monkeypatch.setattr(kvq_toolchain, "find_torch", lambda: found_torch)
        for name, text in programs.items():
            (path := tmp_path / name.replace("_", "-")).write_text(f"#!/bin/sh\necho '{text}'\n")
            path.chmod(0o755)

    return set_up


def test_the_installed_torch_is_found_without_being_imported():
    assert kvq_toolchain.find_torch() == (torch.__path__[0], torch.version.cuda)


@pytest.mark.parametrize(
    ("found_torch", "nvcc", "mode", "expected"),
    [
        (Torch("", "13.2"), "", "", [f"{COMPILER}==13.2.*"]),
        (Torch("", "13.0"), "release 12.0", "", [f"{COMPILER}==13.0.*"]),
        (Torch("", "12.8"), "release 12.4", "", []),
        (Torch("", "13.0"), "", "skip", []),
        (Torch("", None), "", "", []),
        (Torch("", None), "", "require", [f"{COMPILER}==13.0.*"]),
        (None, "", "", ["torch>=2.11", f"{COMPILER}==13.*"]),
    ],
)
def test_a_compiler_comes_from_pypi_where_there_is_none(
    machine, monkeypatch, found_torch, nvcc, mode, expected
):
    machine(found_torch, nvcc=nvcc)
    monkeypatch.setenv("KVQ_KERNELS", mode)
    assert kvq_build.missing_tools() == expected


def test_beside_a_cuda_torch_it_fails_rather_than_leave_the_kernels_out(machine, monkeypatch):
    machine(Torch("", "12.8"))
    with pytest.raises(SystemExit, match="PyPI has no compiler: put nvcc"):
        kvq_build.missing_tools()
    machine(Torch("", "13.0"))
    monkeypatch.setattr(kvq_toolchain, "wheel_nvcc", lambda: None)
    with pytest.raises(SystemExit, match=r"need a compiler: install cuda-toolkit"):
        kvq_build.with_toolchain(None)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ("9.0\n9.0", "90-real"),
        ("12.0\n8.6\n7.5", "86-real;120-real"),
        ("9.0\n13.0", "all"),
        ("NVIDIA-SMI has failed, with driver 580.1", "all"),
    ],
)
def test_it_builds_for_the_cards_that_it_finds(machine, cards, expected):
    machine(Torch("", "13.0"), nvcc="release 13.0 sm_75 sm_86 sm_90 sm_120", nvidia_smi=cards)
    assert kvq_build.with_toolchain(None)["cmake.define.KVQ_CUDA_ARCHS"] == expected


@pytest.mark.parametrize(
    ("built", "card", "is_served"),
    [
        ("90a-real", (9, 0), True),
        ("90a-real", (10, 0), False),
        ("86-real;120-real", (8, 9), True),
        ("86-real;120-real", (8, 0), False),
        ("90-virtual;80-real", (13, 0), True),
    ],
)
def test_a_card_that_the_build_left_out_is_named(tmp_path, monkeypatch, built, card, is_served):
    (tmp_path / "library.archs").write_text(built)
    monkeypatch.setattr(kernels, "load", lambda: None)
    monkeypatch.setattr(kernels, "library_path", lambda: tmp_path / "library.so")
    monkeypatch.setattr(kernels, "has_code_for", kernels.has_code_for.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    obstacle = kernels.obstacle(torch.device("cuda")) or ""
    assert obstacle.startswith("kvq was built for other cards") != is_served

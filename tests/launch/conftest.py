import ctypes
import os
import shutil
import subprocess
from math import prod
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cards import CARDS, Traits

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def heuristics(tmp_path_factory):
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc")
    if not nvcc:
        pytest.skip("needs CUDA's headers")
    path = tmp_path_factory.mktemp("launch") / "plans.so"
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "-nodlink"]
    source = [f"-I{HERE.parents[1] / 'csrc'}", HERE / "plans.cpp"]
    subprocess.run([nvcc, *flags, *source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(
    params=[*CARDS.values(), Traits(132, 227 * 1024, True, True, True)], ids=[*CARDS, "h100"]
)
def card(request):
    return request.param


@pytest.fixture
def plan(heuristics, card):
    """Runs a heuristic for the card, and checks that the card could take the launch."""

    def run(name, *numbers):
        out = (ctypes.c_int64 * 16)()
        getattr(heuristics, f"{name}_plan")(out, ctypes.byref(card), *map(ctypes.c_int64, numbers))
        grid, block, (shared_bytes, residency, *rest) = out[:3], out[3:6], out[6:]
        assert min(grid + block) >= 1
        assert max(grid[1:]) <= 65535
        assert prod(block) <= 1024
        assert block[2] <= 64
        assert shared_bytes <= card.shared_bytes_per_block
        residency = ("block", "cluster", "grid")[residency]
        return SimpleNamespace(grid=grid, block=block, residency=residency, rest=rest)

    return run

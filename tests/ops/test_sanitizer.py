import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CLEAN = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}
KERNEL_TESTS = [Path(__file__).parents[1] / folder for folder in ("ops", "training")]

# A cache that claims a gigabyte more than was allocated.
PLANTED_FAULT = """
import types, torch, kvq_plugin as kvq
memory = torch.empty(16, dtype=torch.uint8, device="cuda")
claim = {**memory.__cuda_array_interface__, "shape": (2**26, 1, 16)}
cache = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=claim))
rows, scale = torch.ones(1, 1, 16, device="cuda"), torch.ones(1, device="cuda")
kvq.write_kv(rows, rows, cache, cache, torch.tensor([2**26 - 1], device="cuda"), scale, scale)
torch.cuda.synchronize()
"""

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitize(tool, *arguments):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--kernel-name", "kns=kvq"]
    # With torch's pool, a stray access would land in memory that the process owns.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*sanitizer, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_sanitizer_sees_our_kernels():
    assert "Invalid __global__ write" in sanitize("memcheck", "-c", PLANTED_FAULT).stdout


@pytest.mark.parametrize("tool", CLEAN)
def test_the_sanitizer_finds_nothing(tool):
    run = sanitize(tool, "-m", "pytest", "-q", "-m", "gpu and sanitizer", *KERNEL_TESTS)
    assert run.returncode == 0, run.stdout[-4000:]
    assert " passed" in run.stdout
    assert CLEAN[tool] in run.stdout, run.stdout[-4000:]

"""Finds what the kernels are built with, and for: a torch, a CUDA compiler and the cards."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

OLDEST_NVCC, OLDEST_CARD = (12, 4), 80
_DESCRIBE_TORCH = """
import importlib.metadata as metadata, json, runpy
torch = metadata.distribution("torch")
if tuple(map(int, torch.version.split(".")[:2])) >= (2, 11):
    folder = torch.locate_file("torch")
    print(json.dumps([str(folder), runpy.run_path(str(folder / "version.py"))["cuda"]]))
"""


class Torch(NamedTuple):
    folder: str
    cuda: str | None  # its version, such as "13.0"; None in a build for CPUs or ROCm


def find_torch() -> Torch | None:
    # `-I` steps outside pip's build isolation. uv and build isolate with a venv instead.
    interpreters = [[sys.executable], [sys.executable, "-I"]]
    prefixes = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    folders = [*(f"{prefix}/bin" for prefix in prefixes), *os.get_exec_path()]
    pythons = (shutil.which("python3", path=folder) for folder in folders)
    interpreters += [[python, "-I"] for python in pythons if python]
    for interpreter in interpreters:
        if described := _output(*interpreter, "-c", _DESCRIBE_TORCH):
            torch = Torch(*json.loads(described))
            if Path(torch.folder, "include/torch/csrc/stable").is_dir():
                return torch
    return None


def toolkit_nvcc() -> str | None:
    """The machine's own, if it is new enough."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    candidates = (os.environ.get("CUDACXX", "nvcc"), f"{home}/bin/nvcc")
    for nvcc in filter(None, map(shutil.which, candidates)):
        release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
        if release and tuple(map(int, release.groups())) >= OLDEST_NVCC:
            return nvcc
    return None


def wheel_nvcc() -> Path | None:
    """The one from PyPI."""
    files = (
        file for one in metadata.distributions(name="nvidia-cuda-nvcc") for file in one.files or ()
    )
    return next((Path(str(file.locate())) for file in files if file.name == "nvcc"), None)


def architectures_of_cards(nvcc: str) -> list[str]:
    """Empty where there is no card, or one that only PTX can serve."""
    query = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    found = {
        int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", _output(*query), re.M)
    }
    cards = sorted(card for card in found if card >= OLDEST_CARD)
    known = _output(nvcc, "--list-gpu-code").split()
    return (
        [f"{card}-real" for card in cards] if all(f"sm_{card}" in known for card in cards) else []
    )


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()

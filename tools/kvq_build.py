"""The build backend: scikit-build-core, told where nvcc and torch are.

The kernels need torch's headers, but torch in `build-system.requires` would download gigabytes for
every build. So an installed torch is borrowed, and one is requested only where there is none.

KVQ_KERNELS=require fails a build that cannot compile the kernels, and KVQ_KERNELS=skip leaves them
out. KVQ_CUDA_ARCHS, such as "90-real", narrows the architectures.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401  Hooks that need no change.
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = dict[str, Any] | None

TORCH_REQUIREMENT = "torch>=2.11"
PRINT_TORCH_FOLDER = """
import importlib.metadata as metadata
torch = metadata.distribution("torch")
if tuple(map(int, torch.version.split(".")[:2])) >= (2, 11):
    print(torch.locate_file("torch"))
"""


def find_nvcc() -> str | None:
    mode = os.environ.get("KVQ_KERNELS") or "auto"
    if mode not in ("auto", "require", "skip"):
        sys.exit(f"KVQ_KERNELS must be auto, require or skip, not {mode!r}")
    if mode == "skip":
        return None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    candidates = (os.environ.get("CUDACXX", "nvcc"), f"{home}/bin/nvcc")
    nvcc = next(filter(None, map(shutil.which, candidates)), None)
    if nvcc is None and mode == "require":
        sys.exit("KVQ_KERNELS=require, but nvcc is not on PATH, in CUDA_HOME or named by CUDACXX")
    return nvcc


def find_torch() -> str | None:
    # `-I` steps outside pip's build isolation. uv and build isolate with a venv instead.
    interpreters = [[sys.executable], [sys.executable, "-I"]]
    prefixes = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    folders = [*(f"{prefix}/bin" for prefix in prefixes), *os.get_exec_path()]
    pythons = (shutil.which("python3", path=folder) for folder in folders)
    interpreters += [[python, "-I"] for python in pythons if python]
    for interpreter in interpreters:
        command = [*interpreter, "-c", PRINT_TORCH_FOLDER]
        folder = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
        if folder and Path(folder, "include/torch/csrc/stable").is_dir():
            return folder
    return None


def torch_if_missing() -> list[str]:
    return [TORCH_REQUIREMENT] if find_nvcc() and not find_torch() else []


def with_toolchain(settings: Settings) -> Settings:
    nvcc = find_nvcc()
    if nvcc is None:
        return settings
    torch = find_torch()
    if torch is None:
        sys.exit(f"kvq's kernels need {TORCH_REQUIREMENT}: install it, or set KVQ_KERNELS=skip")
    return {
        "cmake.define.CMAKE_CUDA_COMPILER": nvcc,
        "cmake.define.KVQ_TORCH_DIR": torch,
        "cmake.define.KVQ_CUDA_ARCHS": os.environ.get("KVQ_CUDA_ARCHS", ""),
        **(settings or {}),
    }


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *torch_if_missing()]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *torch_if_missing()]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, with_toolchain(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = with_toolchain(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)

"""The build backend: scikit-build-core, told where nvcc and torch are.

The kernels need torch's headers, but torch in `build-system.requires` would download gigabytes for
every build. So an installed torch is borrowed, and one is requested only where there is none.

A machine without a CUDA toolkit gets the compiler from PyPI, in torch's version of CUDA.

KVQ_KERNELS=require builds the kernels even beside a torch without CUDA, and KVQ_KERNELS=skip leaves
them out. KVQ_CUDA_ARCHS is "all" or a list such as "90-real"; by default, the machine's own cards.
"""

import os
import sys
from typing import Any

import kvq_toolchain as toolchain
from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401  Hooks that need no change.
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = dict[str, Any] | None

TORCH_REQUIREMENT = "torch>=2.11"
COMPILER = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]"
FIRST_CUDA_ON_PYPI = 13  # Before it, the wheel has no nvcc.
REMEDY = "put nvcc 12.4 or later on PATH, or set KVQ_KERNELS=skip to install without kernels"


def builds_kernels(torch: toolchain.Torch | None) -> bool:
    """Where there is no torch yet, the one that comes from PyPI has CUDA."""
    mode = os.environ.get("KVQ_KERNELS") or "auto"
    if mode not in ("auto", "require", "skip"):
        sys.exit(f"KVQ_KERNELS must be auto, require or skip, not {mode!r}")
    if mode != "auto":
        return mode == "require"
    return bool(toolchain.toolkit_nvcc() or (torch.cuda if torch else sys.platform == "linux"))


def missing_tools() -> list[str]:
    if not builds_kernels(torch := toolchain.find_torch()):
        return []
    missing = [] if torch else [TORCH_REQUIREMENT]
    if toolchain.toolkit_nvcc():
        return missing
    # A torch from PyPI pins the toolkit itself. Otherwise the first suits the most drivers.
    version = (torch.cuda or f"{FIRST_CUDA_ON_PYPI}.0") if torch else str(FIRST_CUDA_ON_PYPI)
    if int(version.split(".")[0]) < FIRST_CUDA_ON_PYPI:
        sys.exit(f"torch is built for CUDA {version}, for which PyPI has no compiler: {REMEDY}")
    return [*missing, f"{COMPILER}=={version}.*"]


def with_toolchain(settings: Settings) -> Settings:
    if not builds_kernels(torch := toolchain.find_torch()):
        return settings
    if torch is None:
        sys.exit(f"kvq's kernels need {TORCH_REQUIREMENT}: install it, or set KVQ_KERNELS=skip")
    nvcc = toolchain.toolkit_nvcc() or use_wheel_nvcc()
    architectures = os.environ.get("KVQ_CUDA_ARCHS") or ";".join(
        toolchain.architectures_of_cards(nvcc)
    )
    return {
        "cmake.define.CMAKE_CUDA_COMPILER": nvcc,
        "cmake.define.KVQ_TORCH_DIR": torch.folder,
        "cmake.define.KVQ_CUDA_ARCHS": architectures or "all",
        **(settings or {}),
    }


def use_wheel_nvcc() -> str:
    if (nvcc := toolchain.wheel_nvcc()) is None:  # as without build isolation
        sys.exit(f"kvq's kernels need a compiler: install {' '.join(missing_tools())}, {REMEDY}")
    # nvcc looks for the wheel's libraries in lib64.
    libraries = (str(nvcc.parents[1] / "lib"), os.environ.get("LIBRARY_PATH"))
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return str(nvcc)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *missing_tools()]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *missing_tools()]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, with_toolchain(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = with_toolchain(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)

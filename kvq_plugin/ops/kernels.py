"""Loads the compiled CUDA kernels, and says why when they cannot serve a GPU."""

import functools
import re
import sys
from pathlib import Path

import torch

LIBRARY_NAME = "libkvq_kernels.so"
MIN_CAPABILITY = (8, 0)
REBUILD = "reinstall kvq-plugin on this machine with KVQ_KERNELS=require and --no-cache-dir"


def library_path() -> Path | None:
    # An editable install spreads the package over two folders.
    candidates = (Path(folder, LIBRARY_NAME) for folder in sys.modules["kvq_plugin"].__path__)
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def load() -> str | None:
    """Register the kernels with torch, once. Returns what prevented that, or None."""
    if torch.version.hip:
        return "kvq has no ROCm kernels"
    path = library_path()
    if path is None:
        return f"kvq was installed without CUDA kernels; {REBUILD}"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"kvq's CUDA kernels did not load ({error.__cause__ or error}); {REBUILD}"
    return None


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU, or None if they can."""
    if problem := load():
        return problem
    capability = torch.cuda.get_device_capability(device)
    if capability < MIN_CAPABILITY:
        return "kvq's kernels need compute capability 8.0, and this GPU has {}.{}".format(
            *capability
        )
    if not has_code_for(*capability):
        return "kvq was built for other cards than compute capability {}.{}; {}".format(
            *capability, REBUILD
        )
    return None


@functools.cache
def has_code_for(major: int, minor: int) -> bool:
    """Machine code serves later cards of its generation, and PTX all later ones."""
    library = library_path()
    assert library
    listed = re.findall(r"(\d+)(\d)[af]?(-real)?", library.with_suffix(".archs").read_text())
    return any(
        (int(first), int(second)) <= (major, minor) and (int(first) == major or not is_machine_code)
        for first, second, is_machine_code in listed
    )

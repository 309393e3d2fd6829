"""Loads the compiled CUDA kernels, and says why when they cannot serve a GPU."""

import functools
import sys
from pathlib import Path

import torch

LIBRARY_NAME = "libkvq_kernels.so"
MIN_CAPABILITY = (8, 0)
REBUILD = "put nvcc 12.4 or later on PATH, then reinstall kvq-plugin with --no-cache-dir"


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
    return None

"""The command line and environment of `kvq serve`."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from kvq_plugin.engines.flags import with_cache_dtype
from kvq_plugin.errors import InputError

_ENDPOINT_GROUP = "vllm.endpoint_plugins"


def command(arguments: Sequence[str], cache_dtype: str | None = None) -> list[str]:
    search = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = shutil.which("vllm", path=search)
    if program is None:
        raise InputError("vLLM is not installed here; install it with `pip install vllm`")
    return [program, "serve", *with_cache_dtype(arguments, cache_dtype or "fp8")]


def model_flags(max_model_len: int | None, device: str | None) -> list[str]:
    """For the options of `kvq calibrate` that the engines spell differently."""
    if device:
        raise InputError("vLLM takes no --device; choose its GPUs with CUDA_VISIBLE_DEVICES")
    return [f"--max-model-len={max_model_len}"] if max_model_len else []


def environment() -> dict[str, str]:
    """vLLM loads an endpoint only if VLLM_PLUGINS names it, and then nothing that it omits."""
    chosen = os.environ.get("VLLM_PLUGINS")
    names = _default_plugins() if chosen is None else chosen.split(",")
    return {"VLLM_PLUGINS": ",".join(dict.fromkeys(filter(None, [*names, "kvq"])))}


def _default_plugins() -> list[str]:
    """Those that vLLM loads when VLLM_PLUGINS is unset."""
    points = [
        point
        for distribution in metadata.distributions()
        for point in distribution.entry_points
        if point.group.startswith("vllm.") and point.name != "kvq"
    ]
    names = {point.name for point in points if point.group != _ENDPOINT_GROUP}
    if shared := names & {point.name for point in points if point.group == _ENDPOINT_GROUP}:
        raise InputError(
            f"keeping the plugin {min(shared)} would also switch on its HTTP routes; "
            "set VLLM_PLUGINS to the plugins that you want"
        )
    return sorted(names)

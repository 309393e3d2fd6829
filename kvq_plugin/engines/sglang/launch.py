"""The command line and environment of `kvq serve --engine sglang`."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from kvq_plugin.engines.flags import with_cache_dtype
from kvq_plugin.errors import InputError


def command(arguments: Sequence[str]) -> list[str]:
    if find_spec("sglang") is None:
        raise InputError("SGLang is not installed here; install it with `pip install sglang`")
    model_flag = [] if arguments[0].startswith("-") else ["--model-path"]
    server = [sys.executable, "-m", "sglang.launch_server"]
    return [*server, *model_flag, *with_cache_dtype(arguments, "fp8_e4m3")]


def environment() -> dict[str, str]:
    """SGLang loads every plugin, unless SGLANG_PLUGINS lists some."""
    chosen = os.environ.get("SGLANG_PLUGINS")
    return {"SGLANG_PLUGINS": f"{chosen},kvq"} if chosen else {}

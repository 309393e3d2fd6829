"""The command line and environment of `kvq serve --engine sglang`."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import takewhile

from kvq_plugin.engines.flags import with_cache_dtype
from kvq_plugin.errors import InputError


def command(arguments: Sequence[str], cache_dtype: str | None = None) -> list[str]:
    if find_spec("sglang") is None:
        raise InputError("SGLang is not installed here; install it with `pip install sglang`")
    server = [sys.executable, "-m", "sglang.launch_server"]
    return [*server, *with_cache_dtype(_with_model_flag(arguments), cache_dtype or "fp8_e4m3")]


def _with_model_flag(arguments: Sequence[str]) -> list[str]:
    """The model comes first, or after flags of the form --name=value, as in an image's defaults."""
    leading = list(takewhile(lambda word: word.startswith("--") and "=" in word, arguments))
    rest = arguments[len(leading) :]
    model_flag = ["--model-path"] if rest and not rest[0].startswith("-") else []
    return [*leading, *model_flag, *rest]


def model_flags(max_model_len: int | None, device: str | None) -> list[str]:
    """For the options of `kvq calibrate` that the engines spell differently."""
    values = {"--context-length": max_model_len, "--device": device}
    return [f"{flag}={value}" for flag, value in values.items() if value]


def environment() -> dict[str, str]:
    """SGLang loads every plugin, unless SGLANG_PLUGINS lists some."""
    chosen = os.environ.get("SGLANG_PLUGINS")
    return {"SGLANG_PLUGINS": f"{chosen},kvq"} if chosen else {}

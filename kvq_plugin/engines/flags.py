"""The cache dtype flag, which both engines spell alike."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

_DTYPE_KEY = re.compile(r"""^[^#\n]*?\bkv[-_]cache[-_]dtype["']?\s*:""", re.MULTILINE)


def with_cache_dtype(arguments: Sequence[str], dtype: str) -> list[str]:
    """Adds the flag, unless the user has chosen a dtype by a flag or in a --config file."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    files = (Path(after) for word, after in pairwise(words) if word == "--config")
    is_chosen = "--kv-cache-dtype" in (word.replace("_", "-") for word in words) or any(
        _DTYPE_KEY.search(file.read_text(errors="ignore")) for file in files if file.is_file()
    )
    return list(arguments) if is_chosen else [*arguments, "--kv-cache-dtype", dtype]

"""Checks what the user asked for, and makes each length's prompts, before any engine starts."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils.hub import cached_file

from kvq_plugin.bench.quality import default_text
from kvq_plugin.bench.quality.prompts import Prompts, make_prompts
from kvq_plugin.bench.quality.runs import Settings
from kvq_plugin.engines.flags import values_of
from kvq_plugin.errors import FileError, InputError
from kvq_plugin.profile.checkpoint import CONFIG_NAME
from kvq_plugin.profile.fingerprint import fingerprint, weights_fingerprint
from kvq_plugin.version import __version__, installed_version

DEFAULT_LENGTH, LEAST_LENGTH = 32 * 1024, 128
_VARIABLES = ("KVQ_PROFILE", "KVQ_ATTENTION", "KVQ_RECENT_TOKENS")
_OWN_FLAGS = {
    "model": "give one MODEL",
    "tokenizer": "put it in the model's folder",
    "revision": "download that revision, and give its folder",
    "max-model-len": "use --length",
    "kv-cache-dtype": "use --cache",
    "dtype": "the suite runs in bfloat16, and its reference in float16",
}


class Plan(NamedTuple):
    settings: Settings
    prompts: Prompts


def make_plans(
    model: str, lengths: Sequence[str], text: Path | None, scored_tokens: int, flags: Sequence[str]
) -> list[Plan]:
    """One for each length. With none, the default is cut to the model's context."""
    wanted = sorted({_parse_length(one) for one in lengths})
    for flag in sorted(_OWN_FLAGS.keys() & values_of(flags)):
        raise InputError(f"the engine flags cannot set the {flag}; {_OWN_FLAGS[flag]}")
    model = _located(model)
    config, tokenizer = _load(model, trusts_remote_code(flags))
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and wanted and wanted[-1] > context:
        raise InputError(f"--length {wanted[-1]:,} is past the model's context of {context:,}")
    wanted = wanted or [min(DEFAULT_LENGTH, context or DEFAULT_LENGTH)]
    prompts = {length: _prompts(tokenizer, text, length, scored_tokens) for length in wanted}
    is_folder = Path(model).is_dir()
    found = {name: installed_version(name) for name in ("vllm", "torch")}
    shared: dict[str, Any] = {
        "model": model,
        "weights": weights_fingerprint(Path(model)) if is_folder else folder_of(model).name,
        "longest": wanted[-1],
        "text": text.name if text else default_text.NAME,
        "engine_flags": flags,
        "variables": {name: value for name in _VARIABLES if (value := os.environ.get(name))},
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU",
        "versions": {"kvq": __version__} | {name: one for name, one in found.items() if one},
    }
    return [
        Plan(Settings(length=length, prompts=fingerprint({"": repr(one)}), **shared), one)
        for length, one in prompts.items()
    ]


def folder_of(model: str) -> Path:
    """A hub model's is named by its commit, and holds only what has been downloaded."""
    return Path(str(cached_file(model, CONFIG_NAME))).parent


def trusts_remote_code(flags: Sequence[str]) -> bool:
    return bool(values_of(flags).get("trust-remote-code"))


def _parse_length(text: str) -> int:
    found = re.fullmatch("([0-9]{1,9})(k?)", text.lower())
    if not found or (length := int(found[1]) * (1024 if found[2] else 1)) < LEAST_LENGTH:
        raise InputError(f"--length must be {LEAST_LENGTH} or more, as 2048 or 32k, not {text!r}")
    return length


def _located(model: str) -> str:
    if (folder := Path(model).expanduser()).is_dir():
        return str(folder.resolve())
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise InputError(f"{model} is neither a folder nor a hub name")
    return model


def _load(model: str, trust_remote_code: bool) -> tuple[Any, Any]:
    try:
        return (
            transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code),
            transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code),
        )
    except Exception as error:  # The hub and the tokenizers each have errors of their own.
        raise InputError(f"cannot load {model}: {error}") from None


def _prompts(tokenizer: Any, text: Path | None, length: int, scored_tokens: int) -> Prompts:
    if text:
        return make_prompts(tokenizer, text, length, scored_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "text.txt")).write_text(default_text.default_text(), "utf-8")
        try:
            return make_prompts(tokenizer, path, length, scored_tokens)
        except FileError:
            raise InputError("the built-in text is too short for this run; give --text") from None

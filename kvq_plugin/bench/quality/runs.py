"""One cache's raw result at one length, and the file that keeps it between commands."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.profile.fingerprint import fingerprint
from kvq_plugin.text_formats import read_json, validated

FOLDER = "quality-runs"
_MAX_BYTES = 2**28

TopTokens = list[tuple[int, float]]  # ids and log-probabilities, the likeliest first


class Settings(BaseModel):
    """All that must be equal for two runs to share a table."""

    format_version: Literal[1] = 1
    model: str
    weights: str  # a folder's fingerprint, or the hub's commit
    length: int
    longest: int  # of the lengths that one engine serves, and so its --max-model-len
    text: str
    prompts: str  # their fingerprint
    engine_flags: list[str]
    variables: dict[str, str]  # those of kvq that change how it serves
    card: str
    versions: dict[str, str]


class Measured(BaseModel):
    served_by: str
    warnings: list[str]
    capacity: int  # in tokens
    top_tokens: list[list[TopTokens]]  # by span and position
    answers: list[str]  # the digits of each


class Run(BaseModel):
    settings: Settings
    cache: Cache
    measured: Measured | None = None
    failure: str | None = None


def path_of(output: Path, settings: Settings, cache: Cache) -> Path:
    """The name holds the settings, so that a run with others neither reads nor replaces it."""
    digest = fingerprint(settings.model_dump())[:12]
    return output / FOLDER / f"{settings.length}-{cache.value}-{digest}.json"


def save(run: Run, output: Path) -> None:
    with about_file(path := path_of(output, run.settings, run.cache)):
        write_atomically(path, run.model_dump_json().encode())


def load(output: Path, settings: Settings, cache: Cache) -> Run | None:
    if not (path := path_of(output, settings, cache)).exists():
        return None
    with about_file(path):
        run = validated(Run, read_json(path, max_bytes=_MAX_BYTES, fold_case=False))
        if (run.settings, run.cache) != (settings, cache):
            raise InputError("holds another run than its name says; delete it")
    return run

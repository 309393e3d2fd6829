"""What one server was asked and what it answered. A user can store it, so it has a version."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.text_formats import read_json, validated

MAX_BYTES = 256 * 2**20
TOP_TOKENS = 20  # vLLM's default limit

_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Rate = Annotated[_Finite, Field(gt=0, lt=1e100)]  # so that its square is finite
# JSON can escape half of a surrogate pair, which no file or terminal takes.
_Text = Annotated[
    str, AfterValidator(lambda text: text.encode(errors="surrogatepass").decode(errors="replace"))
]


class Case(BaseModel):
    prompt: list[NonNegativeInt] = Field(min_length=1)
    new_tokens: PositiveInt
    code: _Text | None = None  # the right answer, in a test of recall


class Workload(BaseModel):
    cases: list[Case] = Field(min_length=1)
    length: PositiveInt  # of the longest prompts, and of those that are timed
    new_tokens: PositiveInt
    concurrency: PositiveInt
    rounds: NonNegativeInt  # of timing


class Position(BaseModel):
    token: _Text  # named as in tokens.py
    id: int | None = None
    log_probs: list[tuple[_Text, _Finite]]  # of the likeliest tokens


class Recording(BaseModel):
    format: Literal["kvq_recording"] = "kvq_recording"
    format_version: Literal[1, 2] = 2  # Version 1 lacks `id`, `cache_formats` and `spellings`.
    url: _Text
    model: _Text
    setup: _Text | None  # as kvq's endpoint gave it
    cache_formats: list[_Text] = []  # likewise; only quantised ones
    workload: Workload
    replies: list[list[Position] | None]  # for each case
    spellings: dict[_Text, _Text] = {}  # of the tokens that are named by id
    prompt_rates: list[_Rate] = []  # tokens a second, in each round
    output_rates: list[_Rate] = []
    errors: dict[_Text, int] = {}  # how many requests failed, by cause

    @model_validator(mode="after")
    def _has_a_place_for_each_case(self) -> "Recording":
        if len(self.replies) != len(self.workload.cases):
            raise ValueError("it must have as many replies as cases")
        return self

    @property
    def is_complete(self) -> bool:
        return all(self.replies) and len(self.output_rates) >= self.workload.rounds

    @property
    def is_quantised(self) -> bool:
        """kvq is active only in such a cache, which is all that version 1 tells."""
        is_active = re.search("mode is (write|attention|kvq4)", self.setup or "")
        return bool(is_active or self.cache_formats)


def load(path: Path) -> Recording:
    with about_file(path):
        if path.exists() and not path.is_file():
            raise InputError("is not a regular file")
        fields = read_json(path, max_bytes=MAX_BYTES)
        if not isinstance(fields, dict) or fields.get("format") != "kvq_recording":
            raise InputError("is not a recording; make one with `kvq compare URL --record FILE`")
        if (version := fields.get("format_version")) not in (1, 2):
            raise InputError(f"has format version {version!r}; this kvq reads the numbers 1 and 2")
        return validated(Recording, fields)


def save(recording: Recording, path: Path) -> Path:
    """Where it went. An incomplete one never replaces a file."""
    target, copies = path, 0
    while target.exists() and not recording.is_complete:
        copies += 1
        target = path.with_stem(f"{path.stem}.partial-{copies}")
    with about_file(target):
        write_atomically(target, recording.model_dump_json().encode(), is_private=True)
    return target

"""The sequences that `precise` runs: enough varied text, near the start or all over the context."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.rope import NO_ROPE, describe_rope
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Source

SEQUENCE_TOKENS = 512
RUN_TOKENS = 32  # consecutive positions between two gaps
MIN_TOKENS = 128
# A head's moments have head_size² entries, so the text that a fit needs grows with its channels.
NEEDED_PER_CHANNEL, BUILT_IN_PER_CHANNEL, HELD_OUT_PER_CHANNEL = 32, 80, 16
_MIN_CHANNELS = 64
_NGRAM_TOKENS = 4  # a token is new if the n-gram that ends in it is
_MIN_NEW_SHARE = 0.1


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    positions: Tensor
    has_gaps: bool


class Corpus:
    """A file's sequences. Too little text, or too repetitive, is padded with the built-in one."""

    def __init__(
        self,
        path: Path,
        tokenizer: Any,
        max_model_len: int,
        head_size: int,
        longest_run: int | None = None,
    ) -> None:
        self._path, self._tokenizer, self._max_model_len = path, tokenizer, max_model_len
        self._length = min(SEQUENCE_TOKENS, max_model_len, longest_run or SEQUENCE_TOKENS)
        self._channels = max(head_size, _MIN_CHANNELS)
        self._whole: list[list[int]] | None = None  # where the file is not used as it is
        self.warning: str | None = None

        needed = NEEDED_PER_CHANNEL * self._channels
        if path == text.CALIBRATION_TEXT:
            self._whole = self._padded_with_built_in([])
        else:
            varied, new = _varied(self._read(path), enough=needed)
            if new < needed:
                self._whole = self._padded_with_built_in(varied)
                self.warning = (
                    f"{path} has too little text for heads of {head_size}: {new:,} tokens apart "
                    f"from repeats, where {needed:,} are needed. Built-in text makes up the rest."
                )
        self.tokens = sum(map(len, self._sequences()))

    def samples(
        self, *, held_out: bool, on_progress: Callable[[float], None] = lambda _: None
    ) -> Iterator[Sample]:
        """Of four sequences, one is held out and one has gaps. The same in every call."""
        generator, held_tokens, done = torch.Generator().manual_seed(0), 0, 0
        most_held = HELD_OUT_PER_CHANNEL * self._channels
        for index, tokens in enumerate(self._sequences()):
            is_held_out = index % 4 == 1 and held_tokens < most_held
            held_tokens += len(tokens) * is_held_out
            done += len(tokens)
            if is_held_out != held_out:
                continue
            for has_gaps in (False, True) if held_out else (index % 4 == 3,):
                yield placed(tokens, self._max_model_len, generator, has_gaps=has_gaps)
            on_progress(min(held_tokens / most_held, 1) if held_out else done / self.tokens)
            if held_out and held_tokens >= most_held:
                return

    def _sequences(self) -> Iterator[list[int]]:
        return self._read(self._path) if self._whole is None else iter(self._whole)

    def _read(self, path: Path) -> Iterator[list[int]]:
        return text.sequences(path, self._tokenizer, self._length)

    def _padded_with_built_in(self, sequences: list[list[int]]) -> list[list[int]]:
        lacking, built_in = BUILT_IN_PER_CHANNEL * self._channels, []
        lacking -= min(sum(map(len, sequences)), lacking // 2)
        for tokens in self._read(text.CALIBRATION_TEXT):
            if lacking <= 0:
                break
            built_in.append(tokens)
            lacking -= len(tokens)
        return sequences + built_in


def context_of(model: Source, max_model_len: int | None) -> tuple[int, str]:
    """The length that a shaping is fitted for, and the RoPE at that length."""
    length = max_model_len or model.context
    if length is None:
        raise InputError(f"{model.identity.name} states no context length; give --max-model-len")
    rope = describe_rope(model.config, length)
    if rope == NO_ROPE and length > (model.context or length):
        raise InputError(f"--max-model-len is {length}, but the model holds {model.context} tokens")
    return length, rope


def placed(
    tokens: list[int], max_model_len: int, generator: torch.Generator, *, has_gaps: bool
) -> Sample:
    positions = _spread(len(tokens), max_model_len if has_gaps else len(tokens), generator)
    # LongRoPE picks its frequencies by the last position; an engine, by max_model_len.
    positions[-1] = max_model_len - 1 if len(tokens) > 1 else 0
    return Sample(tokens, positions, has_gaps)


def first_tokens(path: Path, tokenizer: Any) -> list[int]:
    """The start of the text. A file with less than this is more likely a mistake than data."""
    sequences = text.sequences(path, tokenizer, SEQUENCE_TOKENS)
    tokens = list(itertools.islice(itertools.chain.from_iterable(sequences), MIN_TOKENS))
    if len(tokens) < MIN_TOKENS:
        raise InputError(
            f"{path}: too little text: precise needs {MIN_TOKENS} tokens, and got {len(tokens)}; "
            "give more, or leave out --text"
        )
    return tokens


def _varied(sequences: Iterator[list[int]], *, enough: int) -> tuple[list[list[int]], int]:
    """The sequences that are not mere repeats, and the count of new tokens, up to `enough`."""
    seen: set[tuple[int, ...]] = set()
    varied = []
    for tokens in sequences:
        before = len(seen)
        ends = range(1, len(tokens) + 1)
        seen.update(tuple(tokens[max(end - _NGRAM_TOKENS, 0) : end]) for end in ends)
        if len(seen) - before >= _MIN_NEW_SHARE * len(tokens):
            varied.append(tokens)
        if len(seen) >= enough:
            break
    return varied, len(seen)


def _spread(tokens: int, span: int, generator: torch.Generator) -> Tensor:
    runs = math.ceil(tokens / RUN_TOKENS)
    skipped = torch.randint(span - tokens + 1, (runs,), generator=generator).sort().values
    skipped[0] = 0  # The first token is an attention sink, so it stays at position 0.
    return torch.arange(tokens) + skipped.repeat_interleave(RUN_TOKENS)[:tokens]

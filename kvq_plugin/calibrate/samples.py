"""The sequences that `precise` runs: text, placed near the start or all over the context.

RoPE turns Q and K as the position grows, so a fit holds only where it has looked. Giving the model
positions with gaps shows it the whole context in a short sequence, whatever its RoPE is.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.calibrate import text
from kvq_plugin.calibrate.model import LoadedModel

SEQUENCE_TOKENS = 512
RUN_TOKENS = 32  # keep their neighbours between two gaps
HELD_OUT_EVERY = 4
MAX_HELD_OUT_TOKENS = 2048


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    positions: Tensor
    is_far: bool
    is_held_out: bool


def samples(
    model: LoadedModel, path: Path, max_model_len: int, on_progress: Callable[[float], None]
) -> Iterator[Sample]:
    """Each sequence twice, near and far. The same in every call."""
    generator, held_out = torch.Generator().manual_seed(0), 0
    length = min(SEQUENCE_TOKENS, max_model_len)
    sequences = _at_least_two(text.sequences(path, model.tokenizer, length, on_progress))
    for index, tokens in enumerate(sequences):
        is_held_out = index % HELD_OUT_EVERY == 1 and held_out < MAX_HELD_OUT_TOKENS
        held_out += len(tokens) * is_held_out
        for span in (len(tokens), max_model_len):
            positions = _spread(len(tokens), span, generator)
            # Some RoPEs choose their frequencies by the last position, as an engine by its limit.
            positions[-1] = max_model_len - 1 if len(tokens) > 1 else 0
            yield Sample(tokens, positions, span > len(tokens), is_held_out)


def _at_least_two(sequences: Iterator[list[int]]) -> Iterator[list[int]]:
    start = list(itertools.islice(sequences, 2))
    if len(start) == 1 and (half := len(start[0]) // 2):
        start = [start[0][:half], start[0][half:]]
    return itertools.chain(start, sequences)


def _spread(tokens: int, span: int, generator: torch.Generator) -> Tensor:
    runs = math.ceil(tokens / RUN_TOKENS)
    skipped = torch.randint(span - tokens + 1, (runs,), generator=generator).sort().values
    skipped[0] = 0  # Attention leans on the first token, which is always at 0.
    return torch.arange(tokens) + skipped.repeat_interleave(RUN_TOKENS)[:tokens]

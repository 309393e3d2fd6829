"""Streams a data file as token sequences: prose, or the prompts that a server would see."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from kvq_plugin.errors import FileError, InputError
from kvq_plugin.sources.data import data_file, records
from kvq_plugin.sources.data.chat_template import ChatTemplate
from kvq_plugin.sources.data.omissions import Omission, Omissions
from kvq_plugin.sources.data.records import Chat, Completion, Prompt

_BUILT_IN = Path(__file__).with_name("texts")
CALIBRATION_TEXT = _BUILT_IN / "calibration.jsonl"
VERIFICATION_TEXT = _BUILT_IN / "verification.txt"

_Progress = Callable[[float], None]


def digest(path: Path) -> str:
    """SHA-256 of the text without white space, so encoding and line ends do not change it."""
    checksum = hashlib.sha256()
    for piece in data_file.contents(path):
        checksum.update("".join(piece.split()).encode())
    return checksum.hexdigest()


def check(path: Path) -> None:
    """Read the whole file once, so that a bad line shows before a model is loaded."""
    left_out = Omissions()
    if sum(1 for _ in _prompts(path, left_out)) == 0:
        _refuse(path, left_out)


def omissions(path: Path, tokenizer: Any) -> list[str]:
    """One sentence for each kind of thing in the file that `sequences` leaves out."""
    if path.parent == _BUILT_IN:
        return []
    left_out = Omissions()
    for _ in _rendered(path, tokenizer, left_out, counts_dropped=True):
        pass
    return left_out.sentences()


def sequences(
    path: Path, tokenizer: Any, length: int, on_progress: _Progress = lambda _: None
) -> Iterator[list[int]]:
    """Sequences of at most `length` tokens. Each starts with the BOS token, if there is one."""
    start = _leading_special_tokens(tokenizer)[: length - 1]

    def encode(text: str) -> list[int]:
        # JSON can escape half of a surrogate pair, which no tokenizer takes.
        text = text.encode(errors="replace").decode()
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def with_bos(tokens: list[int]) -> list[int]:
        return tokens if tokens[: len(start)] == start else start + tokens

    pending: list[int] = []
    for item in _rendered(path, tokenizer, Omissions(), on_progress):
        if isinstance(item, str):
            pending = with_bos(pending + encode(item))
        else:
            prompt, needs_bos = item
            pending = prompt.token_ids + encode(prompt.text)
            pending = with_bos(pending) if needs_bos else pending
        while len(pending) > length:
            yield pending[:length]
            pending[:length] = start
        if not isinstance(item, str) and pending:
            yield pending
            pending = []
    if pending:
        yield pending


def _leading_special_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a prompt: usually a BOS token, or nothing."""
    tokens = tokenizer("a").input_ids
    plain = tokenizer("a", add_special_tokens=False).input_ids
    return list(tokens[: tokens.index(plain[0])]) if plain else []


def _rendered(
    path: Path,
    tokenizer: Any,
    left_out: Omissions,
    on_progress: _Progress = lambda _: None,
    *,
    counts_dropped: bool = False,
) -> Iterator[str | tuple[Completion, bool]]:
    """Pieces of prose; or prompts, each with whether a server would add special tokens to it."""
    template, vocabulary, is_empty = ChatTemplate(tokenizer), len(tokenizer), True
    for place, prompt in _prompts(path, left_out, on_progress):
        if isinstance(prompt, str):
            yield prompt
        elif isinstance(prompt, Chat):
            try:
                text = template.render(prompt)
            except InputError as error:
                left_out.add(Omission.REFUSED, f"{place} {error}")
                continue
            if counts_dropped:
                template.count_dropped(prompt, left_out)
            yield Completion(text), not tokenizer.chat_template
        elif (token := max(prompt.token_ids, default=0)) >= vocabulary:
            cause = f"has token id {token}, but the model's tokenizer has {vocabulary:,} tokens"
            left_out.add(Omission.UNUSABLE, f"{place} {cause}")
            continue
        else:
            yield prompt, not prompt.token_ids
        is_empty = False
    if is_empty:
        _refuse(path, left_out)


def _prompts(
    path: Path, left_out: Omissions, on_progress: _Progress = lambda _: None
) -> Iterator[tuple[str, Prompt | str]]:
    """Pairs of a location, such as "line 3", and a prompt or a piece of prose."""
    for item in data_file.read(path, on_progress):
        if isinstance(item, str):
            yield "", item
            continue
        try:
            prompts = records.parse(item.value, left_out)
        except InputError as error:
            left_out.add(Omission.UNUSABLE, f"{item.place} {error}")
            continue
        for prompt in prompts:
            if prompt.is_empty:
                left_out.add(Omission.EMPTY)
            else:
                yield item.place, prompt


def _refuse(path: Path, left_out: Omissions) -> NoReturn:
    raise FileError(f"{path}: {left_out.first_error() or 'holds no text'}")

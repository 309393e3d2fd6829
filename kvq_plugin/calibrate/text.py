"""Streams token sequences from plain text, or from JSONL of prompts or chat messages."""

import hashlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.text_formats import MAX_JSON_BYTES, encoding_of, parse_json

_BUILT_IN = Path(__file__).with_name("texts")
CALIBRATION_TEXT = _BUILT_IN / "calibration.jsonl"
VERIFICATION_TEXT = _BUILT_IN / "verification.txt"

_PIECE_CHARACTERS = 2**14
_TEXT_KEYS = ("prompt", "text")


def digest(path: Path) -> str:
    """Of the text, so that it does not depend on how the file was saved."""
    checksum = hashlib.sha256()
    with about_file(path), _open(path) as file:
        for piece in _decoded(partial(file.read, _PIECE_CHARACTERS)):
            checksum.update("".join(piece.split()).encode())
    return checksum.hexdigest()


def check(path: Path) -> None:
    """Read the whole file once, so that a bad line shows before a model is loaded."""
    if sum(1 for _ in _documents(path, lambda _: None)) == 0:
        raise InputError(f"{path}: holds no text")


def sequences(
    path: Path, tokenizer: Any, length: int, on_progress: Callable[[float], None] = lambda _: None
) -> Iterator[list[int]]:
    """Sequences of at most `length` tokens. Each starts as the model's own inputs do."""
    start = tokenizer("a").input_ids[:1]
    start = start if start == [tokenizer.bos_token_id] else []
    room = length - len(start)
    pending: list[int] = []
    for document, is_complete in _documents(path, on_progress):
        text = document if isinstance(document, str) else _render_chat(tokenizer, document)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        pending += tokens[len(start) :] if tokens[: len(start)] == start else tokens
        while len(pending) >= room or (pending and is_complete):
            yield start + pending[:room]
            del pending[:room]
    if pending:
        yield start + pending


# Text or chat messages, and whether the next one starts a new sequence.
_Document = tuple[str | list[dict[str, str]], bool]


def _documents(path: Path, on_progress: Callable[[float], None]) -> Iterator[_Document]:
    with about_file(path), _open(path) as file:
        size = max(path.stat().st_size, 1)
        read = _records if _is_jsonl(path, file) else _pieces
        for document in read(file):
            yield document
            on_progress(file.buffer.tell() / size)


def _open(path: Path) -> TextIO:
    if path.exists() and not path.is_file():
        raise InputError("is not a regular file")
    file = path.open("rb")
    return io.TextIOWrapper(file, encoding=encoding_of(file.peek(4)[:4]))


def _decoded(read: Callable[[], str]) -> Iterator[str]:
    try:
        yield from iter(read, "")
    except UnicodeError:
        raise InputError("is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _is_jsonl(path: Path, file: TextIO) -> bool:
    start = next(_decoded(partial(file.read, _PIECE_CHARACTERS)), "")
    file.seek(0)
    if "\0" in start:
        raise InputError("is not a text file")
    return path.suffix.lower() in (".jsonl", ".ndjson") or start.lstrip().startswith('{"')


def _pieces(file: TextIO) -> Iterator[_Document]:
    """Cut before a space, where a tokenizer would cut too. Outer white space is dropped."""
    carried, is_first = "", True
    for piece in _decoded(partial(file.read, _PIECE_CHARACTERS)):
        text = (carried + piece).lstrip() if is_first else carried + piece
        head = text[: max(text.rfind(" "), 0)].rstrip()
        head = text if len(text) - len(head) > _PIECE_CHARACTERS else head
        carried = text[len(head) :]
        if head:
            is_first = False
            yield head, False
    if carried.strip():
        yield carried.rstrip(), False


def _records(file: TextIO) -> Iterator[_Document]:
    for number, line in enumerate(_decoded(partial(file.readline, MAX_JSON_BYTES + 1)), start=1):
        try:
            if len(line) > MAX_JSON_BYTES:
                raise InputError(f"is longer than the limit of {MAX_JSON_BYTES:,} characters")
            # Files joined with cat keep their byte-order marks.
            if (line := line.lstrip("\ufeff").strip()) and (document := _parse(parse_json(line))):
                yield document, True
        except InputError as error:
            raise InputError(f"line {number} {error}") from None


def _parse(record: Any) -> str | list[dict[str, str]]:
    if isinstance(record, dict):
        record = next((record[key] for key in ("messages", *_TEXT_KEYS) if key in record), None)
    if isinstance(record, str):
        return _printable(record)
    if isinstance(record, list) and all(isinstance(one, dict) and "role" in one for one in record):
        return [{"role": str(one["role"]).lower(), "content": _content(one)} for one in record]
    raise InputError('needs "prompt" or "text" with a string, or "messages" with roles and content')


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):  # parts, of which only the text counts
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return _printable(str(content))


def _printable(text: str) -> str:
    """JSON can escape half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _render_chat(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    if not tokenizer.chat_template:
        return "\n\n".join(f"{one['role'].capitalize()}: {one['content']}" for one in messages)
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # Templates raise their own.
        raise InputError(f"the model's chat template refuses a conversation: {error}") from error


def omissions(path: Path, tokenizer: Any) -> list[str]:
    """One sentence for each kind of thing in the file that `sequences` leaves out."""
    return []

"""Streams a data file as prose or as records. Its format is detected from its content."""

import gzip
import io
import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.sources.data import json_stream, parquet
from kvq_plugin.text_formats import MAX_JSON_BYTES, parse_json

_PIECE_CHARACTERS = 2**14
_PROBED_RECORDS = 16

_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard; decompress it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; decompress it, or use gzip",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; save its records as JSON Lines",
    b"ARROW1\0": "is an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "is an Arrow stream; save it as Parquet",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    # These two are seen only after decompression.
    parquet.MAGIC: "is gzipped Parquet; decompress it",
    _GZIP: "is gzipped twice; decompress it",
}
_LINES_SUFFIXES = {".jsonl", ".ndjson"}
# Python's repr of records matches too, so that it is refused and not read as prose.
_RECORD_START = re.compile(r'[\s[]*\{\s*"|\[\s*\{\s*\'\w+\':|\{\'\w+\':')


@dataclass(frozen=True)
class Record:
    place: str  # such as "line 3"
    value: Any


def read(path: Path, on_progress: Callable[[float], None]) -> Iterator[Record | str]:
    """Records, or consecutive pieces of prose."""
    with about_file(path):
        if _is_parquet(path):
            yield from _numbered("row", parquet.rows(path, on_progress))
            return
        with _open_text(path) as (file, share_read):
            for item in _reader_for(path, file)(file):
                yield item
                on_progress(share_read())


def contents(path: Path) -> Iterator[str]:
    """The file's text as it stands, in pieces. A table's rows come as JSON."""
    with about_file(path):
        if _is_parquet(path):
            yield from (json.dumps(row, default=str) for row in parquet.rows(path, lambda _: None))
            return
        with _open_text(path) as (file, _):
            yield from _pieces(file)


def _is_parquet(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise InputError("is not a regular file")
    with path.open("rb") as file:
        return file.read(len(parquet.MAGIC)) == parquet.MAGIC


@contextmanager
def _open_text(path: Path) -> Iterator[tuple[TextIO, Callable[[], float]]]:
    size = max(path.stat().st_size, 1)
    try:
        with path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
            start = binary.read(32)
            binary.seek(0)
            for magic, problem in _UNSUPPORTED.items():
                if start.startswith(magic):
                    raise InputError(problem)
            with io.TextIOWrapper(binary, encoding=json.detect_encoding(start)) as file:
                yield file, lambda: raw.tell() / size
    except UnicodeError:
        raise InputError("is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"is a damaged gzip file ({error}); copy it again") from None


def _reader_for(path: Path, file: TextIO) -> Callable[[TextIO], Iterator[Record | str]]:
    head = file.read(_PIECE_CHARACTERS)
    if "\0" in head:
        raise InputError("is not a text file; give text, JSON, JSON Lines or Parquet")
    if head.lstrip()[:1] in ("", "[", "{") and "\n" not in head.strip():
        # Enough to see a first line of any allowed length end, and a second one start.
        head += file.readline(MAX_JSON_BYTES) + file.read(_PIECE_CHARACTERS)
    file.seek(0)

    head = head.lstrip()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not head.startswith(("[", "{")):
        # Records after a comment or a Markdown fence are refused, and not read as prose.
        has_records = suffix == ".json" and any(map(_RECORD_START.match, head.splitlines()))
        return _lines if has_records or suffix in _LINES_SUFFIXES else _prose
    if suffix not in {".json", *_LINES_SUFFIXES} and not _is_json(head, file):
        return _prose
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        return _lines if first.rstrip().endswith("]") and rest.strip()[:1] not in ",]" else _values
    return _values if rest.strip() and first.rstrip().endswith(tuple("{[,:")) else _lines


def _is_json(head: str, file: TextIO) -> bool:
    """Damaged records still count, so that they are refused and not read as prose."""
    if not _RECORD_START.match(head):
        try:
            deque(islice(json_stream.values(file), _PROBED_RECORDS), maxlen=0)
        except InputError:
            return False
        finally:
            file.seek(0)
        return True
    try:
        _, end = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return True
    # A sentence may start by quoting some JSON.
    return not re.match(r"[,.:;]? +[^\W\d]", head[end:])


def _pieces(file: TextIO) -> Iterator[str]:
    return iter(partial(file.read, _PIECE_CHARACTERS), "")


def _prose(file: TextIO) -> Iterator[str]:
    """Cut before a space, where a tokenizer would cut too. Outer white space is dropped."""
    carried, is_first = "", True
    for piece in _pieces(file):
        text = (carried + piece).lstrip() if is_first else carried + piece
        head = text[: max(text.rfind(" "), 0)].rstrip()
        head = text if len(text) - len(head) > _PIECE_CHARACTERS else head
        carried = text[len(head) :]
        if head:
            is_first = False
            yield head
    if carried.strip():
        yield carried.rstrip()


def _lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(partial(file.readline, MAX_JSON_BYTES + 1), ""), start=1):
        try:
            if len(line) > MAX_JSON_BYTES:
                raise InputError(f"is longer than the limit of {MAX_JSON_BYTES:,} characters")
            # Files joined with cat keep their byte-order marks.
            if line := line.lstrip("\ufeff").strip():
                yield Record(f"line {number}", parse_json(line, fold_case=False))
        except InputError as error:
            raise InputError(f"line {number} {error}") from None


def _values(file: TextIO) -> Iterator[Record]:
    return _numbered("record", json_stream.values(file))


def _numbered(unit: str, values: Iterator[Any]) -> Iterator[Record]:
    number = 1
    try:
        for value in values:
            yield Record(f"{unit} {number}", value)
            number += 1
    except InputError as error:
        raise InputError(f"{unit} {number} {error}") from None

"""Streams the records of a JSON document that may be larger than memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from kvq_plugin.errors import InputError
from kvq_plugin.text_formats import MAX_JSON_BYTES, parse_json

_READ_CHARACTERS = 2**16
# A number, a literal or an escape this near the end of the text may have been cut.
_LONGEST_TOKEN = 16
# Files joined with cat keep their byte-order marks.
_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_LONG = (
    f"is longer than the limit of {MAX_JSON_BYTES:,} characters; "
    "put many records in a top-level array, or in lines"
)


def values(file: TextIO) -> Iterator[Any]:
    """The items of each top-level array, and each other top-level value.

    An array of messages or of token ids is one record, so it comes whole.
    """
    cursor = _Cursor(file)
    while start := cursor.peek():
        if start != "[":
            yield cursor.value()
            continue
        opened_at, items = cursor.position, _items(cursor)
        for first in items:
            if not is_part_of_a_record(first):
                yield first
                yield from items
                break
            record = [first]
            for item in items:
                record.append(item)
                if cursor.position - opened_at > MAX_JSON_BYTES:
                    raise InputError(_TOO_LONG)
            yield record


def is_part_of_a_record(item: Any) -> bool:
    """Whether a list's item is a token id or a chat message."""
    if not isinstance(item, dict):
        return type(item) is int
    keys = {key.strip().lower() for key in item}
    is_message = "role" in keys and keys & {"content", "parts", "tool_calls"}
    return bool(is_message) or keys >= {"from", "value"}


class _Cursor:
    """Holds the value being read, and little more of the file."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text = file, ""
        self.position = 0
        self._dropped = 0  # characters before `_text`

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.position += len(space[0]) if space else 0
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self.position += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        length, is_final = self._measure()
        while not is_final and length <= MAX_JSON_BYTES and self._read_more():
            length, is_final = self._measure()
        if length > MAX_JSON_BYTES:
            raise InputError(_TOO_LONG)
        text = self._text[self._at : self._at + length]
        self.position += length
        # Parsed as a line is, so that the same limits and messages hold.
        return parse_json(text, fold_case=False)

    @property
    def _at(self) -> int:
        return self.position - self._dropped

    def _measure(self) -> tuple[int, bool]:
        """The next value's length, or enough to show its fault; and whether more text is moot."""
        held = len(self._text) - self._at
        try:
            _, end = json.JSONDecoder().raw_decode(self._text, self._at)
            return end - self._at, end + _LONGEST_TOKEN < len(self._text)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text):
                return held, False
        except (ValueError, RecursionError):
            pass
        return min(held, MAX_JSON_BYTES), True

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long value is scanned only a few times."""
        rest = self._text[self._at :]
        more = self._file.read(max(len(rest), _READ_CHARACTERS))
        self._text, self._dropped = rest + more, self.position
        return bool(more)


def _items(cursor: _Cursor) -> Iterator[Any]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise InputError("is not valid JSON: the file ends inside its array; copy it again")
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise InputError("is not valid JSON: a comma is missing before it")

"""Streams the records of a JSON document that may be larger than memory."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from kvq_plugin.errors import InputError
from kvq_plugin.sources.data.records import is_part_of_a_record
from kvq_plugin.text_formats import MAX_JSON_BYTES, MAX_NESTING, TOO_DEEP, unique_members

_READ_CHARACTERS = 2**14
# Python writes these numbers in a record's fields, and ijson refuses them. No text is lost.
_WILD_NUMBER = re.compile(r'([^\\]": ?)(?:NaN|-?Infinity|-?\d{19,40})(?=[\s,}])')
_LOOKBACK = 48
_PLAINER_ERRORS = {
    "parse error: premature EOF": "the file ends inside its array or object; copy it again",
    "parse error: after array element, I expect ',' or ']'": "a comma is missing",
    "parse error: integer overflow": "an integer exceeds 64 bits; save the file as JSON Lines",
    "parse error: unallowed token at this point in JSON text": "a value is missing",
}

Event = tuple[str, Any]


def values(file: TextIO) -> Iterator[Any]:
    """Each top-level value, or its items if it is an array of records."""
    import ijson

    reader = _Reader(file)
    try:
        # Without use_float, an integer of 5,000 digits crashes ijson 3.6.
        for record in _records(ijson.basic_parse(reader, multiple_values=True, use_float=True)):
            reader.record_length = 0
            yield record
    except ijson.JSONError as error:
        # The message is bytes where its excerpt of the file cuts a character.
        cause = os.fsdecode(error.args[0]).partition("\n")[0]
        raise InputError(f"is not valid JSON: {_PLAINER_ERRORS.get(cause, cause)}") from None


class _Reader:
    """Enforces the length limit, since ijson would buffer a string of any length."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._tail = file, ""
        self.record_length = 0

    def read(self, size: int) -> bytes:
        if self.record_length > MAX_JSON_BYTES + _READ_CHARACTERS:
            raise InputError(
                f"is longer than the limit of {MAX_JSON_BYTES:,} characters; "
                "put many records in a top-level array, or in lines"
            )
        more = self._file.read(size and _READ_CHARACTERS + _LOOKBACK)
        self.record_length += len(more)
        # Files joined with cat keep their byte-order marks.
        text = _WILD_NUMBER.sub(r"\1null", self._tail + more).replace("\n\ufeff", "\n ")
        # The end waits for the next read, which may complete such a number.
        self._tail = text[1:][-_LOOKBACK:] if len(more) > _LOOKBACK else ""
        return text.removesuffix(self._tail).encode()


def _records(events: Iterator[Event]) -> Iterator[Any]:
    for event in events:
        if event[0] != "start_array":
            yield _value(event, events, depth=1)
            continue
        items = _items(events, depth=1)
        first = list(islice(items, 1))
        if first and is_part_of_a_record(first[0]):
            yield [*first, *items]
        else:
            yield from chain(first, items)


def _items(events: Iterator[Event], depth: int) -> Iterator[Any]:
    return (_value(event, events, depth) for event in iter(events.__next__, ("end_array", None)))


def _value(event: Event, events: Iterator[Event], depth: int) -> Any:
    kind, value = event
    if not kind.startswith("start_"):
        return value
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    if kind == "start_array":
        return list(_items(events, depth + 1))
    keys = iter(events.__next__, ("end_map", None))
    return unique_members((key, _value(next(events), events, depth + 1)) for _, key in keys)

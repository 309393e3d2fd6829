"""A record's or a message's fields, read in any letter case, with a count of those left over."""

from typing import Any

from kvq_plugin.errors import InputError
from kvq_plugin.sources.data.omissions import Omission, Omissions
from kvq_plugin.text_formats import parse_json, unique_members

_MEDIA = {"image": Omission.IMAGE, "audio": Omission.AUDIO, "video": Omission.VIDEO}
# Labels and request options. A server makes no tokens of them, so nothing is lost.
_NOT_PROMPT = {
    *("id", "uuid", "type", "source", "dataset", "category", "language", "lang", "split"),
    *("meta", "metadata", "timestamp", "method", "url", "model", "user", "stop", "status"),
    *("tool_choice", "response_format", "service_tier", "encoding_format"),
}


class Fields:
    """Keys are lower-cased, but not those of nested objects. Null and NaN count as missing."""

    def __init__(self, record: Any) -> None:
        """Anything but an object has no fields."""
        members = record.items() if isinstance(record, dict) else ()
        given = ((key, value) for key, value in members if value is not None and value == value)
        self._unread = unique_members(given, fold_case=True)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def names(self) -> list[str]:
        return list(self._unread)

    def take(self, *names: str) -> Any:
        """Removes and returns the first of these fields that is set, preferring non-empty ones."""
        present = [name for name in names if name in self._unread]
        present.sort(key=lambda name: self._unread[name] in ("", []))
        return self._unread.pop(present[0]) if present else None

    def take_text(self, *names: str) -> str:
        return as_text(self.take(*names), names[0])

    def take_list(self, *names: str) -> list[Any]:
        """Tables often hold a list as a string of JSON."""
        value = decoded(self.take(*names) or [], names[0])
        if not isinstance(value, list | dict):
            raise InputError(f'needs a list in "{names[0]}"')
        return value if isinstance(value, list) else [value]

    def count_unread(self, omissions: Omissions) -> None:
        for name, value in self._unread.items():
            if name in _NOT_PROMPT or name.endswith("_id") or not value:
                continue
            if medium := _MEDIA.get(name.removesuffix("s").removesuffix("_url")):
                omissions.add(medium, count=len(value) if isinstance(value, list) else 1)
            elif _holds_text(value):
                omissions.add(Omission.FIELD, f'"{name[:40]}"')


def medium_of(description: str) -> Omission | None:
    """From a part's type, such as `input_audio`, or a MIME type."""
    return next((kind for word, kind in _MEDIA.items() if word in description), None)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f'needs a string in "{name}"')
    return "" if value is None else str(value)


def decoded(value: Any, name: str) -> Any:
    try:
        return parse_json(value, fold_case=False) if isinstance(value, str) else value
    except InputError as error:
        raise InputError(f'has a string in "{name}" that {error}') from None


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())

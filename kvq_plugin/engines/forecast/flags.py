"""An engine's flags by type, and which of them the forecast has not read."""

import re
from collections.abc import Sequence
from typing import Any

from kvq_plugin.engines.flags import values_of
from kvq_plugin.errors import InputError
from kvq_plugin.text_formats import parse_json

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([kmgtKMGT]?)")
_WITHOUT_EFFECT = ("model", "config", "host", "port", "api-key", "served-model-name")


class Flags:
    """Each method takes a flag's spellings, without the leading dashes."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._values = values_of(arguments)
        self._read = set(_WITHOUT_EFFECT)

    def unread(self) -> list[str]:
        return [f"--{name}" for name in self._values if name not in self._read]

    def text(self, *names: str) -> str | None:
        if (value := self._value(names)) is True:
            raise InputError(f"--{names[0]} needs a value")
        return None if value is None else str(value)

    def switch(self, *names: str) -> bool:
        return bool(self._value(names))

    def count(self, *names: str) -> int | None:
        """As both engines read it: 8k is 8,000 and 8K is 8,192. -1 and auto choose nothing."""
        if (text := self.text(*names)) in (None, "-1", "auto"):
            return None
        if not (parts := _SIZE.fullmatch(text or "")) or not float(parts[1]) >= 1:
            raise InputError(f"--{names[0]} must be a positive whole number, not {text!r}")
        base, power = 1024 if parts[2].isupper() else 1000, " kmgt".index(parts[2].lower() or " ")
        return int(float(parts[1]) * base**power)

    def share(self, *names: str) -> float | None:
        if (text := self.text(*names)) is None:
            return None
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= 1:
            raise InputError(f"--{names[0]} must be above 0 and at most 1, not {text!r}")
        return float(text)

    def mapping(self, *names: str) -> dict[str, Any]:
        """From JSON, and from flags such as --name.key."""
        value = self._value(names) or {}
        try:
            value = parse_json(value, fold_case=False) if isinstance(value, str) else value
        except InputError as error:
            raise InputError(f"--{names[0]} {error}") from None
        if not isinstance(value, dict):
            raise InputError(f"--{names[0]} needs a JSON object")
        for flag in self._values:
            name, _, key = flag.partition(".")
            if name in names and key and "." not in key:
                text = self.text(flag) or ""
                value[key.replace("-", "_")] = int(text) if text.isdecimal() else text
        return value

    def _value(self, names: Sequence[str]) -> Any:
        self._read.update(names)
        return next((self._values[name] for name in names if name in self._values), None)
